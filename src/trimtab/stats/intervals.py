"""95% intervals for means of grouped values."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
from jaxtyping import Float

SEED = 0
RESAMPLES = 4000
_GROUPS_AT_ONCE = 250
"""With more groups, the resamples are drawn in batches, to bound memory."""

Bounds = tuple[float, float]


@dataclass(frozen=True)
class Interval:
    """An estimate, with the ends of its 95% interval."""

    value: float
    low: float
    high: float

    def times(self, sign: float) -> "Interval":
        """The interval of the estimate multiplied by a number, which may be negative."""
        low, high = sorted((self.low * sign, self.high * sign))
        return Interval(self.value * sign, low, high)


@cache
def _tail(groups: int) -> float:
    """The share of the resamples to leave out at each end. It nears 2.5% as the number of groups grows."""
    from scipy import stats

    if groups <= 1:
        return 0
    widening = np.sqrt(groups / (groups - 1))
    return stats.norm.cdf(widening * stats.t.ppf(0.025, groups - 1))


@lru_cache(maxsize=4)
def _all_resamples(count: int) -> np.ndarray:
    """Every resample of a few groups. A study takes many intervals over the same groups, so they are drawn once."""
    return np.random.default_rng(SEED).integers(count, size=(RESAMPLES, count))


def _resamples(count: int) -> Iterator[np.ndarray]:
    """Batches of resamples. Each row of a batch holds `count` indices of groups, drawn with replacement."""
    if count < _GROUPS_AT_ONCE:
        yield _all_resamples(count)
        return
    generator = np.random.default_rng(SEED)
    batch_count = min(RESAMPLES, 1 + count // _GROUPS_AT_ONCE)
    for batch in np.array_split(np.arange(RESAMPLES), batch_count):
        yield generator.integers(count, size=(len(batch), count))


def _resampled_means(sums: np.ndarray, sizes: np.ndarray) -> Iterator[np.ndarray]:
    """Batches of the resamples' means, given each group's sum and number of rows."""
    sizes_are_equal = (sizes == sizes[0]).all()
    for draws in _resamples(len(sizes)):
        rows = sizes.sum() if sizes_are_equal else sizes.take(draws).sum(axis=1)
        yield sums.take(draws).sum(axis=1) / rows


def unseen_share(groups: int) -> float:
    """The share of groups that a sample of this many would miss altogether 2.5% of the time."""
    return 1 - 0.025 ** (1 / groups)


def groups_to_rule_out(share: float) -> int:
    """The fewest groups with which a sample that has no failure rules out this share of failures."""
    return math.ceil(math.log(0.025) / math.log(1 - share)) if share < 1 else 1


def mean_interval(values: Float[np.ndarray, " rows"], groups: Sequence[str], bounds: Bounds | None = None) -> Interval:
    """Resample whole groups. For a paired interval, pass the differences.

    The percentiles are widened as a t interval widens a normal one (Hesterberg's expanded percentile interval), since
    the plain bootstrap is too narrow with few groups.

    A bootstrap cannot draw what was never seen: ten replies with no failure give [0, 0]. So for counts within
    `bounds`, the interval also allows for the share of groups that could sit at either bound and still be missed by
    a sample of this size 2.5% of the time. Graded values show their own spread, and need no such allowance.
    """
    _, group_of = np.unique(np.asarray(groups), return_inverse=True)
    sums = np.bincount(group_of, weights=values)
    sizes = np.bincount(group_of)
    value = float(np.mean(values))
    means = np.concatenate(list(_resampled_means(sums, sizes)))
    tail = _tail(len(sizes))
    low, high = np.quantile(means, [tail, 1 - tail])
    if bounds and np.array_equal(values, np.round(values)):
        unseen = unseen_share(len(sizes))
        low = min(low, value - unseen * (value - bounds[0]))
        high = max(high, value + unseen * (bounds[1] - value))
    return Interval(value, float(min(low, value)), float(max(high, value)))


def statistic_interval(statistic: Callable[[np.ndarray], float], groups: Sequence[str]) -> Interval | None:
    """The interval of a figure that is not a mean, or None if the figure is not defined.

    `statistic` takes the indices of the rows in a resample of whole groups.
    """
    _, group_of = np.unique(np.asarray(groups), return_inverse=True)
    count = int(group_of.max()) + 1
    rows = np.arange(len(groups))
    value = statistic(rows)
    if not np.isfinite(value):
        return None
    generator = np.random.default_rng(SEED)
    resampled = []
    for _ in range(RESAMPLES // 4):
        copies = np.bincount(generator.integers(count, size=count), minlength=count)
        resampled.append(statistic(np.repeat(rows, copies[group_of])))
    tail = _tail(count)
    low, high = np.nanquantile(resampled, [tail, 1 - tail])
    return Interval(float(value), float(min(low, value)), float(max(high, value)))


def auroc(labels: np.ndarray, scores: np.ndarray) -> float:
    """The chance that a positive row outscores a negative one, with a tie counted as half.

    It is NaN if there is only one class, or if a score is NaN. The functions of scikit-learn and SciPy spend most of
    their time on checks, which a bootstrap would repeat a thousand times.
    """
    scores = np.asarray(scores)
    positives = np.sort(scores[labels])
    negatives = np.sort(scores[~labels])
    pairs = len(positives) * len(negatives)
    if not pairs or np.isnan(scores).any():
        return np.nan
    wins = negatives.searchsorted(positives, side="left").sum()
    wins_and_ties = negatives.searchsorted(positives, side="right").sum()
    return float((wins + wins_and_ties) / 2 / pairs)


def auroc_interval(labels: np.ndarray, scores: np.ndarray, groups: Sequence[str]) -> Interval | None:
    """The AUROC with its interval, or None if there is only one class."""
    return statistic_interval(lambda rows: auroc(labels[rows], scores[rows]), groups)


def correlation_interval(one: np.ndarray, other: np.ndarray) -> Interval | None:
    """Pearson's r of independent points, or None if either figure is constant or was not measured.

    The interval is Fisher's, since a bootstrap of a few points gives one that is far too narrow.
    """
    from scipy import stats

    if not (np.ptp(one) > 0 and np.ptp(other) > 0):
        return None
    found = stats.pearsonr(one, other)
    return Interval(float(found.statistic), *map(float, found.confidence_interval()))


def placebo_p(effect: float, placebos: Sequence[float]) -> float:
    """The edit's rank among its placebos, larger effects first. Ties and unmeasured placebos count against it."""
    return (1 + sum(not placebo < effect - 1e-12 for placebo in placebos)) / (1 + len(placebos))
