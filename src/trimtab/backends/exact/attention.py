"""Which attention kernels run. On a CPU, two plain products over the keys that a mask leaves beat the fused kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import embedding_bag
from torch.utils.weak import WeakTensorKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask

NAME = "trimtab_cpu"

_QUERIES = 96
"""Neighbours in a prefix tree have nearly the same ancestors, so this many see few keys between them."""
_SHORT = 160
"""Torch's softmax of rows shorter than this is quicker in float32 than in bfloat16, even with the copies."""


class _Part(NamedTuple):
    queries: slice
    keys: slice | Int[Tensor, " keys"]
    mask: Float[Tensor, "batch 1 queries keys"]

    def of(self, states: Float[Tensor, "batch groups tokens size"]) -> Float[Tensor, "batch groups keys size"]:
        return states[:, :, self.keys] if isinstance(self.keys, slice) else states.index_select(2, self.keys)


_PARTS: Any = WeakTensorKeyDictionary()
"""By mask, since every layer of a pass gets the same one."""


def _parts(mask: Float[Tensor, "batch 1 queries keys"]) -> list[_Part]:
    if mask.shape[2] <= _QUERIES:
        return [_Part(slice(None), slice(None), mask)]
    if mask not in _PARTS:
        rows, parts = mask[:1] if mask.stride(0) == 0 else mask, []
        for queries in (slice(at, at + _QUERIES) for at in range(0, mask.shape[2], _QUERIES)):
            seen = (rows[:, 0, queries] == 0).flatten(0, 1).any(0).nonzero()[:, 0]
            end = int(seen[-1]) + 1 if len(seen) else 1  # Padding sees nothing.
            keys = seen if 0 < len(seen) < end else slice(end)
            parts.append(_Part(queries, keys, rows[:, :, queries, keys].clone()))
        _PARTS[mask] = parts
    return _PARTS[mask]


@lru_cache(maxsize=4)
def _bags(matrices: int, sharing: int, rows: int, used: int) -> tuple[Tensor, Tensor]:
    first = torch.arange(matrices, dtype=torch.int32).repeat_interleave(sharing) * rows
    return (first[:, None] + torch.arange(used, dtype=torch.int32)).flatten(), torch.arange(
        len(first), dtype=torch.int32
    ) * used


def _weighted_rows(
    weights: Float[Tensor, "batch heads used"], matrices: Float[Tensor, "batch groups rows size"]
) -> Float[Tensor, "batch heads size"]:
    """A product with each matrix's first rows. For so few queries, the embedding-bag kernel is twice as fast."""
    (batch, heads, used), (_, groups, rows, size) = weights.shape, matrices.shape
    indices, offsets = _bags(batch * groups, heads // groups, rows, used)
    table, amounts = matrices.view(-1, size), weights.flatten()
    return embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=amounts).view(batch, heads, size)


def _one_token(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Float[Tensor, "batch 1 heads size"]:
    used = int((mask[0, 0, 0] == 0).nonzero()[-1]) + 1  # Every row has filled as much of its room.
    scores = _weighted_rows(query[:, :, 0], key.mT)[..., :used].float().add_(mask[:, 0, :, :used])
    return _weighted_rows(scores.softmax(-1).to(value.dtype), value)[:, None]


def grouped_attention(
    module: torch.nn.Module,
    query: Float[Tensor, "batch heads queries size"],
    key: Float[Tensor, "batch groups keys size"],
    value: Float[Tensor, "batch groups keys size"],
    attention_mask: Float[Tensor, "batch 1 queries keys"] | None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Float[Tensor, "batch queries heads size"], None]:
    """The heads that share a key head are stacked as extra queries, so that keys and values are not repeated."""
    if attention_mask is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, scaling=scaling, **options)
    (batch, heads, length, size), groups, outputs = query.shape, key.shape[1], []
    if length == 1 < key.shape[2] and key.mT.is_contiguous() and value.is_contiguous():
        return _one_token(query * (scaling or size**-0.5), key, value, attention_mask), None
    for part in _parts(attention_mask):
        keys, values = part.of(key), part.of(value)
        stacked = (query[:, :, part.queries] * (scaling or size**-0.5)).reshape(batch, groups, -1, size)
        scores = (stacked @ keys.transpose(2, 3)).view(batch, heads, -1, keys.shape[2])
        scores = scores.float() if keys.shape[2] < _SHORT else scores
        weights = scores.add_(part.mask).softmax(-1).to(values.dtype).view(batch, groups, -1, keys.shape[2])
        outputs.append((weights @ values).view(batch, heads, -1, values.shape[3]).transpose(1, 2))
    return torch.cat(outputs, dim=1).contiguous(), None


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Keep cuDNN out of decoding, where shapes keep changing and it would build a plan for each new one.

    The switch is the whole process's, so it is put back afterwards. No other backend is turned on, and cuDNN stays if
    the program has turned off the others that can take a mask.
    """
    cuda = torch.backends.cuda
    if not cuda.cudnn_sdp_enabled() or not (cuda.mem_efficient_sdp_enabled() or cuda.math_sdp_enabled()):
        yield
        return
    cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(True)


AttentionInterface.register(NAME, grouped_attention)
AttentionMaskInterface.register(NAME, eager_mask)
