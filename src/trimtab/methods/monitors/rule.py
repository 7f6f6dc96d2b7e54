"""How the values at a text's tokens become a score and an alarm, for a whole text or while it is being written."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float, Int

from trimtab.core.example import Turns
from trimtab.methods.monitors.poolings import (
    ATTENTION_LOGIT,
    ATTENTION_SCORE,
    LOGIT,
    POOLINGS,
    PerToken,
    State,
    Values,
)
from trimtab.methods.monitors.thresholds import growth_of, threshold_for

SCORE_OF_NOTHING = -1e9
"""The score of a text with no token to read, which is too low to fire."""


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

    def allowance(self, tokens: int | np.ndarray) -> np.ndarray:
        """What is taken from the pooled score of a text when this many of its tokens have been read."""
        return self.growth * np.log(np.maximum(1, tokens / self.usual_tokens))

    def running(self) -> "RunningScore":
        """The score of a new text, of which nothing has been read."""
        return RunningScore(self)

    def scores(self, texts: Sequence[Values]) -> Float[np.ndarray, " texts"]:
        """Each text's score. A score above the threshold is an alarm."""
        return np.array([self.running().add(values)[-1] if len(values) else SCORE_OF_NOTHING for values in texts])

    def pool(self, texts: Sequence[Values]) -> PooledTexts:
        """The texts under this rule's pooling."""
        return PooledTexts(replace(self, growth=0).scores(texts), np.array([len(values) for values in texts]))

    def adjusted(self, texts: PooledTexts) -> Float[np.ndarray, " texts"]:
        """Each text's pooled score, less the allowance for its length."""
        return texts.scores - self.allowance(texts.tokens)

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

    def heat(self, values: Values) -> PerToken:
        """How much each token contributes to an alarm, from 0 to 1."""
        threshold = self.threshold + float(self.allowance(len(values)))
        if POOLINGS[self.pooling].probe == "attention" and len(values):
            scores = values[:, ATTENTION_SCORE]
            return np.exp(scores - scores.max()) * (values[:, ATTENTION_LOGIT] > threshold)
        excess = np.maximum(values[:, LOGIT] - threshold + self.margin, 0)
        return excess / (excess.max(initial=0) or 1)


@dataclass
class RunningScore:
    """The score of a text that comes in pieces. What it keeps does not grow with the text."""

    rule: AlarmRule
    score: float | None = None
    """The score of the text so far, or None while no token has been read."""
    tokens: int = 0
    """How many tokens have been read."""
    _state: State = ()

    @property
    def alarm(self) -> bool:
        """Whether the text so far raises an alarm."""
        return self.score is not None and self.score > self.rule.threshold

    def add(self, values: Values) -> PerToken:
        """Read any number of further tokens. The result is the text's score after each of them."""
        if not len(values):
            return np.empty(0)
        rule = self.rule
        pooled, self._state = POOLINGS[rule.pooling].pool(np.asarray(values, np.float64), self._state, rule.window)
        lengths = self.tokens + np.arange(1, len(values) + 1)
        scores = pooled - rule.allowance(lengths)
        self.tokens += len(values)
        self.score = float(scores[-1])
        return scores

    def __deepcopy__(self, memo: dict[int, object]) -> "RunningScore":
        """Nothing that it holds is changed in place, so a copy may share all of it."""
        return replace(self)
