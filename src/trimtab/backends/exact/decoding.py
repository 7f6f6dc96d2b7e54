"""Decode one batch token by token, with a different edit on each row."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from trimtab.backends.exact.caching import minimal_move_order
from trimtab.backends.exact.engine import Engine
from trimtab.backends.exact.prefill import Prefilled, prefill_padded, prefill_trees, real_tokens
from trimtab.backends.exact.sampling import draws, likeliest, sampled
from trimtab.backends.exact.traced_model import Inputs
from trimtab.core.edit import Edit
from trimtab.model.interventions import Interventions, Stream
from trimtab.model.tokens import Tokens


class _SharedLayers:
    """Runs the layers below the first edit, where rows with the same prompt and the same reply so far are one row."""

    def __init__(self, cache: Any, layers: int, prompts: int, edits: int) -> None:
        self._cache = cache
        self._layers = layers
        self._cache_row_of = {row: row % prompts for row in range(prompts * edits)}

    def advance(self, engine: Engine, rows: list[int], inputs: Inputs) -> tuple[int, Stream]:
        """Run each row's new token. Give the first edited layer, and the stream that enters it for each row."""
        # Each row's text is identified by the row of the cache that it continues, and by its new token.
        tokens = inputs.ids[:, 0].tolist()
        texts = [(self._cache_row_of[row], token) for row, token in zip(rows, tokens, strict=True)]
        input_with_text = {text: index for index, text in enumerate(texts)}
        distinct = list(input_with_text)
        order = minimal_move_order([parent for parent, _ in distinct])
        distinct = [distinct[index] for index in order]

        parents = torch.tensor([parent for parent, _ in distinct])
        for layer in self._cache.layers[: self._layers]:
            layer.reorder_cache(parents)
        cache_row_with_text = {text: cache_row for cache_row, text in enumerate(distinct)}
        cache_rows = [cache_row_with_text[text] for text in texts]
        self._cache_row_of = dict(zip(rows, cache_rows, strict=True))

        distinct_inputs = inputs.select([input_with_text[text] for text in distinct])
        streams = engine.forward(distinct_inputs, [self._layers], cache=self._cache)
        return self._layers, streams[self._layers][cache_rows]


def stop_tokens_of(engine: Engine) -> Int[Tensor, " tokens"]:
    """The tokens that end a reply, according to the generation config or the tokenizer."""
    configured = engine.model.generation_config.eos_token_id
    if not isinstance(configured, list):
        configured = [configured]
    ids = [token for token in (*configured, engine.encoder.tokenizer.eos_token_id) if token is not None]
    return torch.tensor(ids, dtype=torch.long, device=engine.device)


