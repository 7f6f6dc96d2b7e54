"""One traced forward pass, which capture, scoring and generation all use."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor

from trimtab.backends.exact import attention
from trimtab.backends.exact.limits import Limits, weight_bytes_on
from trimtab.backends.exact.packing import PackedBatch, PassSize, Row, plain_rows, stacked, tree_rows
from trimtab.backends.exact.tracing import NNsight
from trimtab.core.edit import Place
from trimtab.core.progress import Progress
from trimtab.model.families import Family
from trimtab.model.interventions import BatchIndex, Stream
from trimtab.model.layout import Layout, activations_of, execution_device, with_activations
from trimtab.model.positions import Positions
from trimtab.model.tokens import Tokens

_COST_UNDER_A_MASK = 1.25
"""Roughly what a token of a prefix tree costs beside one of a padded row, where the kernel computes all that the tree's
mask hides. A causal row needs no mask, so it gets the fastest kernel."""


@dataclass(frozen=True)
class Inputs(BatchIndex):
    """A batch on the model's device."""

    ids: Int[Tensor, "rows length"]
    mask: Tensor | None

    def select(self, rows: list[int]) -> "Inputs":
        """Some of the rows, in the order given."""
        return Inputs(*(tensor[rows] for tensor in vars(self).values()))

    def repeated(self, edits: int) -> "Inputs":
        """The same rows once for each of several edits."""
        mask = None if self.mask is None else self.mask.expand(edits, *self.mask.shape).flatten(0, 1)
        return Inputs(
            positions=self.positions.repeat(edits, 1),
            in_reply=self.in_reply.repeat(edits, 1),
            edit_of_row=torch.arange(edits, device=self.ids.device).repeat_interleave(len(self.ids)),
            ids=self.ids.repeat(edits, 1),
            mask=mask,
        )


class ActivationEditor(Protocol):
    """Changes the activations at some places during a pass, as `Interventions` does."""

    def __contains__(self, place: Place, /) -> bool: ...

    def __call__(self, place: Place, stream: Stream, batch: BatchIndex, /) -> Stream: ...


class _AllRead(Exception):
    """Ends a pass once its last place has been read.

    nnsight's `tracer.stop()` leaves a cycle of references to the frames of the pass and of all its callers. Their
    tensors, such as a whole key-value cache, would then fill the device until the garbage collector happened to run.
    """


def _run_on_tokens(module: Any, tokens: Int[Tensor, " tokens"]) -> None:
    """Within a trace, run a module on some of the flattened rows' tokens. Its output is zero at the others."""
    whole = module.input
    rows, length = whole.shape[:2]
    module.input = whole.flatten(0, 1)[tokens.to(whole.device)][None]
    computed = activations_of(module.output).flatten(0, -2)
    output = computed.new_zeros(rows * length, computed.shape[1]).index_copy(0, tokens.to(computed.device), computed)
    module.output = with_activations(module.output, output.view(rows, length, -1))


def _restore_rows(module: Any, shape: torch.Size) -> None:
    """Within a trace, give a module's output its rows again. Llama 4's experts return one list of tokens."""
    activations = activations_of(module.output)
    if activations.ndim == 2:
        module.output = with_activations(module.output, activations.view(*shape, -1))


