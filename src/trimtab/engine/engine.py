"""One traced forward pass, which capture, scoring and generation all use."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Concatenate, ParamSpec, TypeVar

import nnsight
import torch
import transformers
from jaxtyping import Bool, Float, Int
from torch import Tensor

from trimtab.core.edit import Edit
from trimtab.core.errors import BadInput
from trimtab.core.progress import Meter
from trimtab.engine import attention
from trimtab.engine.bank import Bank
from trimtab.engine.families import family_of
from trimtab.engine.loading import initial_weights, load_encoder, load_weights
from trimtab.engine.packing import Block, pack_trees, pad_rows
from trimtab.engine.source import ModelSource
from trimtab.engine.tokens import Encoder, Tokens

Stream = Float[Tensor, "rows length width"]


@dataclass(frozen=True)
class Limits:
    """How much is done at once. They follow the device's total memory, not its free memory, so runs repeat."""

    row_tokens: int
    batch_tokens: int
    logit_rows: int
    cache_bytes: int

    @classmethod
    def of(cls, device: torch.device) -> "Limits":
        if device.type == "cpu":  # Sized to stay in the processor's caches.
            return cls(row_tokens=224, batch_tokens=1536, logit_rows=128, cache_bytes=2**29)
        cuda = device.type == "cuda"
        memory = torch.cuda.get_device_properties(device).total_memory if cuda else torch.mps.recommended_max_memory()
        return cls(row_tokens=1024, batch_tokens=16384 if cuda else 4096, logit_rows=1024, cache_bytes=memory // 8)

    def halved(self) -> "Limits":
        return Limits(*(max(1, limit // 2) for limit in vars(self).values()))


@dataclass(frozen=True)
class Inputs:
    ids: Int[Tensor, "rows length"]
    positions: Int[Tensor, "rows length"]
    in_reply: Bool[Tensor, "rows length"]
    mask: Tensor | None
    edit_of_row: Int[Tensor, " rows"]

    def repeated(self, edits: int) -> "Inputs":
        """The same rows once for each edit of a bank."""
        rows = len(self.ids)
        return replace(
            self,
            ids=self.ids.repeat(edits, 1),
            positions=self.positions.repeat(edits, 1),
            in_reply=self.in_reply.repeat(edits, 1),
            mask=None if self.mask is None else self.mask.expand(edits, *self.mask.shape).flatten(0, 1),
            edit_of_row=torch.arange(edits, device=self.ids.device).repeat_interleave(rows),
        )


@dataclass(frozen=True)
class Cohort:
    """Edits that run in one batch, from the first layer that any of them changes."""

    indices: list[int]
    bank: Bank
    start: int


class _End(torch.nn.Module):
    """Follows the last block of a model with no final norm, so that every layer is some module's input."""

    def forward(self, stream: Stream, *args: Any, **kwargs: Any) -> Stream:
        return stream


def _auto_class(source: ModelSource) -> Any:
    masked = family_of(source.config["model_type"]).masked_head
    return transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM


class Engine:
    def __init__(self, model: Any, encoder: Encoder, meter: Meter | None = None) -> None:
        family = self.family = family_of(model.config.model_type)
        blocks = self.blocks = model.base_model.get_submodule(family.blocks)
        self.depth: int = model.config.num_hidden_layers
        if family.final_norm is None and len(blocks) == self.depth:
            blocks.append(_End())
        self.model, self.encoder, self.meter = model, encoder, meter or Meter()
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.limits = Limits.of(self.device)
        if self.device.type == "cpu" and not family.masked_head:
            model.set_attn_implementation(attention.NAME)
        self._traced = nnsight.NNsight(model.base_model)
        # Layer l is the input of the l-th of these.
        self._readers = [*self._traced.get(family.blocks), *map(self._traced.get, filter(None, [family.final_norm]))]
        self.width: int = model.config.hidden_size

    @classmethod
    def load(cls, source: ModelSource, meter: Meter | None = None) -> "Engine":
        return cls(load_weights(source, _auto_class(source)), load_encoder(source), meter)

    @classmethod
    def untrained(cls, source: ModelSource) -> "Engine":
        """The same architecture, with the weights that training would start from."""
        return cls(initial_weights(source, _auto_class(source)), load_encoder(source))

    def packs(self, length: int) -> bool:
        """Whether sequences this long may share a tree, whose mask would silently override a sliding window."""
        if length > (context := self.model.config.max_position_embeddings):
            raise BadInput(f"A prompt and its reply take {length} tokens, and the model's context holds {context}.")
        window = getattr(self.model.config, "sliding_window", None)
        return not self.family.masked_head and (window is None or length <= window)

    def lay_out(self, sequences: Sequence[Tokens]) -> list[Block]:
        if self.packs(max(map(len, sequences), default=0)):
            return pack_trees(sequences, self.limits.row_tokens)
        return pad_rows(sequences, self.limits.row_tokens, bool(self.family.masked_head))

    def inputs(self, block: Block) -> Inputs:
        mask = block.mask(self.dtype)
        ids, positions, in_reply = (tensor.to(self.device) for tensor in (block.ids, block.positions, block.in_reply))
        return Inputs(ids, positions, in_reply, None if mask is None else mask.to(self.device), ids.new_zeros(len(ids)))

    def first_layer(self, edit: Edit) -> int:
        return min((step.layer for step in edit.steps), default=self.depth)

    def cohorts(self, edits: Sequence[Edit], tokens_each: int) -> Iterator[Cohort]:
        order = sorted(range(len(edits)), key=lambda i: self.first_layer(edits[i]))
        size = max(1, self.limits.batch_tokens // tokens_each)
        for at in range(0, len(order), size):
            indices = order[at : at + size]
            bank = Bank([edits[i] for i in indices], self.device)
            yield Cohort(indices, bank, self.first_layer(edits[indices[0]]))

    def forward(
        self,
        inputs: Inputs,
        read: Collection[int],
        bank: Bank | None = None,
        resume: tuple[int, Stream] | None = None,
        cache: Any = None,
    ) -> dict[int, Stream]:
        """The residual stream at the layers in `read`, after any edit there. Later blocks are not run.

        `resume` gives a layer and the stream that enters it; the blocks before it are skipped.
        """
        start, entering = resume or (0, None)
        edited = bank.layers if bank else set()
        streams: dict[int, Stream] = {}
        with self._traced.trace(
            input_ids=inputs.ids,
            position_ids=inputs.positions,
            attention_mask=inputs.mask,
            cache=cache,
            use_cache=cache is not None,
        ) as tracer:
            for layer, reader in enumerate(self._readers[: max(read) + 1]):
                if layer < start:
                    reader.skip(entering)
                    continue
                if layer == 0 and entering is not None:
                    reader.input = entering
                if bank and layer in edited:
                    reader.input = bank.apply(layer, reader.input, inputs.edit_of_row, inputs.in_reply)
                if layer in read:
                    streams[layer] = reader.input
            tracer.stop()
        self.meter.forward_tokens += inputs.ids.numel()
        return streams

    def resume(self, inputs: Inputs, original: dict[int, Stream], cohort: Cohort, cache: Any = None) -> Stream:
        """The last layer under each of a cohort's edits, as `edits x rows` rows, from the cached original stream."""
        count = len(cohort.indices)
        entering = original[cohort.start].repeat(count, 1, 1)
        return self.forward(inputs.repeated(count), [self.depth], cohort.bank, (cohort.start, entering), cache)[
            self.depth
        ]

    def unembed(self, states: Float[Tensor, "tokens width"]) -> Float[Tensor, "tokens vocabulary"]:
        """Raw logits: nothing in the model's generation config applies."""
        if self.family.masked_head:
            return self.model.get_submodule(self.family.masked_head)(states)
        return self.model.get_output_embeddings()(self.model.base_model.get_submodule(self.family.final_norm)(states))


P = ParamSpec("P")
R = TypeVar("R")


def shrinking(job: Callable[Concatenate[Engine, P], R]) -> Callable[Concatenate[Engine, P], R]:
    """Run a job without gradients, and again with smaller batches whenever the device runs out of memory."""

    @functools.wraps(job)
    def run(engine: Engine, /, *args: P.args, **kwargs: P.kwargs) -> R:
        while True:
            try:
                with torch.no_grad():
                    return job(engine, *args, **kwargs)
            except torch.OutOfMemoryError:
                if engine.limits.batch_tokens == 1:
                    raise
                engine.limits = engine.limits.halved()

    return run
