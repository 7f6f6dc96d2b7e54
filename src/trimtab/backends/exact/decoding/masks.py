"""The attention masks of one step of decoding, which follow from each row's position alone."""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

Mask = Float[Tensor, "rows 1 1 length"]


def _layer_types(config: Any) -> set[str]:
    """The types of attention that a model's layers have, by transformers' names for them."""
    if listed := getattr(config, "layer_types", None):
        return set(listed)
    return {"sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"}


def _mask(
    config: Any, layer_type: str, positions: Int[Tensor, " rows"], length: int, dtype: torch.dtype
) -> Mask | None:
    if layer_type == "linear_attention":
        return None
    query = positions[:, None]
    keys = torch.arange(length, device=positions.device)
    hidden = keys > query
    if layer_type == "sliding_attention":
        hidden |= keys <= query - config.sliding_window
    elif layer_type == "chunked_attention":
        hidden |= keys < query - query % config.attention_chunk_size
    return (hidden.to(dtype) * torch.finfo(dtype).min)[:, None, None]


def step_masks(config: Any, positions: Int[Tensor, " rows"], length: int, dtype: torch.dtype) -> Any:
    """The additive mask over the first `length` keys. A model with several types of layers gets one for each type."""
    masks = {layer_type: _mask(config, layer_type, positions, length, dtype) for layer_type in _layer_types(config)}
    return masks if len(masks) > 1 else next(iter(masks.values()))
