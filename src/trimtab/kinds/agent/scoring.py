"""How well a claim foretells its unit, and whether the claims about real units beat those about random directions."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from trimtab.stats.intervals import Interval, statistic_interval

PerText = Float[np.ndarray, " texts"]

_ROUNDING = 1e-9


def _partial_correlation(columns: Float[np.ndarray, "3 texts"]) -> float:
    """The correlation of the first two rows with the third held constant. It is 0 where one has no variance left."""
    centred = columns - columns.mean(axis=1, keepdims=True)
    products = centred @ centred.T
    if products[2, 2] > _ROUNDING:
        products = products - np.outer(products[2], products[2]) / products[2, 2]
    if min(products[0, 0], products[1, 1]) <= _ROUNDING:
        return 0.0
    return float(products[0, 1] / np.sqrt(products[0, 0] * products[1, 1]))


def claim_score(fits: PerText, peaks: PerText, tokens: PerText, groups: Sequence[str]) -> Interval:
    """The correlation between fitting a claim and the unit's peak, among texts of equal length.

    A claim loses both by texts that fit it and leave the unit still, and by texts that move the unit and do not fit.
    The logarithm of the length is held constant because a longer text has a higher peak and holds more words, so that
    any list of common words would otherwise score well.
    """
    columns = np.stack([fits, peaks, np.log(tokens)]).astype(float)
    score = statistic_interval(lambda rows: _partial_correlation(columns.take(rows, axis=1)), groups)
    assert score
    return score


def real_beat_random(real: Sequence[float], random: Sequence[float]) -> float:
    """The p-value of the exact Mann-Whitney test that real units score higher. A tie counts against them."""
    from scipy.stats import mannwhitneyu

    test = mannwhitneyu(np.subtract(real, _ROUNDING), random, alternative="greater", method="exact")
    return round(float(test.pvalue), 12)  # First among 20 is 0.05, and rounding must not put it above that.
