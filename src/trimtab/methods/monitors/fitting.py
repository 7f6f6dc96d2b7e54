"""Fit a monitor's heads on the activations of labelled texts."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from trimtab.methods.probes import BINARY, PROBES, Features

_PROBE_PENALTY = 100
_REFITS = 2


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
