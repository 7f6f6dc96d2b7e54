"""One traced forward pass, which capture, scoring and generation all use."""

import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from jaxtyping import Float, Int
from torch import Tensor

from trimtab.backends.exact import attention
from trimtab.backends.exact.limits import Limits, is_out_of_memory, weight_bytes_on
from trimtab.backends.exact.packing import Block, pack_trees, pad_rows
from trimtab.backends.exact.prepacking import prepack
from trimtab.backends.exact.tracing import NNsight
from trimtab.core.edit import Edit, Place
from trimtab.core.errors import BadInput
from trimtab.core.progress import Progress
from trimtab.model.families import Family
from trimtab.model.interventions import Interventions, Rows, Stream
from trimtab.model.layout import Layout, activations_of, holding
from trimtab.model.loading import initial_weights, load_weights
from trimtab.model.positions import Positions
from trimtab.model.source import ModelSource
from trimtab.model.spec import Sampling
from trimtab.model.tokenizer_loading import load_encoder
from trimtab.model.tokens import Encoder, Tokens


@dataclass(frozen=True)
class Inputs(Rows):
    ids: Int[Tensor, "rows length"]
    mask: Tensor | None

    def taken(self, rows: list[int]) -> "Inputs":
        return Inputs(*(tensor[rows] for tensor in vars(self).values()))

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
class EditBatch:
    """Edits that run in one batch, from the first layer that any of them changes."""

    indices: list[int]
    interventions: Interventions
    start: int


def _run_on_some(module: Any, tokens: Int[Tensor, " tokens"]) -> None:
    """Within a trace. The module's output is zero at the other tokens."""
    whole = module.input
    module.input = whole.flatten(0, 1)[tokens.to(whole.device)][None]
    some = activations_of(module.output).flatten(0, -2)
    spread = some.new_zeros(whole.shape[:2].numel(), some.shape[1]).index_copy(0, tokens.to(some.device), some)
    module.output = holding(module.output, spread.view(*whole.shape[:2], -1))


def _restore_rows(module: Any, shape: torch.Size) -> None:
    """Within a trace. Llama 4's experts give their output as one list of tokens, which its blocks take in any shape."""
    if (activations := activations_of(module.output)).ndim == 2:
        module.output = holding(module.output, activations.view(*shape, -1))


