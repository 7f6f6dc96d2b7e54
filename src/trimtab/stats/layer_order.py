"""Where a task lies among a model's layers, and which tasks lie earlier than others, with 95% intervals.

Two things are left to chance: which rows were held out, and how a probe's training went. So each resample draws the
held-out groups anew, and takes one of several refits of the probes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from jaxtyping import Bool, Float

from trimtab.stats.intervals import SEED, Interval

_RESAMPLES = 2000
_RESAMPLES_AT_ONCE = 100
_ENDS = (0.025, 0.975)
_ROUNDING = 1e-9

Scores = Float[np.ndarray, "*resamples layers"]


@dataclass(frozen=True)
class Curve:
    """A task's accuracy at each layer, and the same in each resample."""

    scores: Float[np.ndarray, " layers"]
    resampled: Float[np.ndarray, "resamples layers"]


@dataclass(frozen=True)
class Answers:
    """Whether each refit of each layer's probe is right on each held-out row."""

    correct: Bool[np.ndarray, "refits layers rows"]
    groups: Sequence[str]


def _as_another_refit(
    by_refit: Float[np.ndarray, "resamples refits layers"], generator: np.random.Generator
) -> Float[np.ndarray, "resamples layers"]:
    """One refit's scores for each resample.

    A few refits give only a rough idea of their spread. So a refit's distance from their mean is stretched at random,
    as a t distribution stretches a normal one.
    """
    resamples, refits, _ = by_refit.shape
    mean = by_refit.mean(axis=1)
    drawn = by_refit[np.arange(resamples), generator.integers(refits, size=resamples)]
    stretch = np.sqrt(refits / generator.chisquare(refits - 1, size=(resamples, 1)))
    return mean + stretch * (drawn - mean)


def _resampled_scores(answers: Answers, group_names: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    refits, layers, _ = answers.correct.shape
    own_groups, group_of = np.unique(group_names.searchsorted(answers.groups), return_inverse=True)
    sizes = np.bincount(group_of)
    sums = np.stack([np.bincount(group_of, weights=row) for row in answers.correct.reshape(refits * layers, -1)])
    group_draws = np.random.default_rng(SEED)  # Every task gets the same draws, so that their figures are paired.
    even_odds = np.full(len(group_names), 1 / len(group_names))
    found = []
    for _ in range(_RESAMPLES // _RESAMPLES_AT_ONCE):
        copies = group_draws.multinomial(len(group_names), even_odds, _RESAMPLES_AT_ONCE)[:, own_groups].astype(float)
        by_refit = (copies @ sums.T / np.maximum(copies @ sizes, 1)[:, None]).reshape(-1, refits, layers)
        found.append(_as_another_refit(by_refit, generator))
    return np.concatenate(found)


def curves_of(tasks: Mapping[str, Answers]) -> dict[str, Curve]:
    """Each task's curve. Tasks may share groups, which a resample then has or lacks for all of them."""
    group_names = np.unique([group for answers in tasks.values() for group in answers.groups])
    generator = np.random.default_rng(SEED + 1)
    return {
        name: Curve(answers.correct.mean(axis=(0, 2)), _resampled_scores(answers, group_names, generator))
        for name, answers in tasks.items()
    }


def _interval(value: float, resampled: np.ndarray) -> Interval:
    low, high = np.quantile(resampled, _ENDS)
    return Interval(float(value), float(min(low, value)), float(max(high, value)))


def _peaks(layers: Sequence[int], scores: Scores) -> Float[np.ndarray, "*resamples"]:
    """The mean layer, weighted by how far each layer's score is above the layers' mean. It is NaN for a flat curve."""
    excess = np.maximum(scores - scores.mean(axis=-1, keepdims=True), 0)
    total = excess.sum(axis=-1)
    return excess @ np.asarray(layers) / np.where(total > _ROUNDING, total, np.nan)


@dataclass(frozen=True)
class Peak:
    """The centre of the layers at which a task is read best. The single best layer would jump with every resample."""

    value: float
    resampled: Float[np.ndarray, " resamples"]

    @classmethod
    def of(cls, layers: Sequence[int], curve: Curve) -> "Peak | None":
        """None if every layer scores alike. In a resample where they do, the peak could be at any layer."""
        value = float(_peaks(layers, curve.scores))
        if np.isnan(value):
            return None
        resampled = _peaks(layers, curve.resampled)
        anywhere = np.random.default_rng(SEED).choice(layers, size=len(resampled))
        return cls(value, np.where(np.isnan(resampled), anywhere, resampled))

    @property
    def interval(self) -> Interval:
        return _interval(self.value, self.resampled)


def expected_layer(layers: Sequence[int], cumulative: Curve) -> Interval | None:
    """The mean layer, weighted by the accuracy that is gained when the mix grows to include it (Tenney et al. 2019).

    It divides by the whole gain, so it is None unless that gain's interval is above zero. A layer can also lose
    accuracy, which could put the mean outside the layers, so it is kept within them.
    """
    whole_gain = cumulative.resampled[:, -1] - cumulative.resampled[:, 0]
    if min(np.quantile(whole_gain, _ENDS[0]), cumulative.scores[-1] - cumulative.scores[0]) <= _ROUNDING:
        return None

    def mean_layer(scores: Scores) -> np.ndarray:
        gains = np.diff(scores, axis=-1)
        return np.clip(gains @ np.asarray(layers[1:]) / gains.sum(axis=-1), layers[0], layers[-1])

    return _interval(float(mean_layer(cumulative.scores)), mean_layer(cumulative.resampled[whole_gain > _ROUNDING]))


def centre_of_gravity(layers: Sequence[int], mix_weights: Float[np.ndarray, "refits layers"]) -> Interval:
    """The mean layer under the weights of a scalar mix (Tenney et al. 2019).

    Each refit stands for another train split. So their own spread gives the interval, and not that of their mean.
    """
    from scipy import stats

    centres = mix_weights @ np.asarray(layers)
    value = float(centres.mean())
    reach = float(stats.t.ppf(_ENDS[1], len(centres) - 1) * centres.std(ddof=1))
    return Interval(value, max(value - reach, layers[0]), min(value + reach, layers[-1]))


@dataclass(frozen=True)
class Gap:
    """How many layers later one task peaks than another."""

    earlier: str
    later: str
    layers: Interval


def gaps_between(layers: Sequence[int], peaks: Mapping[str, Peak]) -> list[Gap]:
    """The gap of every pair of tasks. The intervals are widened so that all of them hold together, 95% of the time.

    Thirteen tasks have 78 pairs, and plain intervals would show an order in a few of them by chance. So each interval
    is as many standard errors wide as the worst pair's deviation is, in all but 5% of the resamples.
    """
    pairs = list(combinations(sorted(peaks, key=lambda name: peaks[name].value), 2))
    if not pairs:
        return []
    resampled = np.stack([peaks[later].resampled - peaks[earlier].resampled for earlier, later in pairs])
    errors = resampled.std(axis=1)
    deviations = np.abs(resampled - resampled.mean(axis=1, keepdims=True)) / np.maximum(errors, _ROUNDING)[:, None]
    reaches = np.quantile(deviations.max(axis=0), 0.95) * errors
    widest = float(layers[-1] - layers[0])
    gaps = []
    for (earlier, later), reach in zip(pairs, reaches.tolist(), strict=True):
        value = peaks[later].value - peaks[earlier].value
        gaps.append(Gap(earlier, later, Interval(value, max(value - reach, -widest), min(value + reach, widest))))
    return gaps
