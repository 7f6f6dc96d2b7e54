"""Run the prompts of new rows, and put their keys and values in the cache that decoding continues from.

Tokens that prompts share are run once, and so are the layers below each batch of edits.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers import DynamicCache

from trimtab.backends.exact.decoding.cache import Places, RowCache
from trimtab.backends.exact.decoding.rows import Request, TokenReader
from trimtab.backends.exact.engine import Engine
from trimtab.backends.exact.packing import PackedBatch
from trimtab.core.edit import Edit
from trimtab.model.interventions import Stream
from trimtab.model.tokens import Tokens

_RowOfEdit = dict[int, int]
"""For one sequence, the row in which it goes on under each of some edits."""


class Prefilled(NamedTuple):
    last_states: Float[Tensor, "requests width"]
    """The last layer at each request's last token."""
    readings: dict[int, Float[Tensor, "tokens values"]]
    """By row, what a TokenReader gave at every token. It is empty if there is no reader."""


def _groups(engine: Engine, requests: Sequence[Request]) -> Iterator[dict[Tokens, _RowOfEdit]]:
    """Group the requests so that, in each group, every sequence is wanted under the same edits."""
    rows_of: dict[Tokens, _RowOfEdit] = defaultdict(dict)
    for row, request in enumerate(requests):
        if request.edit in rows_of[request.sequence]:  # The same request again needs a row of its own.
            yield {request.sequence: {request.edit: row}}
        else:
            rows_of[request.sequence][request.edit] = row

    groups: dict[Any, dict[Tokens, _RowOfEdit]] = defaultdict(dict)
    for sequence, row_of_edit in rows_of.items():
        # A recurrent state would take in the padding after a shorter sequence.
        length = len(sequence) if engine.family.attention == "recurrent" else None
        groups[frozenset(row_of_edit), length][sequence] = row_of_edit
    yield from groups.values()


def _empty_cache(engine: Engine) -> Any:
    """Only recurrent layers need the configuration. With it, a sliding window's layers would keep just their end."""
    return DynamicCache(config=engine.config if engine.family.attention == "recurrent" else None)


def _token_places(packed: PackedBatch, rows: Int[Tensor, "edits sequences"]) -> tuple[Places, Places]:
    """Where each token lies when the packed rows are repeated for each edit, and where it belongs in the cache."""
    packed_rows, width = packed.ids.shape
    paths = list(packed.paths.values())
    flat = torch.cat(paths)
    positions = torch.cat([torch.arange(len(path)) for path in paths])
    sequence_of_token = (positions == 0).cumsum(0) - 1
    first_row_of_edit = packed_rows * torch.arange(len(rows))[:, None]
    sources = Places((first_row_of_edit + flat // width).flatten(), (flat % width).repeat(len(rows)))
    return sources, Places(rows[:, sequence_of_token].flatten(), positions.repeat(len(rows)))


def _readings(
    reader: TokenReader, stream: Stream, packed: PackedBatch, rows: Int[Tensor, "edits sequences"]
) -> dict[int, Float[Tensor, "tokens values"]]:
    """What is read for each row. `stream` has the packed rows once for each edit, or once for all if none has acted."""
    values = reader.heads(stream.float()).cpu()
    by_edit = values.reshape(-1, packed.ids.numel(), values.shape[-1]).expand(len(rows), -1, -1)
    return {
        row: of_edit[path]
        for of_edit, rows_of_edit in zip(by_edit, rows.tolist(), strict=True)
        for row, path in zip(rows_of_edit, packed.paths.values(), strict=True)
    }


def _prefill_packed(
    engine: Engine,
    packed: PackedBatch,
    edits: Sequence[Edit],
    rows: Int[Tensor, "edits sequences"],
    cache: RowCache,
    reader: TokenReader | None,
) -> Prefilled:
    """Run a packed batch under each edit, and fill the given rows of the cache. The result is in the rows' order."""
    inputs = engine.inputs(packed)
    original_cache = _empty_cache(engine)
    starts = {engine.first_layer(edit) for edit in edits}
    read = [reader.layer] if reader else []
    read_unedited = [layer for layer in read if layer < max(starts)]
    original = engine.forward(inputs, {*starts, *read_unedited}, cache=original_cache)
    readings: dict[int, Tensor] = {}
    last_states = torch.empty(*rows.shape, engine.width, dtype=engine.dtype, device=engine.device)
    for batch in engine.edit_batches(edits, inputs.ids.numel()):
        edited_cache = _empty_cache(engine)
        read_edited = [layer for layer in read if layer >= batch.start]
        last_states[batch.indices], edited = engine.resume_and_read(
            inputs, original, batch, packed.last_tokens(), read_edited, edited_cache
        )
        if reader:
            stream = (edited if read_edited else original)[reader.layer]
            readings |= _readings(reader, stream, packed, rows[batch.indices])
        edited_sources, targets = (
            Places(*(index.to(engine.device) for index in places))
            for places in _token_places(packed, rows[batch.indices])
        )
        original_sources = edited_sources._replace(rows=edited_sources.rows % len(packed.ids))
        for layer in range(batch.start):
            cache.store(layer, original_cache.layers[layer], original_sources, targets)
        for layer in range(batch.start, engine.depth):
            cache.store(layer, edited_cache.layers[layer], edited_sources, targets)
    return Prefilled(last_states.flatten(0, 1), readings)


def prefill(
    engine: Engine,
    requests: Sequence[Request],
    edits: Sequence[Edit],
    cache: RowCache,
    first_row: int,
    reader: TokenReader | None,
) -> Prefilled:
    """Fill a row of the cache for each request, from `first_row` on."""
    readings: dict[int, Tensor] = {}
    last_states = torch.empty(len(requests), engine.width, dtype=engine.dtype, device=engine.device)
    for group in _groups(engine, requests):
        rows_of_sequence = list(group.values())
        wanted = list(rows_of_sequence[0])
        rows = torch.tensor([[row_of_edit[edit] for row_of_edit in rows_of_sequence] for edit in wanted])
        for packed in engine.fill_passes(list(group), share=1 / len(wanted)):
            own_rows = rows[:, list(packed.paths)]
            own_edits = [edits[edit] for edit in wanted]
            part = _prefill_packed(engine, packed, own_edits, first_row + own_rows, cache, reader)
            last_states[own_rows.flatten().to(engine.device)] = part.last_states
            readings |= part.readings
    return Prefilled(last_states, readings)
