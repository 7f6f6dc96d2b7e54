"""Fit a monitor's heads on the activations of labelled texts."""

from collections.abc import Collection, Sequence

import numpy as np
from jaxtyping import Float

from trimtab.methods.monitors.heads import MonitorHeads
from trimtab.methods.monitors.poolings import NETWORK_COLUMNS, Probe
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


def _linear_probe(
    method: str, texts: Sequence[Features], labels: np.ndarray, device: str
) -> Float[np.ndarray, " width+1"]:
    """Many of a positive text's tokens do not show the trait, so it is fitted again on the half that score highest."""
    probe = _token_probe(method, texts, labels, device)
    for _ in range(_REFITS):
        kept = [_higher_half(text, probe) if label else text for text, label in zip(texts, labels, strict=True)]
        probe = _token_probe(method, kept, labels, device)
    return probe


def fit_heads(
    method: str,
    texts: Sequence[Features],
    labels: np.ndarray,
    probes: Collection[Probe],
    window: int,
    seed: int,
    device: str,
) -> MonitorHeads:
    """Fit the linear probe, which is also the monitor's direction, and any of the other `probes`."""
    from trimtab.methods.monitors import token_networks
    from trimtab.methods.solvers.attention import fit_attention

    probe = _linear_probe(method, texts, labels, device)
    attention = fit_attention(texts, labels, device) if "attention" in probes else np.zeros((len(probe), 2))
    poolings = {
        "rolling_attention": token_networks.rolling_attention_logits,
        "multimax": token_networks.multimax_logits,
    }
    networks = {}
    for name, columns in NETWORK_COLUMNS.items():
        if name in probes:
            outputs = columns.stop - columns.start
            networks[name] = token_networks.fit_network(texts, labels, poolings[name], outputs, window, seed, device)
    return MonitorHeads(np.column_stack([probe, attention]).astype(np.float32), networks)
