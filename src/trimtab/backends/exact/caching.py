"""Keys and values for decoding, with room set aside for the whole reply."""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers.cache_utils import DynamicLayer

Memory = Float[Tensor, "rows heads length size"]


class PreallocatedCacheLayer(DynamicLayer):
    """One layer's cache, which is written in place. transformers' own is copied at every token.

    Attention is given the whole length, since it would copy a slice. The mask must hide what is not yet filled.
    """

    def __init__(self, keys: Memory, values: Memory, rows: int, filled: int) -> None:
        """The first `rows` rows are in use, and their first `filled` tokens have been written."""
        super().__init__()
        self._all_keys = keys
        self._all_values = values
        self._filled = filled
        self.keys = keys[:rows]
        self.values = values[:rows]
        self.device = keys.device
        self.is_initialized = True

    def get_seq_length(self) -> int:
        return self._filled

    def update(self, keys: Memory, values: Memory, *args: Any, **kwargs: Any) -> tuple[Memory, Memory]:
        """Append the keys and values of new tokens, and give the whole cache."""
        new = slice(self._filled, self._filled + keys.shape[2])
        self.keys[:, :, new] = keys
        self.values[:, :, new] = values
        self._filled = new.stop
        return self.keys, self.values

    def reorder_cache(self, indices: Int[Tensor, " kept"]) -> None:
        """Make row `i` what row `indices[i]` was. Only the rows that change are copied."""
        indices = indices.to(self.device)
        moved = (indices != torch.arange(len(indices), device=self.device)).nonzero()[:, 0]
        for memory in (self._all_keys, self._all_values):
            memory[moved] = memory[indices[moved]]
        self.keys = self._all_keys[: len(indices)]
        self.values = self._all_values[: len(indices)]


def minimal_move_order(parents: list[int]) -> list[int]:
    """Order the continuing sequences so that the fewest cache rows are copied.

    Sequence `i` continues row `parents[i]`. The result gives, for each row of the new cache, its sequence.
    """
    count = len(parents)
    staying_in_row = {parent: sequence for sequence, parent in enumerate(parents) if parent < count}
    moving = iter(sorted(set(range(count)) - set(staying_in_row.values())))
    return [staying_in_row[row] if row in staying_in_row else next(moving) for row in range(count)]
