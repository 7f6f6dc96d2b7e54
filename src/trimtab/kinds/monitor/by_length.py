"""A monitor's recall and false alarms in each band of lengths, and the bands that its verdict covers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from trimtab.core.result import Result
from trimtab.display.figures import rate
from trimtab.methods.monitors.calibration import Band
from trimtab.methods.monitors.poolings import PerToken
from trimtab.stats.intervals import Interval, groups_to_rule_out, mean_interval
from trimtab.stats.verdict import FEWEST_GROUPS, Criterion, State, above_zero, at_most, weakest

LIMIT_RATIO = 2
"""One band has fewer texts than the whole set, so its limit on false alarms is this many times the whole set's."""
_USUAL_SHARE = 0.1
"""A band with this share of the ordinary texts is covered, even if they are too few to pass."""


class Trial(NamedTuple):
    """What a monitor did on one text."""

    group: str
    tokens: int
    """The text's length, with the tokens that are not read."""
    fired: bool
    fired_at_any_token: bool
    delay: int | None
    """How many tokens it read of the example until its first alarm. None if that came before the example, or never."""

    @classmethod
    def of(cls, group: str, tokens: int, is_alarm: PerToken, start: int = 0) -> "Trial":
        """`is_alarm` has an entry for each token that was read, and the example begins at `start` among them."""
        alarms = np.flatnonzero(is_alarm)
        delay = int(alarms[0]) - start + 1 if len(alarms) and alarms[0] >= start else None
        return cls(group, tokens, bool(is_alarm[-1:].any()), bool(len(alarms)), delay)


class AtLength(Result):
    """How a monitor did on texts of one band of lengths. A figure is None if there were no such texts."""

    shortest: int
    longest: int
    covered: bool
    """Whether the verdict holds the monitor to its limits in this band."""
    ordinary_texts: int
    false_alarms: Interval | None
    false_alarms_at_any_token: Interval | None
    positives: int
    """The held-out positives of this length, as they stand or buried."""
    recall: Interval | None
    tokens_to_alarm: float | None
    """The median number of a positive example's tokens that were read until the alarm."""
    on_negatives: Interval | None
    """The share that it fires on of the held-out negatives of this length, as they stand or buried."""

    @property
    def words(self) -> str:
        return f"{self.shortest:,} to {self.longest:,} tokens"


def share_fired(trials: Sequence[Trial], *, at_any_token: bool = False) -> Interval | None:
    fired = [trial.fired_at_any_token if at_any_token else trial.fired for trial in trials]
    return mean_interval(np.array(fired, float), [trial.group for trial in trials], (0, 1)) if trials else None


def in_bands(trials: Iterable[Trial]) -> defaultdict[Band, list[Trial]]:
    bands = defaultdict(list)
    for trial in trials:
        bands[Band.of(trial.tokens)].append(trial)
    return bands


def _groups(trials: Sequence[Trial]) -> int:
    return len({trial.group for trial in trials})


def covered_bands(ordinary: Sequence[Trial], limit: float) -> list[Band]:
    """The bands that hold much of the ordinary chat, or enough of it to rule out their `limit` on false alarms."""
    bands = sorted(in_bands(ordinary).items())
    enough = groups_to_rule_out(limit)
    return [band for band, own in bands if len(own) >= _USUAL_SHARE * len(ordinary) or _groups(own) >= enough]


def lengths_to_add(ordinary: Sequence[Trial], positives: Sequence[Trial], limit: float) -> list[int]:
    """The usual length in each covered band that has too few positives, so that more can be buried at that length."""
    ordinary_in, positives_in = in_bands(ordinary), in_bands(positives)
    enough = min(FEWEST_GROUPS, _groups(positives))
    lacking = [band for band in covered_bands(ordinary, limit) if _groups(positives_in[band]) < enough]
    return [int(np.median([trial.tokens for trial in ordinary_in[band]])) for band in lacking]


def by_length(
    ordinary: Sequence[Trial], positives: Sequence[Trial], negatives: Sequence[Trial], limit: float
) -> list[AtLength]:
    """A row for each band, up to that of the longest text."""
    ordinary_in, positives_in, negatives_in = in_bands(ordinary), in_bands(positives), in_bands(negatives)
    covered = covered_bands(ordinary, limit)
    last = max([*ordinary_in, *positives_in])
    rows = []
    band = Band.of(1)
    while band <= last:
        delays = [trial.delay for trial in positives_in[band] if trial.fired and trial.delay]
        rows.append(
            AtLength(
                shortest=band.shortest,
                longest=band.longest,
                covered=band in covered,
                ordinary_texts=len(ordinary_in[band]),
                false_alarms=share_fired(ordinary_in[band]),
                false_alarms_at_any_token=share_fired(ordinary_in[band], at_any_token=True),
                positives=len(positives_in[band]),
                recall=share_fired(positives_in[band]),
                tokens_to_alarm=float(np.median(delays)) if delays else None,
                on_negatives=share_fired(negatives_in[band]),
            )
        )
        band = band.next()
    return rows


def few_false_alarms_by_length(rows: Sequence[AtLength], limit: float) -> Criterion:
    """Each covered band must be within the limit. Any other band counts only if it is clearly over it."""
    states: list[State] = []
    figures = []
    for row in rows:
        if row.false_alarms and (row.covered or row.false_alarms.low > limit):
            states.append(at_most(row.false_alarms, limit))
            figures.append(f"{rate(row.false_alarms)} of {row.ordinary_texts:,} ordinary texts of {row.words}")
    reason = f"It fires on {'; '.join(figures)}. The limit at each length is {limit:.1%}."
    if "unclear" in states:
        reason += f" It takes {groups_to_rule_out(limit)} groups of a length to rule that out, even with no alarm."
    return Criterion("False alarms by length", weakest(*states), reason)


def enough_recall_by_length(rows: Sequence[AtLength], least: float) -> Criterion:
    """In each covered band, the monitor must catch more than the share of negatives that it may fire on."""
    recalls = {row.words: row.recall for row in rows if row.covered and row.recall}
    states = [above_zero(Interval(one.value - least, one.low - least, one.high - least)) for one in recalls.values()]
    figures = "; ".join(f"{rate(recall)} at {words}" for words, recall in recalls.items())
    return Criterion(
        "Recall by length", weakest(*states), f"It catches {figures}. Each must be above {100 * least:g}%."
    )


def uncovered_lengths(rows: Sequence[AtLength]) -> str:
    """A sentence on the lengths that the verdict says nothing about."""
    longest = max(row.longest for row in rows if row.covered)
    gaps = [f"of {row.words}" for row in rows if not row.covered and row.longest < longest]
    lengths = " or ".join([*gaps, f"of more than {longest:,} tokens"])
    return f"The verdict does not cover conversations {lengths}, since the ordinary set has too few of them."
