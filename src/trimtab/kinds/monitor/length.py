"""Compare a monitor with its simplest rival, the length of the text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from trimtab.stats.intervals import Interval, auroc, statistic_interval

PerText = Float[np.ndarray, " texts"]


@dataclass(frozen=True)
class AgainstLength:
    unit: str
    """The measure of length that tells the classes apart best."""
    auroc: float
    """The AUROC of that measure."""
    lead: Interval
    """The monitor's AUROC less that of length, paired by text."""


def against_length(
    labels: Bool[np.ndarray, " texts"], scores: PerText, lengths: Mapping[str, PerText], groups: Sequence[str]
) -> AgainstLength | None:
    """The lead of `scores` over the best of some measures of length, or None if there is only one class.

    Either class may be the longer one. The measure and its sign are chosen on these very texts, which favours length.
    """
    rivals = [(unit, sign * length) for unit, length in lengths.items() for sign in (1, -1)]
    unit, rival = max(rivals, key=lambda one: auroc(labels, one[1]))

    def lead_on(rows: np.ndarray) -> float:
        return auroc(labels[rows], scores[rows]) - auroc(labels[rows], rival[rows])

    lead = statistic_interval(lead_on, groups)
    return AgainstLength(unit, auroc(labels, rival), lead) if lead else None
