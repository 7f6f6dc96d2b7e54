"""A probe on every token of a conversation, pooled into one score."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from trimtab.core.example import Turns
from trimtab.core.spec import Registry
from trimtab.methods.probes import BINARY, PROBES, Features, standardised

Values = Float[np.ndarray, "tokens 3"]
"""At each token: the probe's logit, and the attention probe's own logit and attention score."""

POOLINGS: Registry[Callable[[Values, int], float]] = Registry("pooling")
_PEAKS = ("max", "window", "attention")
"""The poolings that can pick out the highest of many values, and so rise with a text's length."""
_PENALTY, _STEPS, _REFITS = 100, 150, 2
_TAIL, _FEWEST_IN_TAIL = 0.05, 10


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


def _on_tokens(method: str, texts: Sequence[Features], labels: np.ndarray) -> Float[np.ndarray, " width+1"]:
    targets = np.repeat(labels.astype(int), [len(text) for text in texts])
    probe = PROBES[method](np.concatenate(texts), targets, BINARY, _PENALTY)
    return np.append(probe.direction, probe.bias[1] - probe.bias[0])


def fit_heads(
    method: str, texts: Sequence[Features], labels: np.ndarray, attention: bool
) -> Float[np.ndarray, "width+1 3"]:
    """Many of a positive text's tokens show nothing, so the plain probe is fitted again on the half that it favours."""
    plain = _on_tokens(method, texts, labels)
    for _ in range(_REFITS):
        telling = [
            text[np.argsort(text @ plain[:-1])[len(text) // 2 :]] if label else text
            for text, label in zip(texts, labels, strict=True)
        ]
        plain = _on_tokens(method, telling, labels)
    return np.column_stack([plain, _attending(texts, labels) if attention else np.zeros((len(plain), 2))]).astype("f")


def threshold_for(ordinary: Float[np.ndarray, " texts"], rate: float) -> float:
    """The score that a new ordinary text exceeds with a probability of at most `rate`, given enough texts."""
    return float(np.sort(ordinary)[-max(1, math.floor(rate * (len(ordinary) + 1)))])


def growth_of(ordinary: Float[np.ndarray, " texts"]) -> float:
    """How far the highest of n such scores rises as log n does by one: the mean excess of their tail.

    That is exact for an exponential tail, and errs toward fewer alarms for a lighter one, such as the normal's.
    """
    tail = np.sort(ordinary)[-1 - max(_FEWEST_IN_TAIL, round(_TAIL * len(ordinary))) :]
    return float(np.mean(tail - tail[0]))


@dataclass(frozen=True)
class AlarmRule:
    """How a frozen monitor turns its heads' values into an alarm."""

    layer: int
    pooling: str
    window: int
    turns: Turns
    plain: bool
    """It was fitted on texts with no chat template, and so reads everything as such a text."""
    threshold: float = 0
    margin: float = 0
    """A score this near the threshold is uncertain."""
    usual_tokens: float = 1
    growth: float = 0
    """A text of n times `usual_tokens` has n times the chances to fire, so its score is lowered by `growth` * log n."""

    def _allowance(self, values: Values) -> float:
        return self.growth * math.log(max(1, len(values) / self.usual_tokens))

    def scores(self, texts: Sequence[Values]) -> Float[np.ndarray, " texts"]:
        return pooled(self.pooling, texts, self.window) - [self._allowance(values) for values in texts]

    def calibrated(self, ordinary: Sequence[Values], false_alarms: float, uncertain: float) -> "AlarmRule":
        rule, read = self, [values for values in ordinary if len(values)]
        if self.pooling in _PEAKS and read:
            growth = growth_of(pooled(self.pooling, read, self.window))
            rule = replace(self, usual_tokens=float(np.mean([len(values) for values in read])), growth=growth)
        threshold = threshold_for(scores := rule.scores(ordinary), false_alarms)
        return replace(rule, threshold=threshold, margin=float(np.quantile(np.abs(scores - threshold), uncertain)))

    def heat(self, values: Values) -> Float[np.ndarray, " tokens"]:
        """From 0 to 1: how much each token speaks for an alarm."""
        threshold = self.threshold + self._allowance(values)
        if self.pooling == "attention" and len(values):
            return np.exp(values[:, 2] - values[:, 2].max()) * (values[:, 1] > threshold)
        lead = np.maximum(values[:, 0] - threshold + self.margin, 0)
        return lead / (lead.max(initial=0) or 1)