class _Decoder:
    """The state of one batch. Row `r` is prompt `r % len(prompts)` under edit `r // len(prompts)`."""

    def __init__(self, engine: Engine, prompts: Sequence[Tokens], edits: Sequence[Edit], new_tokens: int) -> None:
        self._engine = engine
        self._prompts = prompts
        self._edits = edits
        self._new_tokens = new_tokens
        self._interventions = Interventions.from_edits(edits, engine.layout)
        self._edit_of_row = torch.arange(len(edits), device=engine.device).repeat_interleave(len(prompts))
        if engine.sampling:
            self._draws = draws(prompts, new_tokens, engine.sampling.seed).to(engine.device)

        all_rows = [*prompts] * len(edits)
        self._replies: list[list[int]] = [[] for _ in all_rows]
        self._rows = torch.arange(len(all_rows), device=engine.device)
        """The rows that have not finished, in the order in which the cache holds them."""
        self._real = real_tokens(all_rows, engine.device)
        self._preallocated = engine.packs(max(map(len, prompts)) + new_tokens)
        if self._preallocated:
            self._start_from(prefill_trees(engine, prompts, edits, new_tokens))
        else:
            self._start_from(prefill_padded(engine, all_rows, self._edit_of_row, self._interventions))

    def _start_from(self, prefilled: Prefilled) -> None:
        self._cache = prefilled.cache
        self._last_states = prefilled.last_states
        self._shared_layers = prefilled.shared_layers
        self._shared: _SharedLayers | None = None
        if self._shared_layers:
            self._shared = _SharedLayers(self._cache, self._shared_layers, len(self._prompts), len(self._edits))

    def run(self) -> list[list[int]]:
        """Each row's reply."""
        stop_tokens = stop_tokens_of(self._engine)
        for step in range(self._new_tokens):
            tokens = self._next_tokens(step)
            for row, token in zip(self._rows.tolist(), tokens.tolist(), strict=True):
                self._replies[row].append(token)
            continuing = ~torch.isin(tokens, stop_tokens)
            if step == self._new_tokens - 1 or not continuing.any():
                break
            if not continuing.all():
                tokens = tokens[self._keep_rows(continuing.nonzero()[:, 0])]
            self._advance(tokens, step)
        return self._replies

    def _next_tokens(self, step: int) -> Int[Tensor, " rows"]:
        """Pick each unfinished row's next token. Logits are computed for a few rows at a time."""
        engine = self._engine
        size = engine.limits.logit_rows
        picked = []
        for states, rows in zip(self._last_states.split(size), self._rows.split(size), strict=True):
            logits = engine.unembed(states)
            if engine.sampling:
                earlier_tokens = rows.new_tensor([self._replies[row] for row in rows.tolist()])
                draw = self._draws[rows % len(self._prompts), step]
                picked.append(sampled(logits, earlier_tokens, draw, engine.sampling))
            else:
                picked.append(likeliest(logits))
        return torch.cat(picked)

    def _keep_rows(self, continuing: Int[Tensor, " kept"]) -> Int[Tensor, " kept"]:
        """Drop every other row from the batch, and give the indices of these in their new order."""
        kept = continuing[minimal_move_order(continuing.tolist())]
        for layer in self._cache.layers[self._shared_layers :]:
            layer.reorder_cache(kept)
        self._rows = self._rows[kept]
        self._real = self._real[kept]
        return kept

    def _advance(self, tokens: Int[Tensor, " rows"], step: int) -> None:
        """Run the model on each row's new token."""
        engine = self._engine
        positions = self._real.sum(1, keepdim=True)
        self._real = pad(self._real, (0, 1), value=True)
        if engine.positions.changes_at(self._real.shape[1]):
            self._prefill_again()
            return
        in_reply = torch.ones_like(positions, dtype=torch.bool)
        mask = self._mask_of_whole_cache(step) if self._preallocated else self._real
        inputs = Inputs(positions, in_reply, self._edit_of_row[self._rows], tokens[:, None], mask)
        resume = self._shared.advance(engine, self._rows.tolist(), inputs) if self._shared else None
        streams = engine.forward(inputs, [engine.depth], self._interventions, resume, self._cache)
        self._last_states = streams[engine.depth][:, 0]

    def _mask_of_whole_cache(self, step: int) -> Float[Tensor, "rows 1 1 length"]:
        """An additive mask that hides the padding, and the part of a preallocated cache that is not yet filled."""
        unfilled = self._new_tokens - 2 - step
        hidden = ~pad(self._real, (0, unfilled))
        dtype = self._engine.dtype
        return (hidden.to(dtype) * torch.finfo(dtype).min)[:, None, None]

    def _prefill_again(self) -> None:
        """Every row has just grown past a rotary limit, so the cached keys have the wrong frequencies."""
        del self._cache, self._shared  # The old cache is freed before the new one is made.
        rows_so_far = []
        for row in self._rows.tolist():
            prompt = self._prompts[row % len(self._prompts)]
            rows_so_far.append(prompt.answered(tuple(self._replies[row])))
        self._preallocated = False
        self._start_from(prefill_padded(self._engine, rows_so_far, self._edit_of_row[self._rows], self._interventions))


def decode(engine: Engine, prompts: Sequence[Tokens], edits: Sequence[Edit], new_tokens: int) -> list[list[int]]:
    """The tokens of the reply to every prompt under the first edit, then under the second, and so on."""
    return _Decoder(engine, prompts, edits, new_tokens).run()
