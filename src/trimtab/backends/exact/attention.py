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
"""The size of a chunk of queries. Neighbours in a prefix tree share most ancestors, so a chunk sees few keys."""
_SHORT = 160
"""Torch's softmax of rows shorter than this is quicker in float32 than in bfloat16, even with the copies."""


class _Chunk(NamedTuple):
    """Some neighbouring queries, and the keys that at least one of them may see."""

    queries: slice
    keys: slice | Int[Tensor, " keys"]
    mask: Float[Tensor, "batch 1 queries keys"]

    def visible(self, states: Float[Tensor, "batch groups tokens size"]) -> Float[Tensor, "batch groups keys size"]:
        return states[:, :, self.keys] if isinstance(self.keys, slice) else states.index_select(2, self.keys)


_CHUNKS_BY_MASK: Any = WeakTensorKeyDictionary()
"""Every layer of a pass gets the same mask, so its chunks are found once."""


def _chunks(mask: Float[Tensor, "batch 1 queries keys"]) -> list[_Chunk]:
    if mask.shape[2] <= _QUERIES:
        return [_Chunk(slice(None), slice(None), mask)]
    if mask not in _CHUNKS_BY_MASK:
        rows = mask[:1] if mask.stride(0) == 0 else mask  # An expanded mask has one distinct row.
        chunks = []
        for start in range(0, mask.shape[2], _QUERIES):
            queries = slice(start, start + _QUERIES)
            allowed = rows[:, 0, queries] == 0
            seen = allowed.flatten(0, 1).any(0).nonzero()[:, 0]
            end = int(seen[-1]) + 1 if len(seen) else 1  # Padding sees nothing.
            has_gaps = 0 < len(seen) < end
            keys = seen if has_gaps else slice(end)
            chunks.append(_Chunk(queries, keys, rows[:, :, queries, keys].clone()))
        _CHUNKS_BY_MASK[mask] = chunks
    return _CHUNKS_BY_MASK[mask]


@lru_cache(maxsize=4)
def _bags(matrices: int, heads_per_matrix: int, rows: int, used: int) -> tuple[Tensor, Tensor]:
    """The indices and offsets with which `embedding_bag` sums, for each head, the first `used` rows of its matrix."""
    first_rows = torch.arange(matrices, dtype=torch.int32).repeat_interleave(heads_per_matrix) * rows
    indices = first_rows[:, None] + torch.arange(used, dtype=torch.int32)
    offsets = torch.arange(len(first_rows), dtype=torch.int32) * used
    return indices.flatten(), offsets


def _weighted_rows(
    weights: Float[Tensor, "batch heads used"], matrices: Float[Tensor, "batch groups rows size"]
) -> Float[Tensor, "batch heads size"]:
    """Multiply each head's weights by its matrix's first rows. `embedding_bag` does that twice as fast as `matmul`."""
    batch, heads, used = weights.shape
    _, groups, rows, size = matrices.shape
    indices, offsets = _bags(batch * groups, heads // groups, rows, used)
    sums = embedding_bag(indices, matrices.view(-1, size), offsets, mode="sum", per_sample_weights=weights.flatten())
    return sums.view(batch, heads, size)


def _one_token(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Float[Tensor, "batch 1 heads size"]:
    """Attention for one step of decoding. The cache's keys are stored transposed, and the mask may be shorter."""
    scores = _weighted_rows(query[:, :, 0], key.mT)[..., : mask.shape[3]].float()
    weights = scores.add_(mask[:, 0]).softmax(-1)
    return _weighted_rows(weights.to(value.dtype), value)[:, None]


def grouped_attention(
    module: torch.nn.Module,
    query: Float[Tensor, "batch heads queries size"],
    key: Float[Tensor, "batch groups keys size"],
    value: Float[Tensor, "batch groups keys size"],
    attention_mask: Float[Tensor, "batch 1 queries keys"] | None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Float[Tensor, "batch queries heads size"], None]:
    """Attention for a CPU. Heads that share a key head are stacked as extra queries, so no key or value is repeated."""
    if attention_mask is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, scaling=scaling, **options)
    batch, heads, length, size = query.shape
    groups = key.shape[1]
    scale = scaling or size**-0.5
    is_decoding = length == 1 and key.shape[2] > 1
    if is_decoding and key.mT.is_contiguous() and value.is_contiguous():
        return _one_token(query * scale, key, value, attention_mask), None

    outputs = []
    for chunk in _chunks(attention_mask):
        keys = chunk.visible(key)
        values = chunk.visible(value)
        key_count = keys.shape[2]
        stacked = (query[:, :, chunk.queries] * scale).reshape(batch, groups, -1, size)
        scores = (stacked @ keys.transpose(2, 3)).view(batch, heads, -1, key_count)
        if key_count < _SHORT:
            scores = scores.float()
        weights = scores.add_(chunk.mask).softmax(-1).to(values.dtype)
        output = weights.view(batch, groups, -1, key_count) @ values
        outputs.append(output.view(batch, heads, -1, values.shape[3]).transpose(1, 2))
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
