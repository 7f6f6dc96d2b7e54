"""Train a LoRA adapter with any objective, from within a `fit` stage whose artifact is an `Adapter`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import polars as pl
import torch
from torch import Tensor

from trimtab.core.hashing import digest
from trimtab.core.store import DRAFTS
from trimtab.model.loading import load_base
from trimtab.model.source import ModelSource
from trimtab.stages.model import Model
from trimtab.stages.stage_context import StageContext
from trimtab.train.checkpoint import Checkpoint
from trimtab.train.curve import CURVE, Curve
from trimtab.train.forward import TrainableModel
from trimtab.train.loop import Objective, train
from trimtab.train.lora import save_adapter, trainable_tensors, with_trainable_lora
from trimtab.train.spec import Training

B = TypeVar("B")

Adapt = Callable[[Any, ModelSource, Training, int], Any]
"""From a plain model, its source, the settings and the seed, it gives peft's wrapper with an adapter to train."""


class AdaptedModel(TrainableModel):
    """A model with an adapter that is being trained. It can also run as it did before the first step."""

    def __init__(
        self, base: Any, source: ModelSource, tensors: Mapping[str, Tensor], training: Training, ctx: StageContext
    ) -> None:
        super().__init__(base, source.family, training.pass_tokens, ctx.progress)
        self._tensors = list(tensors.values())
        self._initial = [tensor.detach().clone() for tensor in self._tensors]

    @contextmanager
    def before_training(self) -> Iterator[None]:
        """Within this block the adapter has its first weights, and no gradient is taken."""
        current = [tensor.data for tensor in self._tensors]
        try:
            self._use(self._initial)
            with torch.no_grad():
                yield
        finally:
            self._use(current)

    def _use(self, values: Sequence[Tensor]) -> None:
        for tensor, value in zip(self._tensors, values, strict=True):
            tensor.data = value


def train_adapter(
    ctx: StageContext,
    folder: Path,
    model: Model,
    training: Training,
    seed: int,
    batches: Sequence[B],
    objective_of: Callable[[AdaptedModel], Objective[B]],
    identity: Sequence[Any],
    adapt: Adapt = with_trainable_lora,
) -> tuple[Curve, int]:
    """Write the adapter and its curve to the stage's folder. Give that curve, and the number of trained values.

    `identity` names the checkpoint, so it must hold the stage's code hash and every other argument of the stage.
    """
    source = model.source(ctx)
    run = digest([model, training, seed, *identity])[:32]
    checkpoint = Checkpoint(ctx.store.root / DRAFTS / "checkpoints" / f"{run}.safetensors")

    def train_and_save(base: Any) -> tuple[Curve, int]:
        wrapper = adapt(base, source, training, seed)
        tensors = trainable_tensors(wrapper)
        objective = objective_of(AdaptedModel(base, source, tensors, training, ctx))
        curve = train(tensors, batches, objective, training, seed=seed, checkpoint=checkpoint, progress=ctx.progress)
        save_adapter(wrapper, source, folder)
        return curve, sum(tensor.numel() for tensor in tensors.values())

    # Training changes the model that it loads, so no other stage may have that one. Nor is there room for two.
    ctx.unload()
    try:
        curve, parameters = train_and_save(ctx.loaded(source, load_base))
    finally:
        ctx.unload()
    pl.DataFrame(curve).with_row_index("step", offset=1).write_parquet(folder / CURVE)
    checkpoint.remove()
    return curve, parameters
