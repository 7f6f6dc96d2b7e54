"""Attention for short masked rows on a CPU, where two plain matrix products beat torch's fused kernel."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask

NAME = "trimtab_cpu"

_MOST_SCORES = 2**21
"""Scores per head above which the fused kernel is used, since it never holds them all."""


def grouped_attention(
    module: torch.nn.Module,
    query: Float[Tensor, "batch heads queries size"],
    key: Float[Tensor, "batch groups keys size"],
    value: Float[Tensor, "batch groups keys size"],
    attention_mask: Float[Tensor, "batch 1 queries keys"] | None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Float[Tensor, "batch queries heads size"], None]:
    """Stack the heads that share a key head as extra queries, so that keys and values are never copied."""
    batch, heads, queries, size = query.shape
    _, groups, keys, _ = key.shape
    if attention_mask is None or queries * keys > _MOST_SCORES:
        return sdpa_attention_forward(module, query, key, value, attention_mask, scaling=scaling, **options)
    stacked = (query * (size**-0.5 if scaling is None else scaling)).reshape(batch, groups, -1, size)
    scores = (stacked @ key.transpose(2, 3)).view(batch, heads, queries, keys)
    weights = scores.add_(attention_mask).softmax(-1).view(batch, groups, -1, keys)
    return (weights @ value).view(batch, heads, queries, -1).transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, grouped_attention)
AttentionMaskInterface.register(NAME, eager_mask)
