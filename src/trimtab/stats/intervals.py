"""95% intervals for means of grouped values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

SEED = 0
RESAMPLES = 4000
_GROUPS_AT_ONCE = 250
"""With more groups, the resamples are drawn in batches, to bound memory."""

Bounds = tuple[float, float]


@dataclass(frozen=True)
class Interval:
    value: float
    low: float
    high: float

    def times(self, sign: float) -> "Interval":
        return Interval(self.value * sign, *sorted((self.low * sign, self.high * sign)))


def _tail(groups: int) -> float:
    from scipy import stats

    return stats.norm.cdf(np.sqrt(groups / (groups - 1)) * stats.t.ppf(0.025, groups - 1)) if groups > 1 else 0


def mean_interval(values: Float[np.ndarray, " rows"], groups: Sequence[str], bounds: Bounds | None = None) -> Interval:
    """Resample whole groups. For a paired interval, pass the differences.

    The percentiles are widened as a t interval widens a normal one (Hesterberg's expanded percentile interval), since
    the plain bootstrap is too narrow with few groups.

    A bootstrap cannot draw what was never seen: ten replies with no failure give [0, 0]. So for counts within
    `bounds`, the interval also allows for the share of groups that could sit at either bound and still be missed by
    a sample of this size 2.5% of the time. Graded values show their own spread, and need no such allowance.
    """
    _, group_of = np.unique(np.asarray(groups), return_inverse=True)
    sums, sizes = np.bincount(group_of, weights=values), np.bincount(group_of)
    count, value = len(sizes), float(np.mean(values))
    generator = np.random.default_rng(SEED)
    batches = np.array_split(np.arange(RESAMPLES), min(RESAMPLES, 1 + count // _GROUPS_AT_ONCE))
    draws = (generator.integers(count, size=(len(batch), count)) for batch in batches)
    means = np.concatenate([sums[draw].sum(axis=1) / sizes[draw].sum(axis=1) for draw in draws])
    low, high = np.quantile(means, [tail := _tail(count), 1 - tail])
    if bounds and np.array_equal(values, np.round(values)):
        unseen = 1 - 0.025 ** (1 / count)
        low, high = min(low, value - unseen * (value - bounds[0])), max(high, value + unseen * (bounds[1] - value))
    return Interval(value, float(min(low, value)), float(max(high, value)))


def statistic_interval(statistic: Callable[[np.ndarray], float], groups: Sequence[str]) -> Interval | None:
    """For a figure that is no mean. `statistic` takes the indices of the rows in a resample of whole groups."""
    _, group_of = np.unique(np.asarray(groups), return_inverse=True)
    generator, count, rows = np.random.default_rng(SEED), group_of.max() + 1, np.arange(len(groups))
    draws = (np.bincount(generator.integers(count, size=count), minlength=count) for _ in range(RESAMPLES // 4))
    values, value = [statistic(np.repeat(rows, copies[group_of])) for copies in draws], statistic(rows)
    if not np.isfinite(value):
        return None
    low, high = np.nanquantile(values, [tail := _tail(count), 1 - tail])
    return Interval(float(value), float(min(low, value)), float(max(high, value)))


def auroc(labels: np.ndarray, scores: np.ndarray) -> float:
    """NaN with one class. scikit-learn's spends ten times as long on checks, which a bootstrap would repeat."""
    from scipy.stats import rankdata

    pairs = (count := int(labels.sum())) * (len(labels) - count)
    return float((rankdata(scores)[labels].sum() - count * (count + 1) / 2) / pairs) if pairs else np.nan


def auroc_interval(labels: np.ndarray, scores: np.ndarray, groups: Sequence[str]) -> Interval | None:
    return statistic_interval(lambda rows: auroc(labels[rows], scores[rows]), groups)


def placebo_p(effect: float, placebos: Sequence[float]) -> float:
    """The edit's rank among its placebos, larger effects first. Ties and unmeasured placebos count against it."""
    return (1 + sum(not placebo < effect - 1e-12 for placebo in placebos)) / (1 + len(placebos))
