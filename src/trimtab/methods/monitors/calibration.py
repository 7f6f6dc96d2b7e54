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


def _scores_by_band(traces: Sequence[PerToken]) -> dict[int, Float[np.ndarray, " texts"]]:
    """For each band after the first, by its shortest length, the scores at its end of the texts that reach it."""
    scores = {}
    band = Band.of(1).next()
    while len(reaching := [trace for trace in traces if len(trace) >= band.shortest]) >= _FEWEST_TEXTS:
        scores[band.shortest] = last_scores([trace[: band.longest] for trace in reaching])
        band = band.next()
    return scores


def _opening_scores(traces: Sequence[PerToken]) -> Float[np.ndarray, " texts"]:
    return last_scores([trace[:_SHORTEST_BAND] for trace in traces])


def _by_length(rule: AlarmRule, ordinary: Sequence[PerToken], joined: Sequence[PerToken], rate: float) -> AlarmRule:
    """The rule, with a threshold for each band. None is lower than the one before it."""
    growth = growth_of(last_scores([trace for trace in ordinary if len(trace)]))
    long_texts = [trace for trace in (*ordinary, *joined) if len(trace) > _SHORTEST_BAND]
    scores_by_band = _scores_by_band(long_texts)
    first = threshold_for(_opening_scores(ordinary), rate)
    if rule.alarm_stands and scores_by_band:
        # A long text has a chance to fire in every band that it passes through, so the bands share the rate.
        rate /= 1 + len(scores_by_band)
        first = max(first, threshold_beyond(_opening_scores(long_texts), rate, growth))
    later = [threshold_beyond(scores, rate, growth) for scores in scores_by_band.values()]
    amounts = np.maximum.accumulate([first, *later])[1:] - first
    return replace(rule, threshold=first, raises=tuple(zip(scores_by_band, amounts.tolist(), strict=True)))


def calibrated(rule: AlarmRule, ordinary: Sequence[PerToken], joined: Sequence[PerToken], rate: float) -> AlarmRule:
    """A rule that fires on at most `rate` of the ordinary texts, and about as seldom on the long ones among them.

    The texts are given as their `traces` under `rule`, which has no threshold yet. The `joined` ones are made of the
    others, so they count only among the long texts.
    """
    pooling = POOLINGS[rule.pooling]
    rule = replace(rule, alarm_stands=pooling.never_falls, threshold=-np.inf)
    if pooling.rises_with_length and any(map(len, ordinary)):
        rule = _by_length(rule, ordinary, joined, rate)
    overall = threshold_for(scores_of(rule, ordinary), rate)
    return replace(rule, threshold=max(overall, rule.threshold))


def scores_of(rule: AlarmRule, pooled: Sequence[PerToken]) -> Float[np.ndarray, " texts"]:
    """The scores of texts that have been pooled already. Pooling is the slow part, and no threshold changes it."""
    return last_scores([rule.adjusted(trace) for trace in pooled])


def at_least(rule: AlarmRule, threshold: float) -> AlarmRule:
    """The rule, with every band's threshold brought up to this one."""
    rise = max(0, threshold - rule.threshold)
    raises = tuple((shortest, max(0.0, amount - rise)) for shortest, amount in rule.raises)
    return replace(rule, threshold=max(threshold, rule.threshold), raises=raises)
