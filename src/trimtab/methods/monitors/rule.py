"""How the values at a text's tokens become a score and an alarm, for a whole text or while it is being written."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from trimtab.core.example import Turns
from trimtab.methods.monitors.poolings import (
    ATTENTION_LOGIT,
    ATTENTION_SCORE,
    LOGIT,
    MULTIMAX,
    NETWORK_HEADS,
    POOLINGS,
    ROLLING,
    PerToken,
    State,
    Values,
)

_SCORE_OF_NOTHING = -1e9
"""The score of a text with no token to read, which is too low to fire."""


def last_scores(traces: Sequence[PerToken]) -> Float[np.ndarray, " texts"]:
    """Each text's score after its last token."""
    return np.array([trace[-1] if len(trace) else _SCORE_OF_NOTHING for trace in traces])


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
    raises: tuple[tuple[int, float], ...] = ()
    """The thresholds by length. From each number of tokens on, the pooled score must be higher by so much."""
    alarm_stands: bool = False
    """Whether a text's score is the highest that any prefix had, so that no later token takes an alarm back."""
    usual_tokens: float = 1
    growth: float = 0
    """A monitor of 0.2.0 has no `raises`. It takes `growth` * log n from a text of n times `usual_tokens`."""

    def allowance(self, tokens: np.ndarray) -> np.ndarray:
        """What is taken from the pooled score of a text when this many of its tokens have been read."""
        amounts = self.growth * np.log(np.maximum(1, tokens / self.usual_tokens))
        for shortest, amount in self.raises:
            amounts[tokens >= shortest] = amount
        return amounts

    def adjusted(self, pooled: PerToken, tokens_before: int = 0, score_before: float | None = None) -> PerToken:
        """A text's score after each of some tokens, from its pooled score there."""
        scores = pooled - self.allowance(tokens_before + np.arange(1, len(pooled) + 1))
        if not self.alarm_stands:
            return scores
        return np.maximum(np.maximum.accumulate(scores), -np.inf if score_before is None else score_before)

    def running(self) -> "RunningScore":
        """The score of a new text, of which nothing has been read."""
        return RunningScore(self)

    def traces(self, texts: Sequence[Values]) -> list[PerToken]:
        """Each text's score after each of its tokens."""
        return [self.running().add(values) for values in texts]

    def scores(self, texts: Sequence[Values]) -> Float[np.ndarray, " texts"]:
        """Each text's score. A score above the threshold is an alarm."""
        return last_scores(self.traces(texts))

    def heat(self, values: Values) -> PerToken:
        """How much each token contributes to an alarm, from 0 to 1."""
        if not len(values):
            return np.empty(0)
        lengths = np.arange(1, len(values) + 1) if self.alarm_stands else np.array([len(values)])
        threshold = self.threshold + self.allowance(lengths)
        probe = POOLINGS[self.pooling].probe
        if probe == "attention":
            scores = values[:, ATTENTION_SCORE]
            return np.exp(scores - scores.max()) * (values[:, ATTENTION_LOGIT] > threshold)
        if probe == "multimax":  # A token counts by how near it comes to each head's highest value.
            heads = values[:, MULTIMAX]
            nearness = np.exp(heads - heads.max(axis=0)).mean(axis=1)
            return nearness / nearness.max() * (self.scores([values])[0] > self.threshold - self.margin)
        logits = values[:, ROLLING][:, :NETWORK_HEADS].sum(axis=1) if probe == "rolling_attention" else values[:, LOGIT]
        excess = np.maximum(logits - threshold + self.margin, 0)
        return excess / (excess.max() or 1)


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
        scores = rule.adjusted(pooled, self.tokens, self.score)
        self.tokens += len(values)
        self.score = float(scores[-1])
        return scores

    def __deepcopy__(self, memo: dict[int, object]) -> "RunningScore":
        """Nothing that it holds is changed in place, so a copy may share all of it."""
        return replace(self)