class Engine:
    def __init__(
        self, model: Any, encoder: Encoder, family: Family | None = None, sampling: Sampling | None = None
    ) -> None:
        prepack(model)
        layout = self.layout = Layout(model, family)
        self.model, self.encoder, self.sampling, self.progress = model, encoder, sampling, Progress()
        self.family, self.config, self.depth = layout.family, layout.config, layout.depth
        self.width: int = self.config.hidden_size
        embedding = model.get_input_embeddings()
        self.device = torch.device(
            embedding._hf_hook.execution_device if embedding.weight.is_meta else embedding.weight.device
        )
        self.dtype: torch.dtype = embedding.weight.dtype
        self.limits = Limits.of(self.device, weight_bytes_on(self.device, model))
        self.positions = Positions.of(self.config)
        if getattr(self.config, "attn_logit_softcapping", None):  # The fused kernel would leave the cap out.
            layout.decoder.set_attn_implementation("eager")
        elif self.device.type == "cpu" and self.family.attention == "plain":
            layout.decoder.set_attn_implementation(attention.NAME)
        self.own_attention: bool = self.config._attn_implementation == attention.NAME
        # On a CPU, only our own attention skips what a tree's mask hides.
        self._long_rows = self.device.type != "cpu" or self.own_attention
        with warnings.catch_warnings():  # nnsight renames BERT's modules called `output`, and says so for each.
            warnings.filterwarnings("ignore", ".*has a submodule named 'output'")
            self._traced = NNsight(layout.decoder)
        self._route = [(tap, self._traced.get(tap.module.replace(".output", ".E_output"))) for tap in layout.taps]

    @classmethod
    def load(cls, source: ModelSource) -> "Engine":
        from trimtab.backends.exact.inspection import verify_layout

        engine = cls(load_weights(source), load_encoder(source), source.family, source.spec.sampling)
        if source.spec.layout:
            verify_layout(engine)
        return engine

    @classmethod
    def untrained(cls, source: ModelSource) -> "Engine":
        """The same architecture, with the weights that training would start from."""
        return cls(initial_weights(source), load_encoder(source), source.family)

    def packs(self, length: int) -> bool:
        """Whether sequences this long may share a tree, whose mask would silently override a sliding window."""
        if length > (context := self.config.max_position_embeddings):
            raise BadInput(f"A prompt and its reply take {length} tokens, and the model's context holds {context}.")
        masked = not self.family.masked_head and self.family.attention != "recurrent"
        within_window = self.positions.window is None or length <= self.positions.window
        return masked and within_window and self.positions.fits_a_row(length + self.limits.row_tokens)

    def lay_out(self, sequences: Sequence[Tokens]) -> list[Block]:
        """Blocks in which each sequence has the activations that it would have alone."""
        groups: dict[int, list[int]] = {}
        for index, sequence in enumerate(sequences):
            groups.setdefault(self.positions.frequencies(len(sequence)), []).append(index)
        blocks = []
        for members in groups.values():
            for block in self._lay_out_together([sequences[index] for index in members]):
                blocks.append(replace(block, paths={members[at]: path for at, path in block.paths.items()}))
        return blocks

    def _lay_out_together(self, sequences: Sequence[Tokens]) -> list[Block]:
        if self.packs(max(map(len, sequences))):
            return pack_trees(sequences, self.limits.row_tokens if self._long_rows else self.limits.row_tokens // 4)
        return pad_rows(sequences, self.limits.row_tokens, bool(self.family.masked_head))

    def inputs(self, block: Block) -> Inputs:
        mask = block.mask(self.dtype)
        ids, positions, in_reply = (tensor.to(self.device) for tensor in (block.ids, block.positions, block.in_reply))
        return Inputs(positions, in_reply, ids.new_zeros(len(ids)), ids, None if mask is None else mask.to(self.device))

    def first_layer(self, edit: Edit) -> int:
        return min((step.layer for step in edit.steps), default=self.depth)

    def cohorts(self, edits: Sequence[Edit], tokens_each: int) -> Iterator[EditBatch]:
        order = sorted(range(len(edits)), key=lambda i: self.first_layer(edits[i]))
        size = max(1, self.limits.batch_tokens // tokens_each)
        for at in range(0, len(order), size):
            indices = order[at : at + size]
            interventions = Interventions([edits[i] for i in indices], self.layout)
            yield EditBatch(indices, interventions, self.first_layer(edits[indices[0]]))

    def forward(
        self,
        inputs: Inputs,
        read: Collection[Place],
        interventions: Interventions | None = None,
        resume: tuple[int, Stream] | None = None,
        cache: Any = None,
        only: Int[Tensor, " tokens"] | None = None,
    ) -> dict[Place, Stream]:
        """The activations at the places in `read`, after any edit there. Later modules are not run.

        `resume` gives a layer and the stream that enters it; the blocks before it are skipped. With `only`, the last
        layer is right at those of the flattened rows' tokens alone, since the last MLP is not run on the others.
        """
        start, entering = resume or (0, None)
        skipped = [module for tap, module in self._route if isinstance(tap.place, int) and tap.place < start]
        first = next(i for i, (tap, _) in enumerate(self._route) if tap.place == start)
        last = max(i for i, (tap, _) in enumerate(self._route) if tap.place in read)
        streams: dict[Place, Stream] = {}
        with self._traced.trace(
            input_ids=inputs.ids,
            position_ids=inputs.positions,
            attention_mask=inputs.mask,
            cache=cache,
            use_cache=cache is not None,
        ) as tracer:
            for block in skipped:
                block.skip(entering)
            if entering is not None and not skipped:
                self._route[0][1].input = entering
            for tap, module in self._route[first : last + 1]:
                side = "output" if tap.output else "input"
                if only is not None and tap.edited and tap.place == (self.depth - 1, "mlp"):
                    _run_on_some(module, only)
                if tap.output and self.family.experts_axis:
                    _restore_rows(module, inputs.ids.shape)
                if interventions and tap.edited and tap.place in interventions:
                    value = getattr(module, side)
                    setattr(module, side, holding(value, interventions.apply(tap.place, activations_of(value), inputs)))
                if tap.read and tap.place in read:
                    streams[tap.place] = activations_of(getattr(module, side))
            tracer.stop()
        self.progress.forward_tokens += inputs.ids.numel()
        # A copy would not be the tensor that a gradient flows through.
        return {place: one if one.requires_grad else one.to(self.device) for place, one in streams.items()}

    def resume(
        self,
        inputs: Inputs,
        original: dict[Place, Stream],
        cohort: EditBatch,
        slots: Int[Tensor, " slots"],
        cache: Any = None,
    ) -> Float[Tensor, "edits slots width"]:
        """The last layer at some tokens under each of a cohort's edits, from the cached original stream."""
        count, slots = len(cohort.indices), slots.to(self.device)
        wanted = (slots + inputs.ids.numel() * torch.arange(count, device=self.device)[:, None]).flatten()
        entering = cohort.start, original[cohort.start].repeat(count, 1, 1)
        only = None if self.family.masked_head else wanted
        last = self.forward(inputs.repeated(count), [self.depth], cohort.interventions, entering, cache, only)[
            self.depth
        ]
        return last.flatten(0, 1)[wanted].view(count, len(slots), -1)

    def unembed(self, states: Float[Tensor, "tokens width"]) -> Float[Tensor, "tokens vocabulary"]:
        return self.layout.unembed(states)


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
            except RuntimeError as error:
                if not is_out_of_memory(error) or engine.limits.batch_tokens == 1:
                    raise
                engine.limits = engine.limits.halved()

    return run
