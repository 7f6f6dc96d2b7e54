"""Keys and values for decoding, with room set aside for the whole reply."""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers.cache_utils import DynamicLayer

Memory = Float[Tensor, "rows heads length size"]


class PreallocatedCacheLayer(DynamicLayer):
    """One layer's cache. transformers' own copies all that it holds at every token and whenever a row finishes.

    Attention is given the whole room, since it would copy a part of it. The mask must hide what is not yet filled.
    """

    def __init__(self, keys: Memory, values: Memory, rows: int, filled: int) -> None:
        super().__init__()
        self.keys, self.values, self.device, self.is_initialized = keys[:rows], values[:rows], keys.device, True
        self._room, self._filled = (keys, values), filled

    def get_seq_length(self) -> int:
        return self._filled

    def update(self, keys: Memory, values: Memory, *args: Any, **kwargs: Any) -> tuple[Memory, Memory]:
        new = slice(self._filled, self._filled + keys.shape[2])
        self.keys[:, :, new], self.values[:, :, new], self._filled = keys, values, new.stop
        return self.keys, self.values

    def reorder_cache(self, indices: Int[Tensor, " kept"]) -> None:
        indices = indices.to(self.device)
        moved = (indices != torch.arange(len(indices), device=indices.device)).nonzero()[:, 0]
        for held in self._room:
            held[moved] = held[indices[moved]]
        self.keys, self.values = (held[: len(indices)] for held in self._room)


def minimal_move_order(parents: list[int]) -> list[int]:
    """An order for the rows that go on from these rows of a cache, in which as many as can stay put."""
    staying = {parent: index for index, parent in enumerate(parents) if parent < len(parents)}
    moving = iter(sorted(set(range(len(parents))) - set(staying.values())))
    return [staying[seat] if seat in staying else next(moving) for seat in range(len(parents))]
