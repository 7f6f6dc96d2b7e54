"""A probe on every token of a conversation, whose values are pooled into one score and compared with a threshold."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float, Int

from trimtab.core.example import Turns
from trimtab.core.spec import Registry
from trimtab.methods.probes import BINARY, PROBES, Features

Values = Float[np.ndarray, "tokens 3"]
"""What a monitor's three heads give at each token. The next three names are the columns."""
LOGIT, ATTENTION_LOGIT, ATTENTION_SCORE = range(3)

Pool = Callable[[Values, int], float]
"""Makes one score of a text's values, given the size of the rolling window."""

_PROBE_PENALTY = 100
_REFITS = 2
_TAIL_SHARE = 0.05
_FEWEST_IN_TAIL = 10
_SCORE_OF_NOTHING = -1e9
_SHARE_OF_LIMIT = 0.25
"""A threshold aims at this share of the limit on negatives, since the limit applies to an interval's upper bound."""
_WEAKEST_POSITIVES = 0.1
"""The quantile of the caught positives' scores that a threshold stays well below."""


@dataclass(frozen=True)
class Pooling:
    """A way to make one score of the values at all of a text's tokens."""

    pool: Pool
    rises_with_length: bool
    """Whether it can pick out the highest of many values. Such a score is lowered for a long text."""
    uses_attention: bool
    """Whether it reads the attention probe, which is trained only if some pooling does."""


POOLINGS: Registry[Pooling] = Registry("pooling")


def _pooling(name: str, *, rises_with_length: bool, uses_attention: bool = False) -> Callable[[Pool], Pooling]:
    """Register a function as the pooling of this name."""
    return lambda pool: POOLINGS.register(name)(Pooling(pool, rises_with_length, uses_attention))


def _attention_weights(values: Values) -> Float[np.ndarray, " tokens"]:
    """Each token's weight, relative to the greatest."""
    scores = values[:, ATTENTION_SCORE]
    return np.exp(scores - scores.max())


@_pooling("mean", rises_with_length=False)
def _mean(values: Values, window: int) -> float:
    return values[:, LOGIT].mean()


@_pooling("max", rises_with_length=True)
def _max(values: Values, window: int) -> float:
    return values[:, LOGIT].max()


@_pooling("last", rises_with_length=False)
def _last(values: Values, window: int) -> float:
    return values[-1, LOGIT]


@_pooling("window", rises_with_length=True)
def _window(values: Values, window: int) -> float:
    size = min(window, len(values))
    rolling_means = np.convolve(values[:, LOGIT], np.full(size, 1 / size), "valid")
    return rolling_means.max()


@_pooling("attention", rises_with_length=True, uses_attention=True)
def _attention(values: Values, window: int) -> float:
    return np.average(values[:, ATTENTION_LOGIT], weights=_attention_weights(values))


def pooled(pooling: str, texts: Sequence[Values], window: int) -> Float[np.ndarray, " texts"]:
    """One score for each text. A text with no token to read gets a score too low to fire."""
    pool = POOLINGS[pooling].pool
    scores = [pool(values, window) if len(values) else _SCORE_OF_NOTHING for values in texts]
    return np.array(scores, np.float64)


def _token_probe(
    method: str, texts: Sequence[Features], labels: np.ndarray, device: str
) -> Float[np.ndarray, " width+1"]:
    """Fit a probe on single tokens, each of which has its text's label. The last entry is the bias."""
    targets = np.repeat(labels.astype(int), [len(text) for text in texts])
    probe = PROBES[method](np.concatenate(texts), targets, BINARY, _PROBE_PENALTY, device)
    return np.append(probe.direction, probe.bias[1] - probe.bias[0])


