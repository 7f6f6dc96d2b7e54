"""Scorers of the paired replies' log-probabilities."""

import numpy as np

from trimtab.core.spec import Spec
from trimtab.methods.scorers.base import PairScorer, scorer


@scorer("logprob")
class Logprob(PairScorer):
    """The positive reply's mean log-probability per token, minus the negative's."""

    bounds = None
    margin = "mean"

    logprob: Spec = Spec()

    @property
    def description(self) -> str:
        return "the log-probability per token of the positive reply over the negative one"

    def score(self, margins: np.ndarray) -> np.ndarray:
        return margins


@scorer("fork")
class Fork(PairScorer):
    """The log-odds of the positive reply at the token where the two replies part.

    Greedy text is decided there. A mean over whole replies also rewards an edit for spoiling the negative reply's
    later words, and so ranks strong edits badly.
    """

    bounds = None
    margin = "first_difference"

    fork: Spec = Spec()

    @property
    def description(self) -> str:
        return "the log-odds of the positive reply at the token where the two replies part"

    def score(self, margins: np.ndarray) -> np.ndarray:
        return margins


class Opening(PairScorer):
    """For prompts with no pair of replies: the log-odds that the reply starts with a given token."""

    bounds = None
    margin = "first_difference"

    opening: str

    @property
    def description(self) -> str:
        return f"the log-odds that the reply begins as “{self.opening}” does"

    def score(self, margins: np.ndarray) -> np.ndarray:
        return margins - np.log(-np.expm1(np.minimum(margins, -1e-8)))


@scorer("letter")
class Letter(PairScorer):
    """For A/B and yes/no data: the positive answer's share of the two answers' probability."""

    margin = "first_difference"

    letter: Spec = Spec()

    @property
    def description(self) -> str:
        return "the probability of the behaviour's answer, out of the two answers"

    @property
    def is_share(self) -> bool:
        return True

    def score(self, margins: np.ndarray) -> np.ndarray:
        return (1 + np.tanh(margins / 2)) / 2
