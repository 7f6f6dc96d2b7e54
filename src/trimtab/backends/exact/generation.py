"""Generation, with a different edit on each row of the batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from transformers import Cache, DynamicCache

from trimtab.backends.exact.attention import without_cudnn
from trimtab.backends.exact.caching import PreallocatedCacheLayer, minimal_move_order
from trimtab.backends.exact.engine import Engine, Inputs, shrinking
from trimtab.backends.exact.gates import closed
from trimtab.backends.exact.sampling import draws, likeliest, sampled
from trimtab.core.edit import ORIGINAL, Edit
from trimtab.core.example import Reply
from trimtab.model.interventions import Interventions, Stream
from trimtab.model.tokens import Tokens


@dataclass(frozen=True)
class _Prefilled:
    """Rows are edits by prompts, padded on the left."""

    cache: Any
    last: Float[Tensor, "rows width"]
    shared: int = 0
    """The cache's first layers, which no edit reaches, have one row for each prompt."""


def _real_tokens(prompts: Sequence[Tokens], edits: int, device: torch.device) -> Bool[Tensor, "rows length"]:
    lengths = torch.tensor([len(prompt) for prompt in prompts], device=device).repeat(edits)
    longest = max(map(len, prompts))
    return torch.arange(longest, device=device) >= longest - lengths[:, None]


def _edit_of_row(prompts: int, edits: int, device: torch.device) -> Tensor:
    return torch.arange(edits, device=device).repeat_interleave(prompts)


def _prefill_padded(
    engine: Engine, rows: Sequence[Tokens], edit_of_row: Tensor, interventions: Interventions
) -> _Prefilled:
    """Each row is a prompt and its reply so far. The replies are all of one length."""
    real = _real_tokens(rows, 1, engine.device)
    ids = torch.zeros_like(real, dtype=torch.long)
    ids[real] = torch.tensor([token for row in rows for token in row.ids], device=engine.device)
    in_reply = torch.zeros_like(real)
    in_reply[:, -1 - len(rows[0].reply) :] = True
    positions = (real.cumsum(1) - 1).clamp(min=0)
    inputs = Inputs(positions, in_reply, edit_of_row, ids, real)
    cache = DynamicCache(config=engine.config)
    return _Prefilled(cache, engine.forward(inputs, [engine.depth], interventions, cache=cache)[engine.depth][:, -1])


def _prefill_trees(engine: Engine, prompts: Sequence[Tokens], edits: Sequence[Edit], new_tokens: int) -> _Prefilled:
    """Run shared tokens once, and unedited layers once for all edits, then copy each row's keys and values out."""
    longest, starts = max(map(len, prompts)), [engine.first_layer(edit) for edit in edits]
    unedited = min(starts) if len(edits) > 1 else 0
    last = torch.empty(len(edits), len(prompts), engine.width, dtype=engine.dtype, device=engine.device)
    memory: dict[tuple[int, str], Float[Tensor, "edits prompts heads length size"]] = {}
    for block in engine.lay_out(prompts):
        members = torch.tensor(list(block.paths))
        paths = torch.stack([torch.nn.functional.pad(path, (longest - len(path), 0)) for path in block.paths.values()])
        inputs, shared = engine.inputs(block), DynamicCache()
        original = engine.forward(inputs, starts, cache=shared)
        for cohort in engine.cohorts(edits, inputs.ids.numel()):
            own, rows = DynamicCache(), torch.tensor(cohort.indices)[:, None]
            last[rows, members] = engine.resume(inputs, original, cohort, paths[:, -1], own)
            for layer in range(unedited if 0 not in cohort.indices else 0, engine.depth):
                for part in ("keys", "values"):
                    packed = getattr((shared if layer < cohort.start else own).layers[layer], part)
                    if (layer, part) not in memory:
                        shape = (len(edits), len(prompts), packed.shape[1], longest + new_tokens - 1, packed.shape[3])
                        turned = part == "keys" and engine.own_attention  # It reads a coordinate of all keys at once.
                        memory[layer, part] = (
                            packed.new_zeros(*shape[:3], *shape[:2:-1]).mT if turned else packed.new_zeros(shape)
                        )
                    memory[layer, part][rows if layer >= unedited else 0, members, :, :longest] = packed[
                        :, :, paths
                    ].transpose(1, 2)
    layers = [
        PreallocatedCacheLayer(
            memory[layer, "keys"].flatten(0, 1),
            memory[layer, "values"].flatten(0, 1),
            len(prompts) * (len(edits) if layer >= unedited else 1),
            longest,
        )
        for layer in range(engine.depth)
    ]
    return _Prefilled(Cache(layers), last.flatten(0, 1), unedited)


