"""Set a monitor's threshold from the scores of texts on which it should not fire."""

import math

import numpy as np
from jaxtyping import Float

_TAIL_SHARE = 0.05
_FEWEST_IN_TAIL = 10
_SHARE_OF_LIMIT = 0.25
"""A threshold aims at this share of the limit on negatives, since the limit applies to an interval's upper bound."""
_WEAKEST_POSITIVES = 0.1
"""The quantile of the caught positives' scores that a threshold stays well below."""


def threshold_for(ordinary: Float[np.ndarray, " texts"], rate: float) -> float:
    """The score that a new ordinary text exceeds with a probability of at most `rate`, given enough texts."""
    rank_from_top = max(1, math.floor(rate * (len(ordinary) + 1)))
    return float(np.sort(ordinary)[-rank_from_top])


def growth_of(ordinary: Float[np.ndarray, " texts"]) -> float:
    """How far the highest of n such scores rises when log n rises by one.

    The estimate is the mean excess of the scores' upper tail. That is exact for an exponential tail, and errs toward
    fewer alarms for a lighter one, such as the normal distribution's.
    """
    in_tail = max(_FEWEST_IN_TAIL, round(_TAIL_SHARE * len(ordinary)))
    tail = np.sort(ordinary)[-1 - in_tail :]
    return float(np.mean(tail - tail[0]))


def threshold_beyond(ordinary: Float[np.ndarray, " texts"], rate: float, growth: float) -> float:
    """As `threshold_for`, but where the texts are too few to hold one that rare, it goes on along their tail."""
    shortfall = max(1, 1 / (rate * (len(ordinary) + 1)))
    return threshold_for(ordinary, rate) + growth * math.log(shortfall)


def threshold_between(
    negatives: Float[np.ndarray, " negatives"], positives: Float[np.ndarray, " positives"], limit: float
) -> float:
    """A threshold at which new negatives can be shown to fire less often than `limit`.

    It starts at the score that a quarter of `limit` of the negatives exceed. A few dozen negatives place that score
    poorly, since the next one may well top them all. So the fewer they are, the further it is raised along their tail,
    but at most halfway to the weakest positives that it catches.
    """
    rate = _SHARE_OF_LIMIT * limit
    lowest = threshold_for(negatives, rate)
    caught = positives[positives > lowest]
    if not len(caught):
        return lowest
    shortfall = max(1, _FEWEST_IN_TAIL / (rate * len(negatives)))
    headroom = growth_of(negatives) * math.log(shortfall)
    gap = float(np.quantile(caught, _WEAKEST_POSITIVES)) - lowest
    return lowest + min(headroom, gap / 2)
