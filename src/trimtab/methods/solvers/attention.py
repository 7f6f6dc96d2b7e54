"""The attention probe (McKenzie et al. 2025), which learns which of a text's tokens to read."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch.nn.functional import binary_cross_entropy_with_logits, embedding_bag, pad

from trimtab.methods.solvers.devices import to_device
from trimtab.methods.solvers.standardising import Standardised

_STEPS = 150
_PENALTY = 0.01


def fit_attention(
    texts: Sequence[Float[np.ndarray, "tokens width"]], labels: np.ndarray, device: str
) -> Float[np.ndarray, "width+1 2"]:
    """Train a logit and an attention score for each token together, on whole texts. The last row holds the biases."""
    standard = Standardised.of(np.concatenate(texts), device)
    token_count, width = standard.values.shape
    every_token = torch.arange(token_count, device=device)
    text_starts = to_device(np.cumsum([0, *map(len, texts[:-1])]), device, torch.int64)
    targets = to_device(labels, device)
    class_balance = torch.where(targets > 0, 0.5 / targets.sum(), 0.5 / (1 - targets).sum())

    heads = torch.zeros(2, width, device=device, requires_grad=True)
    bias = torch.zeros(1, device=device, requires_grad=True)
    optimiser = torch.optim.Adam([heads, bias], lr=0.1 / math.sqrt(width))
    for _ in range(_STEPS):
        logits, scores = heads @ standard.values.T
        weights = scores.clamp(-30, 30).exp()
        by_token = torch.stack([weights * logits, weights], dim=1)
        # This sums each text's tokens in a fixed order, which `index_add` does not do on a GPU.
        weighted_sums, total_weights = embedding_bag(every_token, by_token, text_starts, mode="sum").T
        text_logits = weighted_sums / total_weights + bias
        loss = binary_cross_entropy_with_logits(text_logits, targets, class_balance, reduction="sum")
        optimiser.zero_grad()
        (loss + _PENALTY * heads.square().sum()).backward()
        optimiser.step()

    raw_weights, raw_biases = standard.raw(heads, pad(bias, (0, 1)))
    return np.vstack([raw_weights.T, raw_biases])
