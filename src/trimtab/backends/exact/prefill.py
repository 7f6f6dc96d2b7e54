"""Run the prompts of a generation batch, and fill the key-value cache that decoding continues from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad
from transformers import Cache, DynamicCache

from trimtab.backends.exact.caching import PreallocatedCacheLayer
from trimtab.backends.exact.engine import Engine
from trimtab.backends.exact.traced_model import Inputs
from trimtab.core.edit import Edit
from trimtab.model.interventions import Interventions
from trimtab.model.tokens import Tokens


@dataclass(frozen=True)
class Prefilled:
    """The state after the prompts. The rows are every prompt under the first edit, then under the second, and so on."""

    cache: Any
    last_states: Float[Tensor, "rows width"]
    """The last layer at each row's last token."""
    shared_layers: int = 0
    """How many of the cache's first layers no edit reaches. They have one row for each prompt."""


def real_tokens(rows: Sequence[Tokens], device: torch.device) -> Bool[Tensor, "rows length"]:
    """Which tokens are not padding, when the rows are padded on the left."""
    lengths = torch.tensor([len(row) for row in rows], device=device)
    longest = max(map(len, rows))
    return torch.arange(longest, device=device) >= longest - lengths[:, None]


def prefill_padded(
    engine: Engine, rows: Sequence[Tokens], edit_of_row: Int[Tensor, " rows"], interventions: Interventions
) -> Prefilled:
    """Run rows that are padded on the left. Each is a prompt and its reply so far, and the replies are equally long."""
    real = real_tokens(rows, engine.device)
    ids = torch.zeros_like(real, dtype=torch.long)
    ids[real] = torch.tensor([token for row in rows for token in row.ids], device=engine.device)
    in_reply = torch.zeros_like(real)
    in_reply[:, -1 - len(rows[0].reply) :] = True
    positions = (real.cumsum(1) - 1).clamp(min=0)
    inputs = Inputs(positions, in_reply, edit_of_row, ids, real)
    cache = DynamicCache(config=engine.config)
    streams = engine.forward(inputs, [engine.depth], interventions, cache=cache)
    return Prefilled(cache, streams[engine.depth][:, -1])


def _allocate(
    like: Float[Tensor, "rows heads tokens size"], edits: int, prompts: int, length: int, *, transposed: bool
) -> Float[Tensor, "edits prompts heads length size"]:
    """Zeros for one layer's keys or values. If `transposed`, each coordinate of all tokens is contiguous in memory."""
    _, heads, _, size = like.shape
    if transposed:
        return like.new_zeros(edits, prompts, heads, size, length).mT
    return like.new_zeros(edits, prompts, heads, length, size)


def prefill_trees(engine: Engine, prompts: Sequence[Tokens], edits: Sequence[Edit], new_tokens: int) -> Prefilled:
    """Run the prompts as prefix trees, and copy each row's keys and values into a cache with room for its reply.

    Tokens that prompts share are run once, and so are the layers below each batch of edits.
    """
    longest = max(map(len, prompts))
    cache_length = longest + new_tokens - 1
    starts = [engine.first_layer(edit) for edit in edits]
    shared_layers = min(starts) if len(edits) > 1 else 0
    last_states = torch.empty(len(edits), len(prompts), engine.width, dtype=engine.dtype, device=engine.device)
    memory: dict[tuple[int, str], Float[Tensor, "edits prompts heads length size"]] = {}

    for tree in engine.lay_out(prompts):
        members = torch.tensor(list(tree.paths))
        paths = torch.stack([pad(path, (longest - len(path), 0)) for path in tree.paths.values()])
        inputs = engine.inputs(tree)
        original_cache = DynamicCache()
        original = engine.forward(inputs, starts, cache=original_cache)
        for batch in engine.edit_batches(edits, inputs.ids.numel()):
            edited_cache = DynamicCache()
            edit_indices = torch.tensor(batch.indices)[:, None]
            last_states[edit_indices, members] = engine.resume(inputs, original, batch, paths[:, -1], edited_cache)
            # The shared layers are stored once, in the rows of the first edit.
            first_to_store = 0 if 0 in batch.indices else shared_layers
            for layer in range(first_to_store, engine.depth):
                source = original_cache if layer < batch.start else edited_cache
                target = 0 if layer < shared_layers else edit_indices
                for part in ("keys", "values"):
                    packed = getattr(source.layers[layer], part)
                    if (layer, part) not in memory:
                        transposed = part == "keys" and engine.own_attention
                        zeros = _allocate(packed, len(edits), len(prompts), cache_length, transposed=transposed)
                        memory[layer, part] = zeros
                    memory[layer, part][target, members, :, :longest] = packed[:, :, paths].transpose(1, 2)

    layers = []
    for layer in range(engine.depth):
        rows = len(prompts) if layer < shared_layers else len(prompts) * len(edits)
        keys = memory[layer, "keys"].flatten(0, 1)
        values = memory[layer, "values"].flatten(0, 1)
        layers.append(PreallocatedCacheLayer(keys, values, rows, filled=longest))
    return Prefilled(Cache(layers), last_states.flatten(0, 1), shared_layers)