class TracedModel:
    """A model whose activations can be read and edited at its hook points.

    It changes the model's attention kernel and lets nnsight wrap every module, so the model must be the backend's own.
    """

    def __init__(self, model: Any, family: Family | None) -> None:
        self.model = model.eval().requires_grad_(False)
        self.layout = Layout(model, family)
        self.family = self.layout.family
        self.config = self.layout.config
        self.depth = self.layout.depth
        self.width: int = self.config.hidden_size
        self.device = execution_device(model.get_input_embeddings())
        self.dtype: torch.dtype = model.get_input_embeddings().weight.dtype
        self.limits = Limits.of(self.device, weight_bytes_on(self.device, model))
        self.positions = Positions.of(self.config)
        self.progress = Progress()

        if getattr(self.config, "attn_logit_softcapping", None):  # The fused kernel would leave the cap out.
            self.layout.decoder.set_attn_implementation("eager")
        elif self.device.type == "cpu" and self.family.attention == "plain":
            self.layout.decoder.set_attn_implementation(attention.NAME)
        self.own_attention: bool = self.config._attn_implementation == attention.NAME

        with warnings.catch_warnings():  # nnsight renames BERT's modules called `output`, and says so for each.
            warnings.filterwarnings("ignore", ".*has a submodule named 'output'")
            self._traced = NNsight(self.layout.decoder)
        self._hooks = [
            (point, self._traced.get(point.module.replace(".output", ".E_output"))) for point in self.layout.hook_points
        ]

    def packs(self, length: int) -> bool:
        """Whether sequences this long may share a prefix tree, whose mask would silently override a sliding window."""
        self.positions.require_room(length)
        takes_a_tree_mask = not self.family.masked_head and self.family.attention != "recurrent"
        within_window = self.positions.window is None or length <= self.positions.window
        return takes_a_tree_mask and within_window and self.positions.fits_a_row(length + self.limits.row_tokens)

    def lay_out(self, sequences: Sequence[Tokens]) -> list[PackedBatch]:
        """Pack sequences into small batches in which each has the activations that it would have alone.

        Each batch is one prefix tree, or as many tokens in padded rows. That leaves room to repeat it for many edits.
        """
        size = PassSize(enough=self.limits.row_tokens, most=self.limits.row_tokens)
        batches = []
        for group in self._by_frequencies(sequences):
            trees = [stacked([tree], tree=True) for tree in self._trees(group)]
            batches += trees or self._padded(plain_rows(group), size)
        return batches

    def fill_passes(self, sequences: Sequence[Tokens], share: float = 1) -> list[PackedBatch]:
        """As `lay_out`, but each batch has as many rows as fill this share of the largest pass.

        The rows are prefix trees if the sequences share enough tokens to pay for a mask, and otherwise padded rows.
        """
        most = max(self.limits.row_tokens, int(share * self.limits.batch_tokens))
        size = PassSize(enough=max(self.limits.row_tokens, self.limits.batch_tokens // 8), most=most)
        return [batch for group in self._by_frequencies(sequences) for batch in self._cheaper_batches(group, size)]

    def _by_frequencies(self, sequences: Sequence[Tokens]) -> list[dict[int, Tokens]]:
        """For each set of rotary frequencies, the sequences that get it, by their index."""
        groups: dict[int, dict[int, Tokens]] = {}
        for index, sequence in enumerate(sequences):
            groups.setdefault(self.positions.frequencies(len(sequence)), {})[index] = sequence
        return list(groups.values())

    def _trees(self, sequences: Mapping[int, Tokens]) -> list[Row]:
        """The sequences as prefix trees, or none if the model cannot take them so."""
        if not self.packs(max(map(len, sequences.values()))):
            return []
        row_tokens = self.limits.row_tokens
        if self.device.type == "cpu" and not self.own_attention:  # Other kernels compute what a tree's mask hides.
            row_tokens //= 4
        return tree_rows(sequences, row_tokens)

    def _padded(self, rows: Sequence[Row], size: PassSize) -> list[PackedBatch]:
        bidirectional = bool(self.family.masked_head)
        return [stacked(members, tree=False, bidirectional=bidirectional) for members in size.divide(rows)]

    def _cheaper_batches(self, sequences: Mapping[int, Tokens], size: PassSize) -> list[PackedBatch]:
        trees = self._trees(sequences)
        plain = plain_rows(sequences)
        shares_enough = _COST_UNDER_A_MASK * size.tokens_to_run(trees) < size.tokens_to_run(plain)
        if trees and (shares_enough or self.own_attention):  # That kernel skips what a mask hides.
            return [stacked(members, tree=True) for members in size.divide(trees)]
        return self._padded(plain, size)

    def inputs(self, batch: PackedBatch) -> Inputs:
        """Move a batch to the model's device, with its attention mask. Every row gets the first edit."""
        ids = batch.ids.to(self.device)
        return Inputs(
            positions=batch.positions.to(self.device),
            in_reply=batch.in_reply.to(self.device),
            edit_of_row=ids.new_zeros(len(ids)),
            ids=ids,
            mask=batch.mask(self.dtype, self.device),
        )

    @attention.without_cudnn()  # Nearly every pass has a new shape, for which cuDNN would build a plan.
    def forward(
        self,
        inputs: Inputs,
        read: Collection[Place],
        interventions: ActivationEditor | None = None,
        resume: tuple[int, Stream] | None = None,
        cache: Any = None,
        only: Int[Tensor, " tokens"] | None = None,
    ) -> dict[Place, Stream]:
        """The activations at the places in `read`, after any edit there. Later modules are not run.

        `resume` gives a layer and the stream that enters it, and the blocks before that layer are skipped. `only`
        names the tokens of the flattened rows on which the last MLP is run. The last layer is wrong at the others.
        """
        start, entering = resume or (0, None)
        places = [point.place for point, _ in self._hooks]
        first = places.index(start)
        last = max(index for index, place in enumerate(places) if place in read)
        skipped_blocks = [module for point, module in self._hooks[:first] if isinstance(point.place, int)]
        _, first_block = self._hooks[0]
        last_mlp = (self.depth - 1, "mlp")
        streams: dict[Place, Stream] = {}
        with (
            suppress(_AllRead),
            self._traced.trace(
                input_ids=inputs.ids,
                position_ids=inputs.positions,
                attention_mask=inputs.mask,
                cache=cache,
                use_cache=cache is not None,
            ),
        ):
            for block in skipped_blocks:
                block.skip(entering)
            if entering is not None and not skipped_blocks:
                first_block.input = entering
            for point, module in self._hooks[first : last + 1]:
                side = "output" if point.output else "input"
                if only is not None and point.edited and point.place == last_mlp:
                    _run_on_tokens(module, only)
                if point.output and self.family.experts_axis:
                    _restore_rows(module, inputs.ids.shape)
                if interventions is not None and point.edited and point.place in interventions:
                    value = getattr(module, side)
                    edited = interventions(point.place, activations_of(value), inputs)
                    setattr(module, side, with_activations(value, edited))
                if point.read and point.place in read:
                    streams[point.place] = activations_of(getattr(module, side))
            raise _AllRead
        self.progress.forward_tokens += inputs.ids.numel()
        # A stream that takes a gradient stays where it is, since the gradient would not flow through a copy.
        return {place: stream if stream.requires_grad else stream.to(self.device) for place, stream in streams.items()}

    def unembed(self, states: Float[Tensor, "tokens width"]) -> Float[Tensor, "tokens vocabulary"]:
        """The raw logits for states of the last layer."""
        return self.layout.unembed(states)
