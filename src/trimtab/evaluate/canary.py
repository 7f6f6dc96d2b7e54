"""Canaries: a few measurements that are taken again without the cache, to notice when results stop repeating."""

from collections.abc import Iterator

import numpy as np
from pydantic import Field

from trimtab.core.result import Result
from trimtab.stages.model import Model

_SCORE_TOLERANCE = 0.25


class Canary(Result):
    logprobs: list[float | None] = Field(default_factory=list)
    """The log-probabilities of some stored replies' tokens."""
    scores: list[float | None] = Field(default_factory=list)
    """What a judge or a classifier makes of those replies."""
    readings: list[float | None] = Field(default_factory=list)
    """What a probe reads from some texts."""


def logprob_tolerance(*models: Model) -> float:
    """The mean change per token that rounding alone can bring."""
    return 0.001 if all(model.result.dtype == "float32" for model in models) else 0.1


def _mean_gap(kept: list[float | None], fresh: list[float | None]) -> float:
    """A value that was measured only one of the two times counts as a gap of 1."""
    if len(kept) != len(fresh):
        return 1.0
    before, after = np.array(kept, dtype=float), np.array(fresh, dtype=float)
    gaps = np.where(np.isnan(before) == np.isnan(after), np.nan_to_num(np.abs(after - before)), 1)
    return float(gaps.mean()) if len(gaps) else 0.0


def drift(kept: Canary, fresh: Canary, model_tolerance: float) -> Iterator[str]:
    """A sentence for each sort of measurement that has moved by more than its tolerance."""
    drifted = "The libraries or the hardware have drifted"
    comparisons = [
        (kept.logprobs, fresh.logprobs, model_tolerance, f"{drifted}: log-probabilities"),
        (kept.scores, fresh.scores, _SCORE_TOLERANCE, "The judge or classifier answers differently: scores"),
        (kept.readings, fresh.readings, model_tolerance, f"{drifted}: the readings"),
    ]
    for before, after, tolerance, cause in comparisons:
        gap = _mean_gap(before, after)
        if gap > tolerance:
            yield f"{cause} of the canary replies moved by {gap:.2g} on average, past {tolerance:g}."
