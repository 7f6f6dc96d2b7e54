"""The ways to make one score of the values at a text's tokens.

A pooling takes some new tokens, and the state that the earlier tokens left. It gives the text's score after each new
token, and the next state. A whole text is simply one piece, so offline and streamed scores come from the same code.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Float

from trimtab.core.spec import Registry

Values = Float[np.ndarray, "tokens values"]
"""What a monitor's heads give at each token. The names below are the columns. A monitor with no network has three."""
NETWORK_HEADS = 10
LOGIT, ATTENTION_LOGIT, ATTENTION_SCORE = range(3)
ROLLING = slice(3, 3 + 2 * NETWORK_HEADS)
"""Each head's value, and then each head's attention score."""
MULTIMAX = slice(ROLLING.stop, ROLLING.stop + NETWORK_HEADS)
NETWORK_COLUMNS = {"rolling_attention": ROLLING, "multimax": MULTIMAX}

PerToken = Float[np.ndarray, " tokens"]
State = tuple[np.ndarray, ...]
"""All that a pooling keeps of the tokens so far. It is empty at first, is bounded, and is never changed in place."""
Pool = Callable[[Values, State, int], tuple[PerToken, State]]
"""It is given at least one token in float64, the state, and the size of the rolling window."""
Probe = Literal["linear", "attention", "rolling_attention", "multimax"]


@dataclass(frozen=True)
class Pooling:
    """A way to make one score of the values at all of a text's tokens."""

    pool: Pool
    probe: Probe
    """The probe whose values it reads. A probe is trained only if some pooling reads it."""
    rises_with_length: bool
    """Whether it can pick out the highest of many values. Such a score needs a higher threshold in a long text."""
    never_falls: bool
    """Whether no later token can lower it."""


POOLINGS: Registry[Pooling] = Registry("pooling")


def _pooling(
    name: str, probe: Probe, *, rises_with_length: bool = True, never_falls: bool = False
) -> Callable[[Pool], Pooling]:
    """Register a function as the pooling of this name."""
    return lambda pool: POOLINGS.register(name)(Pooling(pool, probe, rises_with_length, never_falls))


def _accumulated(operation: np.ufunc, new: np.ndarray, so_far: np.ndarray | None) -> np.ndarray:
    """The running result of an operation after each new row. `so_far` is one row, which holds the earlier result."""
    if so_far is None:
        return operation.accumulate(new)
    return operation.accumulate(np.concatenate([so_far, new]))[1:]


def _last_rows(rows: np.ndarray, count: int = 1) -> np.ndarray:
    """They are copied, since a view would keep all of the rows in memory."""
    return rows[len(rows) - count :].copy()


def _windows(rows: np.ndarray, window: int) -> np.ndarray:
    """Every run of `window` rows, along a new second axis."""
    starts = np.arange(len(rows) - window + 1)
    return rows[starts[:, None] + np.arange(window)]


@_pooling("mean", "linear", rises_with_length=False)
def _mean(values: Values, state: State, window: int) -> tuple[PerToken, State]:
    (so_far,) = state or (None,)
    logit_and_one = np.column_stack([values[:, LOGIT], np.ones(len(values))])
    totals = _accumulated(np.add, logit_and_one, so_far)
    return totals[:, 0] / totals[:, 1], (_last_rows(totals),)


@_pooling("max", "linear", never_falls=True)
def _max(values: Values, state: State, window: int) -> tuple[PerToken, State]:
    (so_far,) = state or (None,)
    highest = _accumulated(np.maximum, values[:, LOGIT], so_far)
    return highest, (_last_rows(highest),)


@_pooling("last", "linear", rises_with_length=False)
def _last(values: Values, state: State, window: int) -> tuple[PerToken, State]:
    return values[:, LOGIT], ()


@_pooling("window", "linear")
def _window(values: Values, state: State, window: int) -> tuple[PerToken, State]:
    """The highest mean of a full window. A text that is shorter than one window has the mean of its tokens."""
    recent, so_far = state or (np.zeros((window - 1, 2)), None)
    logit_and_one = np.column_stack([values[:, LOGIT], np.ones(len(values))])
    rows = np.concatenate([recent, logit_and_one])
    sums, counts = _windows(rows, window).sum(axis=1).T
    means, is_full = sums / counts, counts == window
    highest = _accumulated(np.maximum, np.where(is_full, means, -np.inf), so_far)
    return np.where(is_full, highest, means), (_last_rows(rows, window - 1), _last_rows(highest))


@_pooling("attention", "attention")
def _attention(values: Values, state: State, window: int) -> tuple[PerToken, State]:
    """The mean of the logits, weighted by a softmax over the whole text (McKenzie et al. 2025).

    The sums are kept as logarithms so that none overflows, and so positive and negative logits are summed apart.
    """
    (so_far,) = state or (None,)
    logits = values[:, ATTENTION_LOGIT]
    terms = np.column_stack([np.maximum(logits, 0), np.maximum(-logits, 0), np.ones(len(values))])
    with np.errstate(divide="ignore", invalid="ignore"):
        log_sums = _accumulated(np.logaddexp, np.log(terms) + values[:, [ATTENTION_SCORE]], so_far)
    positive, negative, weight = log_sums.T
    return np.exp(positive - weight) - np.exp(negative - weight), (_last_rows(log_sums),)


@_pooling("rolling_attention", "rolling_attention", never_falls=True)
def _rolling_attention(values: Values, state: State, window: int) -> tuple[PerToken, State]:
    """The highest window, by the sum of the heads' attention-weighted means there (after Kramár et al. 2026)."""
    recent, so_far = state or (_unattended(window - 1), None)
    rows = np.concatenate([recent, values[:, ROLLING]])
    windows = _windows(rows, window)
    head_values, scores = windows[..., :NETWORK_HEADS], windows[..., NETWORK_HEADS:]
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    means = (weights * head_values).sum(axis=1) / weights.sum(axis=1)
    highest = _accumulated(np.maximum, means.sum(axis=1), so_far)
    return highest, (_last_rows(rows, window - 1), _last_rows(highest))


def _unattended(tokens: int) -> np.ndarray:
    """Rows that get no attention, which fill the windows at the start of a text."""
    return np.tile(np.repeat([0, -np.inf], NETWORK_HEADS), (tokens, 1))


@_pooling("multimax", "multimax", never_falls=True)
def _multimax(values: Values, state: State, window: int) -> tuple[PerToken, State]:
    """Each head's highest value, summed over the heads (Kramár et al. 2026)."""
    (so_far,) = state or (None,)
    highest = _accumulated(np.maximum, values[:, MULTIMAX], so_far)
    return highest.sum(axis=1), (_last_rows(highest),)
