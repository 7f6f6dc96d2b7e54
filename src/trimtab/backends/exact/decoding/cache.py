"""What each row of a batch remembers of its tokens, in memory that is set aside once and written in place."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer

Memory = Float[Tensor, "rows heads length size"]


class Places(NamedTuple):
    """Where some tokens lie in a batch."""

    rows: Int[Tensor, " tokens"]
    columns: Int[Tensor, " tokens"]


class _StepLayer(DynamicLayer):
    """One attention layer's cache as transformers sees it during one step."""

    def __init__(self, keys: Memory, values: Memory, new: Places) -> None:
        super().__init__()
        self.keys = keys
        self.values = values
        self.is_initialized = True
        self._new = new

    def get_seq_length(self) -> int:
        """Rows differ in length, so the model is given their positions and their mask instead."""
        return 0

    def update(self, keys: Memory, values: Memory, *args: Any, **kwargs: Any) -> tuple[Memory, Memory]:
        """Write each row's new key and value at its own position, and give all of them."""
        rows, columns = (index.to(self.keys.device) for index in self._new)
        self.keys[rows, :, columns] = keys[:, :, 0]
        self.values[rows, :, columns] = values[:, :, 0]
        return self.keys, self.values


class _AttentionMemory:
    """The keys and values of one attention layer. A token's index in its row is its position."""

    def __init__(self, prefilled: Any, rows: int, length: int, transposed_keys: bool) -> None:
        """`prefilled` is transformers' own cache of this layer, which gives the other sizes and the device."""
        self._transposed_keys = transposed_keys
        self._keys, self._values = self._zeros(prefilled.keys, prefilled.values, rows, length)

    def _zeros(self, keys: Memory, values: Memory, rows: int, length: int) -> tuple[Memory, Memory]:
        _, heads, _, key_size = keys.shape
        if self._transposed_keys:
            no_keys = keys.new_zeros(rows, heads, key_size, length).mT
        else:
            no_keys = keys.new_zeros(rows, heads, length, key_size)
        return no_keys, values.new_zeros(rows, heads, length, values.shape[3])

    def resize(self, rows: int, length: int) -> None:
        before = self.tensors()
        self._keys, self._values = self._zeros(self._keys, self._values, rows, length)
        for new, old in zip(self.tensors(), before, strict=True):
            kept = old[:rows, :, :length]
            new[: len(kept), :, : kept.shape[2]] = kept

    def tensors(self) -> list[Tensor]:
        return [self._keys, self._values]

    def store(self, prefilled: Any, sources: Places, targets: Places) -> None:
        for memory, computed in ((self._keys, prefilled.keys), (self._values, prefilled.values)):
            from_rows, from_columns, rows, columns = (index.to(memory.device) for index in (*sources, *targets))
            memory[rows, :, columns] = computed[from_rows, :, from_columns]

    def for_step(self, new: Places, length: int | None) -> Any:
        rows = len(new.rows)
        return _StepLayer(self._keys[:rows, :, :length], self._values[:rows, :, :length], new)


class _RecurrentMemory:
    """The states of one recurrent layer. They sum up a whole row, and the model updates them in place."""

    def __init__(self, prefilled: Any, rows: int) -> None:
        self._layer = copy.copy(prefilled)
        self._set_to_zeros(self._states_of(prefilled), rows)

    def _set_to_zeros(self, like: list[Tensor], rows: int) -> None:
        self._layer.conv_states, self._layer.recurrent_states = (
            {0: state.new_zeros(rows, *state.shape[1:])} for state in like
        )

    def resize(self, rows: int, length: int) -> None:
        before = self.tensors()
        self._set_to_zeros(before, rows)
        for new, old in zip(self.tensors(), before, strict=True):
            new[: len(old)] = old[:rows]

    @staticmethod
    def _states_of(layer: Any) -> list[Tensor]:
        return [layer.conv_states[0], layer.recurrent_states[0]]

    def tensors(self) -> list[Tensor]:
        return self._states_of(self._layer)

    def store(self, prefilled: Any, sources: Places, targets: Places) -> None:
        is_first_token = targets.columns == 0
        from_rows, rows = sources.rows[is_first_token], targets.rows[is_first_token]
        for memory, computed in zip(self.tensors(), self._states_of(prefilled), strict=True):
            memory[rows.to(memory.device)] = computed[from_rows.to(memory.device)]

    def for_step(self, new: Places, length: int | None) -> Any:
        layer = copy.copy(self._layer)
        layer.conv_states, layer.recurrent_states = ({0: state[: len(new.rows)]} for state in self.tensors())
        return layer


class RowCache:
    """The key-value cache of a fixed number of rows, each with room for a fixed number of tokens."""

    def __init__(self, rows: int, length: int, for_own_attention: bool) -> None:
        """trimtab's own attention for a CPU wants transposed keys, and whole rows even where the mask is shorter."""
        self._rows = rows
        self._length = length
        self._for_own_attention = for_own_attention
        self._layers: dict[int, _AttentionMemory | _RecurrentMemory] = {}

    def _tensors(self) -> Iterator[Tensor]:
        for layer in self._layers.values():
            yield from layer.tensors()

    def store(self, layer: int, prefilled: Any, sources: Places, targets: Places) -> None:
        """Copy tokens from transformers' own cache of a layer. The first call sets that layer's memory aside."""
        if layer not in self._layers:
            if isinstance(prefilled, DynamicLayer):
                self._layers[layer] = _AttentionMemory(prefilled, self._rows, self._length, self._for_own_attention)
            else:
                self._layers[layer] = _RecurrentMemory(prefilled, self._rows)
        self._layers[layer].store(prefilled, sources, targets)

    def resize(self, rows: int, length: int) -> None:
        """Set other memory aside, a layer at a time, and keep as much of what the rows hold as fits it."""
        self._rows = rows
        self._length = length
        for layer in self._layers.values():
            layer.resize(rows, length)

    def clear(self, rows: slice) -> None:
        """Forget what some rows held. A mask cannot hide a value that is not finite, so none may stay behind."""
        for tensor in self._tensors():
            tensor[rows].zero_()

    def move(self, sources: Int[Tensor, " moved"], targets: Int[Tensor, " moved"]) -> None:
        """Copy some rows over others."""
        for tensor in self._tensors():
            tensor[targets.to(tensor.device)] = tensor[sources.to(tensor.device)]

    def for_step(self, positions: Int[Tensor, " rows"], length: int) -> Any:
        """The first `length` tokens of the first rows, as a transformers cache that writes at `positions`."""
        new = Places(torch.arange(len(positions), device=positions.device), positions)
        shown = None if self._for_own_attention else length
        return Cache([self._layers[layer].for_step(new, shown) for layer in sorted(self._layers)])