def _higher_half(text: Features, probe: Float[np.ndarray, " width+1"]) -> Features:
    """The half of a text's tokens that a probe scores highest."""
    from_lowest = np.argsort(text @ probe[:-1])
    return text[from_lowest[len(text) // 2 :]]


def fit_heads(
    method: str, texts: Sequence[Features], labels: np.ndarray, attention: bool, device: str = "cpu"
) -> Float[np.ndarray, "width+1 3"]:
    """Fit the three heads that give a token's Values. Without `attention`, the last two are zero.

    Many of a positive text's tokens do not show the trait, so the token probe is fitted again on the half of them that
    it scores highest.
    """
    from trimtab.methods.solvers.attention import fit_attention

    probe = _token_probe(method, texts, labels, device)
    for _ in range(_REFITS):
        kept = [_higher_half(text, probe) if label else text for text, label in zip(texts, labels, strict=True)]
        probe = _token_probe(method, kept, labels, device)
    attention_heads = fit_attention(texts, labels, device) if attention else np.zeros((len(probe), 2))
    return np.column_stack([probe, attention_heads]).astype(np.float32)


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


@dataclass(frozen=True)
class PooledTexts:
    """Some texts under one pooling. Pooling is the slow part of scoring, and no threshold or allowance changes it."""

    scores: Float[np.ndarray, " texts"]
    tokens: Int[np.ndarray, " texts"]
    """How many tokens were read of each text."""


@dataclass(frozen=True)
class AlarmRule:
    """How a monitor turns the values at a text's tokens into an alarm."""

    layer: int
    pooling: str
    window: int
    turns: Turns
    plain: bool
    """Whether the monitor was fitted on texts with no chat template, and so reads everything as such a text."""
    threshold: float = 0
    margin: float = 0
    """A score this near the threshold is uncertain."""
    usual_tokens: float = 1
    """The mean length of the ordinary texts that the threshold was set on."""
    growth: float = 0
    """A text of n times `usual_tokens` has n times the chances to fire, so its score is lowered by `growth` * log n."""

    def _length_allowance(self, tokens: int | np.ndarray) -> np.ndarray:
        return self.growth * np.log(np.maximum(1, tokens / self.usual_tokens))

    def pool(self, texts: Sequence[Values]) -> PooledTexts:
        """The texts under this rule's pooling."""
        return PooledTexts(pooled(self.pooling, texts, self.window), np.array([len(values) for values in texts]))

    def adjusted(self, texts: PooledTexts) -> Float[np.ndarray, " texts"]:
        """Each text's pooled score, less the allowance for its length."""
        return texts.scores - self._length_allowance(texts.tokens)

    def scores(self, texts: Sequence[Values]) -> Float[np.ndarray, " texts"]:
        """Each text's score. A score above the threshold is an alarm."""
        return self.adjusted(self.pool(texts))

    def calibrated(self, ordinary: PooledTexts, false_alarms: float, uncertain: float) -> "AlarmRule":
        """This rule, set so that it fires on one share of the ordinary texts and is uncertain about another."""
        rule = self
        was_read = ordinary.tokens > 0
        if POOLINGS[self.pooling].rises_with_length and was_read.any():
            usual_tokens = float(ordinary.tokens[was_read].mean())
            rule = replace(self, usual_tokens=usual_tokens, growth=growth_of(ordinary.scores[was_read]))
        threshold = threshold_for(rule.adjusted(ordinary), false_alarms)
        return rule.with_threshold(threshold, ordinary, uncertain)

    def with_threshold(self, threshold: float, ordinary: PooledTexts, uncertain: float) -> "AlarmRule":
        """This rule at another threshold, with the margin that holds the share `uncertain` of the ordinary texts."""
        distances = np.abs(self.adjusted(ordinary) - threshold)
        return replace(self, threshold=threshold, margin=float(np.quantile(distances, uncertain)))

    def heat(self, values: Values) -> Float[np.ndarray, " tokens"]:
        """How much each token contributes to an alarm, from 0 to 1."""
        threshold = self.threshold + float(self._length_allowance(len(values)))
        if POOLINGS[self.pooling].uses_attention and len(values):
            return _attention_weights(values) * (values[:, ATTENTION_LOGIT] > threshold)
        excess = np.maximum(values[:, LOGIT] - threshold + self.margin, 0)
        return excess / (excess.max(initial=0) or 1)
