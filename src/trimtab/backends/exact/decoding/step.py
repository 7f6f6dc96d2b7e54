"""One step of decoding: every row reads its last token and writes its next.

Nothing here may read a tensor's value on the host or let a value decide a shape, because a captured step is replayed
without Python. All that changes from one step to the next lies in `Rows` and in the cache, and is changed in place.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from trimtab.backends.exact.decoding.cache import RowCache
from trimtab.backends.exact.decoding.masks import step_masks
from trimtab.backends.exact.decoding.rows import Rows, TokenReader
from trimtab.backends.exact.decoding.sampling import likeliest, sampled
from trimtab.backends.exact.engine import Engine
from trimtab.core.edit import Edit
from trimtab.model.hooks import edited_value, register_hook
from trimtab.model.interventions import BatchIndex, Interventions
from trimtab.model.layout import activations_of
from trimtab.model.spec import Sampling


class Shape(NamedTuple):
    """The part of a batch that a step runs on."""

    rows: int
    length: int
    """How many keys of each row attention reads."""
    samples: bool = False
    """Whether any row draws its tokens at random, which takes longer than picking the likeliest."""


def greatest_top_k(engine: Engine) -> int:
    """The most tokens that any row may draw from. It fixes a shape, so it cannot differ between rows."""
    return (engine.sampling or Sampling()).top_k


def stop_tokens_of(engine: Engine) -> list[int]:
    """The tokens that end a reply, according to the generation config or the tokenizer."""
    configured = engine.model.generation_config.eos_token_id
    if not isinstance(configured, list):
        configured = [configured]
    return [token for token in (*configured, engine.encoder.tokenizer.eos_token_id) if token is not None]


def _scale_queries(
    attention: Any, positions: Int[Tensor, "rows 1"], _module: Any, _args: Any, queries: Tensor
) -> Tensor:
    """Llama 4 scales some layers' queries by one position for all rows. This scales each row's by its own."""
    scales = torch.log1p((positions + 1) // attention.floor_scale) * attention.attn_scale + 1
    return (queries * scales[..., None].to(queries.device)).to(queries.dtype)


class DecodeStep:
    """Runs the model on each row's last token, under that row's edit, and appends the token that it picks."""

    def __init__(
        self, engine: Engine, edits: Sequence[Edit], rows: Rows, cache: RowCache, reader: TokenReader | None = None
    ) -> None:
        self._engine = engine
        self._reader = reader
        self._rows = rows
        self._cache = cache
        self._interventions = Interventions.from_edits(edits, engine.layout)
        self._stop_tokens = torch.tensor(stop_tokens_of(engine), dtype=torch.long, device=engine.device)
        self._edited_points = [
            point for point in engine.layout.hook_points if point.edited and point.place in self._interventions
        ]
        self._scaling_attentions = []
        if engine.positions.longest_row:
            self._scaling_attentions = [
                block.self_attn for block in engine.layout.blocks if not block.self_attn.use_rope
            ]

    def _record(self, reader: TokenReader, rows: Rows, value: Any) -> None:
        states = activations_of(value)[:, 0].to(self._engine.device, torch.float32)
        rows.record(reader.heads(states))

    @contextmanager
    def _hooked(self, batch: BatchIndex, rows: Rows) -> Iterator[None]:
        with ExitStack() as hooks:
            for point in self._edited_points:
                edit = partial(edited_value, self._interventions, point.place, batch)
                hooks.enter_context(register_hook(self._engine.layout, point, edit))
            if reader := self._reader:  # Hooks run in the order in which they were added, so it sees any edit.
                (point,) = (point for point in self._engine.layout.hook_points if point.place == reader.layer)
                hooks.enter_context(register_hook(self._engine.layout, point, partial(self._record, reader, rows)))
            for attention in self._scaling_attentions:
                scale = partial(_scale_queries, attention, batch.positions)
                hooks.enter_context(attention.q_proj.register_forward_hook(scale))
            yield

    @torch.inference_mode()
    def __call__(self, shape: Shape) -> None:
        engine = self._engine
        rows = self._rows[: shape.rows]
        positions = rows.positions[:, None]
        in_reply = torch.ones_like(positions, dtype=torch.bool)
        with self._hooked(BatchIndex(positions, in_reply, rows.edits), rows):
            output = engine.layout.decoder(
                input_ids=rows.tokens[:, None],
                position_ids=positions,
                attention_mask=step_masks(engine.config, rows.positions, shape.length, engine.dtype),
                cache=self._cache.for_step(rows.positions, shape.length),
                use_cache=True,
            )
        self.write(rows, output.last_hidden_state[:, 0].to(engine.device), shape.samples)

    def write(self, rows: Rows, normed_states: Float[Tensor, "rows width"], samples: bool) -> None:
        """Pick each row's next token from the final norm's output. Logits are computed for a few rows at a time."""
        size = self._engine.limits.logit_rows
        parts = [slice(start, start + size) for start in range(0, len(normed_states), size)]
        tokens = torch.cat([self._picked(rows[part], normed_states[part], samples) for part in parts])
        rows.append(tokens, self._stop_tokens)

    def _picked(self, rows: Rows, normed_states: Float[Tensor, "rows width"], samples: bool) -> Int[Tensor, " rows"]:
        logits = self._engine.layout.logits(normed_states)
        if not samples:
            return likeliest(logits)
        draw = rows.draws.gather(1, rows.lengths[:, None])[:, 0]
        return sampled(logits, rows.replies, rows.lengths, draw, rows.sampling, greatest_top_k(self._engine))
