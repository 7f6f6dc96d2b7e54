"""A probe on every token of a conversation, pooled into one score."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from trimtab.core.example import Turns
from trimtab.core.spec import Registry
from trimtab.methods.probes import BINARY, PROBES, Features, standardised

Values = Float[np.ndarray, "tokens 3"]
"""At each token: the probe's logit, and the attention probe's own logit and attention score."""

POOLINGS: Registry[Callable[[Values, int], float]] = Registry("pooling")
_PENALTY, _STEPS = 100, 150


@POOLINGS.register("mean")
def _mean(values: Values, window: int) -> float:
    return values[:, 0].mean()


@POOLINGS.register("max")
def _max(values: Values, window: int) -> float:
    return values[:, 0].max()


@POOLINGS.register("last")
def _last(values: Values, window: int) -> float:
    return values[-1, 0]


@POOLINGS.register("window")
def _window(values: Values, window: int) -> float:
    size = min(window, len(values))
    return np.convolve(values[:, 0], np.full(size, 1 / size), "valid").max()


@POOLINGS.register("attention")
def _attention(values: Values, window: int) -> float:
    return np.average(values[:, 1], weights=np.exp(values[:, 2] - values[:, 2].max()))


def pooled(pooling: str, texts: Sequence[Values], window: int) -> Float[np.ndarray, " texts"]:
    """A text with no token to read cannot fire."""
    return np.array([POOLINGS[pooling](values, window) if len(values) else -1e9 for values in texts], np.float64)


def _attending(texts: Sequence[Features], labels: np.ndarray) -> Float[np.ndarray, "width+1 2"]:
    """A logit and an attention score for each token, trained together on whole texts (McKenzie et al. 2025)."""
    import torch

    standard, mean, scale = standardised(np.concatenate(texts))
    tokens, targets = torch.tensor(standard), torch.tensor(labels, dtype=torch.float32)
    text_of = torch.arange(len(texts)).repeat_interleave(torch.tensor([len(text) for text in texts]))
    heads, bias = torch.zeros(tokens.shape[1], 2, requires_grad=True), torch.zeros((), requires_grad=True)
    optimiser = torch.optim.Adam([heads, bias], lr=0.1 / math.sqrt(tokens.shape[1]))
    balance = torch.where(targets > 0, 0.5 / targets.sum(), 0.5 / (1 - targets).sum())
    for _ in range(_STEPS):
        logits, scores = (tokens @ heads).T
        weights = scores.clamp(-30, 30).exp()
        total, mass = torch.zeros(2, len(texts)).index_add(1, text_of, torch.stack([weights * logits, weights]))
        loss = torch.nn.functional.binary_cross_entropy_with_logits(
            total / mass + bias, targets, balance, reduction="sum"
        )
        optimiser.zero_grad()
        (loss + 0.01 * heads.square().sum()).backward()
        optimiser.step()
    weights_of = heads.detach().numpy() / scale[:, None]
    return np.vstack([weights_of, [bias.item(), 0] - mean @ weights_of])


def fit_heads(
    method: str, texts: Sequence[Features], labels: np.ndarray, attention: bool
) -> Float[np.ndarray, "width+1 3"]:
    """For the plain probe, every token has its text's label."""
    targets = np.repeat(labels.astype(int), [len(text) for text in texts])
    probe = PROBES[method](np.concatenate(texts), targets, BINARY, _PENALTY)
    plain = np.append(probe.direction, probe.bias[1] - probe.bias[0])
    return np.column_stack([plain, _attending(texts, labels) if attention else np.zeros((len(plain), 2))]).astype("f")


def threshold_for(ordinary: Float[np.ndarray, " texts"], rate: float) -> float:
    """The score that a new ordinary text exceeds with a probability of at most `rate`, given enough texts."""
    return float(np.sort(ordinary)[-max(1, math.floor(rate * (len(ordinary) + 1)))])


@dataclass(frozen=True)
class Rule:
    """How a frozen monitor turns its heads' values into an alarm."""

    layer: int
    pooling: str
    window: int
    threshold: float
    margin: float
    """A score this near the threshold is uncertain."""
    turns: Turns
    plain: bool
    """It was fitted on texts with no chat template, and so reads everything as such a text."""

    def scores(self, texts: Sequence[Values]) -> Float[np.ndarray, " texts"]:
        return pooled(self.pooling, texts, self.window)

    def heat(self, values: Values) -> Float[np.ndarray, " tokens"]:
        """From 0 to 1: how much each token speaks for an alarm."""
        if self.pooling == "attention" and len(values):
            return np.exp(values[:, 2] - values[:, 2].max()) * (values[:, 1] > self.threshold)
        lead = np.maximum(values[:, 0] - self.threshold + self.margin, 0)
        return lead / (lead.max(initial=0) or 1)