class _Stems:
    """Below the first edited layer, rows with the same prompt and the same reply so far are one row."""

    def __init__(self, layers: Sequence[PreallocatedCacheLayer], prompts: int, edits: int) -> None:
        self._layers, self._stem_of = layers, dict(enumerate([*range(prompts)] * edits))

    def advance(self, engine: Engine, rows: list[int], inputs: Inputs, cache: Any) -> tuple[int, Stream]:
        """The first edited layer, and the stream that enters it for each row."""
        grown = [(self._stem_of[row], token) for row, token in zip(rows, inputs.ids[:, 0].tolist(), strict=True)]
        speaker = {stem: index for index, stem in enumerate(grown)}
        stems = list(speaker)
        seats = {stems[index]: seat for seat, index in enumerate(minimal_move_order([parent for parent, _ in stems]))}
        self._stem_of = {row: seats[stem] for row, stem in zip(rows, grown, strict=True)}
        parents, start = torch.tensor([parent for parent, _ in seats]), len(self._layers)
        for layer in self._layers:
            layer.reorder_cache(parents)
        stream = engine.forward(inputs.taken([speaker[stem] for stem in seats]), [start], cache=cache)[start]
        return start, stream[list(self._stem_of.values())]


def _hiding(seen: Bool[Tensor, "rows length"], unfilled: int, dtype: torch.dtype) -> Float[Tensor, "rows 1 1 room"]:
    hidden = ~torch.nn.functional.pad(seen, (0, unfilled))
    return (hidden.to(dtype) * torch.finfo(dtype).min)[:, None, None]


def _stop_tokens(engine: Engine) -> Tensor:
    configured = engine.model.generation_config.eos_token_id
    ids = [*(configured if isinstance(configured, list) else [configured]), engine.encoder.tokenizer.eos_token_id]
    return torch.tensor([token for token in ids if token is not None], dtype=torch.long, device=engine.device)


def _decode(engine: Engine, prompts: Sequence[Tokens], edits: Sequence[Edit], new_tokens: int) -> list[list[int]]:
    interventions, stop = Interventions(edits, engine.layout), _stop_tokens(engine)
    edit_of_row = _edit_of_row(len(prompts), len(edits), engine.device)
    if roomy := engine.packs(max(map(len, prompts)) + new_tokens):
        prefilled = _prefill_trees(engine, prompts, edits, new_tokens)
    else:
        prefilled = _prefill_padded(engine, [*prompts] * len(edits), edit_of_row, interventions)
    cache, last, shared = prefilled.cache, prefilled.last, prefilled.shared
    stems = _Stems(cache.layers[:shared], len(prompts), len(edits))
    seen = _real_tokens(prompts, len(edits), engine.device)
    rows = torch.arange(len(seen), device=engine.device)
    replies: list[list[int]] = [[] for _ in rows]
    if engine.sampling:
        chance = draws(prompts, new_tokens, engine.sampling.seed).to(engine.device)
    size = engine.limits.logit_rows
    for step in range(new_tokens):
        picked = []
        for states, own in zip(last.split(size), rows.split(size), strict=True):
            if engine.sampling:
                earlier = rows.new_tensor([replies[row] for row in own.tolist()])
                draw = chance[own % len(prompts), step]
                picked.append(sampled(engine.unembed(states), earlier, draw, engine.sampling))
            else:
                picked.append(likeliest(engine.unembed(states)))
        tokens = torch.cat(picked)
        for row, token in zip(rows.tolist(), tokens.tolist(), strict=True):
            replies[row].append(token)
        going = ~torch.isin(tokens, stop)
        if step == new_tokens - 1 or not going.any():
            break
        if not going.all():
            survivors = going.nonzero()[:, 0]
            kept = survivors[minimal_move_order(survivors.tolist())]
            for layer in cache.layers[shared:]:
                layer.reorder_cache(kept)
            rows, tokens, seen = rows[kept], tokens[kept], seen[kept]
        in_reply = torch.ones(len(rows), 1, dtype=torch.bool, device=engine.device)
        positions, seen = seen.sum(1, keepdim=True), torch.cat([seen, in_reply], dim=1)
        if engine.positions.changes_at(seen.shape[1]):
            # Every row has just grown past a rotary limit, so the cached keys have the wrong frequencies.
            del cache, prefilled, stems
            so_far = [prompts[row % len(prompts)].answered(tuple(replies[row])) for row in rows.tolist()]
            prefilled = _prefill_padded(engine, so_far, edit_of_row[rows], interventions)
            cache, last, shared, roomy = prefilled.cache, prefilled.last, 0, False
            stems = _Stems([], len(prompts), len(edits))
            continue
        mask = _hiding(seen, new_tokens - 2 - step, engine.dtype) if roomy else seen
        inputs = Inputs(positions, in_reply, edit_of_row[rows], tokens[:, None], mask)
        entering = stems.advance(engine, rows.tolist(), inputs, cache) if shared else None
        last = engine.forward(inputs, [engine.depth], interventions, entering, cache)[engine.depth][:, 0]
    return replies


