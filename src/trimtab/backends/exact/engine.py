"""The exact engine: a traced copy of a model with its encoder, which runs many edits in one batch."""

import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from jaxtyping import Float, Int
from torch import Tensor

from trimtab.backends.exact.copying import copy_sharing_weights
from trimtab.backends.exact.inspection import verify_layout
from trimtab.backends.exact.limits import is_out_of_memory
from trimtab.backends.exact.prepacking import prepack
from trimtab.backends.exact.traced_model import Inputs, TracedModel
from trimtab.core.edit import Edit, Place
from trimtab.model.families import Family
from trimtab.model.interventions import Interventions, Stream
from trimtab.model.loading import check_adapter, initial_weights, load_base, with_adapter
from trimtab.model.source import ModelSource
from trimtab.model.spec import Sampling
from trimtab.model.tokenizer_loading import load_encoder
from trimtab.model.tokens import Encoder


@dataclass(frozen=True)
class EditBatch:
    """Edits that run in one batch, from the first layer that any of them changes."""

    indices: list[int]
    """The index of each edit in the list that the batch was taken from."""
    interventions: Interventions
    start: int


_LOADED_BASES: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
"""The plain models whose weights some engine is using."""


def _shared_base(source: ModelSource) -> Any:
    """The model without its adapter. Engines for several adapters of one base model hold its weights once."""
    key = (source.base.spec, source.base.fingerprint)
    base = _LOADED_BASES.get(key)
    if base is None:
        base = _LOADED_BASES[key] = load_base(source.base)
    return base


class Engine(TracedModel):
    """What the functions of this package run. Its `model` is the engine's own copy, which is not fit for training."""

    def __init__(
        self,
        model: Any,
        encoder: Encoder,
        family: Family | None = None,
        sampling: Sampling | None = None,
        prepare: Callable[[Any], Any] = copy_sharing_weights,
    ) -> None:
        """`prepare` turns `model` into one that the engine may patch. By default, `model` itself is left as it was."""
        super().__init__(prepare(model), family)
        self.encoder = encoder
        self.sampling = sampling
        self.failed_capture: str | None = None
        """The error of a capture that has failed, after which no other is tried."""
        self._original = model  # The files of offloaded weights last only as long as the model that was loaded.

    @classmethod
    def load(cls, source: ModelSource) -> "Engine":
        """Load a model in its fastest form."""

        def prepare(base: Any) -> Any:
            return prepack(with_adapter(copy_sharing_weights(base), source))

        check_adapter(source)
        engine = cls(_shared_base(source), load_encoder(source), source.family, source.spec.sampling, prepare)
        if source.spec.layout:
            verify_layout(engine)
        return engine

    @classmethod
    def load_up_to(cls, source: ModelSource, layer: int) -> "Engine":
        """Load only what is needed to read a layer. The engine cannot generate.

        An adapter has weights for every block, so a model that has one is loaded whole.
        """
        if source.adapter_folder:
            return cls.load(source)
        return cls(load_base(source, blocks=layer + 1), load_encoder(source), source.family, None, prepack)

    @classmethod
    def untrained(cls, source: ModelSource) -> "Engine":
        """The same architecture, with the weights that training would start from."""
        return cls(initial_weights(source), load_encoder(source), source.family, None, prepack)

    def first_layer(self, edit: Edit) -> int:
        """The first layer that an edit changes. For an edit with no steps, it is the last layer."""
        return min((step.layer for step in edit.steps), default=self.depth)

    def edit_batches(self, edits: Sequence[Edit], tokens_each: int) -> Iterator[EditBatch]:
        """Divide edits into batches that fit the device. Edits that start at nearby layers go together."""
        starts = [self.first_layer(edit) for edit in edits]
        order = sorted(range(len(edits)), key=starts.__getitem__)
        size = max(1, self.limits.batch_tokens // tokens_each)
        for at in range(0, len(order), size):
            indices = order[at : at + size]
            interventions = Interventions.from_edits([edits[index] for index in indices], self.layout)
            yield EditBatch(indices, interventions, starts[indices[0]])

    def resume(
        self,
        inputs: Inputs,
        original: dict[Place, Stream],
        batch: EditBatch,
        tokens: Int[Tensor, " tokens"],
    ) -> Float[Tensor, "edits tokens width"]:
        """The last layer at some of the flattened rows' tokens, under each edit of a batch.

        The layers below the batch's start are not run, since `original` holds the unedited stream there.
        """
        return self.resume_and_read(inputs, original, batch, tokens)[0]

    def resume_and_read(
        self,
        inputs: Inputs,
        original: dict[Place, Stream],
        batch: EditBatch,
        tokens: Int[Tensor, " tokens"],
        read: Collection[int] = (),
        cache: Any = None,
    ) -> tuple[Float[Tensor, "edits tokens width"], dict[Place, Stream]]:
        """As `resume`, and also the whole stream at the layers in `read`, none of which is below the batch's start."""
        edits = len(batch.indices)
        first_token_of_edit = inputs.ids.numel() * torch.arange(edits, device=self.device)
        wanted = (first_token_of_edit[:, None] + tokens.to(self.device)).flatten()
        entering = original[batch.start].repeat(edits, 1, 1)
        streams = self.forward(
            inputs.repeated(edits),
            [*read, self.depth],
            batch.interventions,
            resume=(batch.start, entering),
            cache=cache,
            only=None if self.family.masked_head or self.depth in read else wanted,
        )
        return streams[self.depth].flatten(0, 1)[wanted].view(edits, len(tokens), -1), streams


P = ParamSpec("P")
R = TypeVar("R")


def retry_with_smaller_batches(job: Callable[Concatenate[Engine, P], R]) -> Callable[Concatenate[Engine, P], R]:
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
