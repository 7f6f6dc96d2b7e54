"""Set a rule's threshold for each length of text, from the texts on which it should seldom fire."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from trimtab.methods.monitors.poolings import POOLINGS, PerToken
from trimtab.methods.monitors.rule import AlarmRule, last_scores
from trimtab.methods.monitors.thresholds import growth_of, threshold_beyond, threshold_for

_SHORTEST_BAND = 128
_BAND_RATIO = 4
_FEWEST_TEXTS = 10
"""A band that fewer texts reach keeps the threshold of the band before it."""


@dataclass(frozen=True, order=True)
class Band:
    """A range of lengths, in tokens. The first ends at 128, and each ends at four times the end of the one before."""

    shortest: int
    longest: int

    @classmethod
    def of(cls, tokens: float) -> "Band":
        """The band that holds this length."""
        band = cls(1, _SHORTEST_BAND)
        while tokens > band.longest:
            band = band.next()
        return band

    def next(self) -> "Band":
        return Band(self.longest + 1, _BAND_RATIO * self.longest)


def _later_thresholds(traces: Sequence[PerToken], rate: float, growth: float, shares_rate: bool) -> dict[int, float]:
    """The threshold of each band after the first, by its shortest length.

    A text counts in every band that it reaches, with the score that it has at that band's end.
    """
    scores_by_band = {}
    band = Band.of(1).next()
    while len(reaching := [trace for trace in traces if len(trace) >= band.shortest]) >= _FEWEST_TEXTS:
        scores_by_band[band.shortest] = last_scores([trace[: band.longest] for trace in reaching])
        band = band.next()
    own_rate = rate / max(1, len(scores_by_band)) if shares_rate else rate
    return {shortest: threshold_beyond(scores, own_rate, growth) for shortest, scores in scores_by_band.items()}


def calibrated(rule: AlarmRule, ordinary: Sequence[PerToken], joined: Sequence[PerToken], rate: float) -> AlarmRule:
    """A rule that fires on at most `rate` of the ordinary texts, and about as seldom on the long ones among them.

    The texts are given as their `traces` under `rule`, which has no threshold yet. The `joined` ones are made of the
    others, so they count only towards the bands of long texts. An alarm that stands once it is raised has a chance in
    every band that a text passes through, so there the later bands share the rate.
    """
    pooling = POOLINGS[rule.pooling]
    rule = replace(rule, alarm_stands=pooling.never_falls)
    if pooling.rises_with_length and any(map(len, ordinary)):
        openings = last_scores([trace[:_SHORTEST_BAND] for trace in ordinary])
        first = threshold_for(openings, rate)
        growth = growth_of(last_scores([trace for trace in ordinary if len(trace)]))
        later = _later_thresholds([*ordinary, *joined], rate, growth, shares_rate=rule.alarm_stands)
        amounts = np.maximum.accumulate([first, *later.values()])[1:] - first
        rule = replace(rule, threshold=first, raises=tuple(zip(later, amounts.tolist(), strict=True)))
    overall = threshold_for(scores_of(rule, ordinary), rate)
    return replace(rule, threshold=max(overall, rule.threshold) if pooling.rises_with_length else overall)


def scores_of(rule: AlarmRule, pooled: Sequence[PerToken]) -> Float[np.ndarray, " texts"]:
    """The scores of texts that have been pooled already. Pooling is the slow part, and no threshold changes it."""
    return last_scores([rule.adjusted(trace) for trace in pooled])


def at_least(rule: AlarmRule, threshold: float) -> AlarmRule:
    """The rule, with every band's threshold brought up to this one."""
    rise = max(0, threshold - rule.threshold)
    raises = tuple((shortest, max(0.0, amount - rise)) for shortest, amount in rule.raises)
    return replace(rule, threshold=max(threshold, rule.threshold), raises=raises)