def _rows_that_fit(engine: Engine, prompt_length: int, new_tokens: int) -> int:
    config, length = engine.config, prompt_length + new_tokens
    size = getattr(config, "head_dim", None) or engine.width // config.num_attention_heads
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    values_per_row = length * 2 * engine.depth * heads * size
    crosses = engine.positions.frequencies(prompt_length) != engine.positions.frequencies(length - 1)
    if crosses or not engine.packs(length):
        # Padded rows are all read in one pass, in which an MLP holds three values for each neuron and token.
        neurons = getattr(config, "intermediate_size", None) or 4 * engine.width
        values_per_row += (length if crosses else prompt_length) * 3 * neurons
    rows = engine.limits.cache_bytes // (values_per_row * engine.dtype.itemsize)
    return max(1, min(rows, engine.limits.batch_tokens))


def _batches(engine: Engine, prompts: Sequence[Tokens], edits: int, new_tokens: int) -> list[tuple[list[int], range]]:
    """The prompts and the edits of each batch, by their indices. Prompts of similar length go together."""
    longest_first = sorted(range(len(prompts)), key=lambda i: -len(prompts[i]))
    batches = []
    for _, group in groupby(longest_first, lambda i: engine.positions.generation_group(len(prompts[i]), new_tokens)):
        waiting = list(group)
        while waiting:
            rows = _rows_that_fit(engine, len(prompts[waiting[0]]), new_tokens)
            count = max(1, rows // edits)
            members, waiting = waiting[:count], waiting[count:]
            batches += [(members, range(at, min(at + rows, edits))) for at in range(0, edits, rows)]
    return batches


@shrinking
def generate(engine: Engine, prompts: Sequence[Tokens], edits: Sequence[Edit], new_tokens: int) -> list[list[Reply]]:
    """Each edit's reply to each prompt. Tokens are the argmax of the raw logits, unless the engine samples."""
    shut = closed(engine, prompts, edits)
    edits = [*edits, *[ORIGINAL] * int(shut.any())]
    batches = _batches(engine, prompts, len(edits), new_tokens)
    replies: dict[tuple[int, int], Reply] = {}
    for members, arms in engine.progress.track(batches, "Generating replies"):
        with without_cudnn():
            decoded = iter(_decode(engine, [prompts[i] for i in members], [edits[arm] for arm in arms], new_tokens))
        for arm in arms:
            for member in members:
                tokens = tuple(next(decoded))
                replies[arm, member] = Reply(engine.encoder.reply_text(prompts[member], tokens), tokens)
    return [
        [replies[len(shut) if unedited else arm, member] for member, unedited in enumerate(own)]
        for arm, own in enumerate(shut)
    ]
