"""Keys and values for decoding, with room set aside for the whole reply."""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers.cache_utils import DynamicLayer

Memory = Float[Tensor, "rows heads length size"]


class RoomyLayer(DynamicLayer):
    """One layer's cache. transformers' own copies all that it holds at every token and whenever a row finishes."""

    def __init__(self, keys: Memory, values: Memory, filled: int) -> None:
        super().__init__()
        self._room, self.device, self.is_initialized = (keys, values), keys.device, True
        self._show(len(keys), filled)

    def _show(self, rows: int, length: int) -> None:
        self.keys, self.values = (room[:rows, :, :length] for room in self._room)

    def update(self, keys: Memory, values: Memory, *args: Any, **kwargs: Any) -> tuple[Memory, Memory]:
        self._show(len(keys), self.get_seq_length() + keys.shape[2])
        self.keys[:, :, -keys.shape[2] :], self.values[:, :, -keys.shape[2] :] = keys, values
        return self.keys, self.values

    def reorder_cache(self, indices: Int[Tensor, " kept"]) -> None:
        indices = indices.to(self.device)
        moved = (indices != torch.arange(len(indices), device=indices.device)).nonzero()[:, 0]
        for held in (self.keys, self.values):
            held[moved] = held[indices[moved]]
        self._show(len(indices), self.get_seq_length())
