"""The stage that trains a model from random weights, and the way to use those weights as a model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from trimtab.core.artifact import Artifact, Tested
from trimtab.core.errors import BadInput
from trimtab.core.hashing import digest
from trimtab.core.result import Result
from trimtab.core.store import DRAFTS
from trimtab.model.model_files import fingerprinted_files
from trimtab.model.source import ModelSource
from trimtab.model.tokens import Encoder, Tokens
from trimtab.stages.model import Model, ModelResult
from trimtab.stages.sets import Tabular
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.train.batches import batches_of
from trimtab.train.curve import CURVE
from trimtab.train.spec import Pretraining

_TEXTS_AT_ONCE = 4096
_POINTS_OF_A_CURVE = 100


class WeightsResult(Result):
    sequences: int
    steps: int
    parameters: int
    first_loss: float
    last_loss: float
    curve: list[tuple[int, float]]
    """For each of up to 100 runs of steps, its last step and its mean loss."""


class Weights(Artifact):
    """A whole model. transformers loads its folder, and `model_with` gives it as a model for other stages."""

    result: WeightsResult

    def as_tested(self) -> Tested:
        return Tested("model", self.identity)


def require_pretrainable(model: Model) -> None:
    settings = model.settings
    if settings.dtype == "float16":
        raise BadInput("In float16, small gradients round to zero. Train with `model.dtype: bfloat16` or `float32`.")
    if settings.quantise or settings.device_map:
        raise BadInput("A model is trained whole on one device, so remove `model.quantise` and `model.device_map`.")


def _tokenized(encoder: Encoder, texts: Sequence[str]) -> list[Tokens]:
    """Each text after the model's first token, so that all of its own tokens are predicted."""
    sequences = []
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        some = texts[start : start + _TEXTS_AT_ONCE]
        found = encoder.tokenizer(some, add_special_tokens=False, return_attention_mask=False, verbose=False)
        sequences += [Tokens((encoder.first_token, *ids), 1) for ids in found["input_ids"]]
    return sequences


def _summary(curve: pl.DataFrame, sequences: int, parameters: int) -> WeightsResult:
    run = (pl.col("step") - 1) * _POINTS_OF_A_CURVE // curve.height
    points = curve.group_by(run=run, maintain_order=True).agg(pl.last("step"), pl.mean("loss"))
    return WeightsResult(
        sequences=sequences,
        steps=curve.height,
        parameters=parameters,
        first_loss=curve["loss"][0],
        last_loss=points["loss"][-1],
        curve=points.select("step", "loss").rows(),
    )


@stage(Weights, role="fit")
def pretrained_weights(
    ctx: StageContext, folder: Path, model: Model, texts: Tabular, training: Pretraining, seed: int, key: str
) -> WeightsResult:
    """Train the model's architecture to predict each token of the plain `texts`. `key` names the settings in errors.

    The weights stay in float32, while the passes compute in the model's precision.
    """
    import torch

    from trimtab.model.loading import initial_weights, quiet_transformers
    from trimtab.train.checkpoint import Checkpoint
    from trimtab.train.forward import TrainableModel
    from trimtab.train.loop import train
    from trimtab.train.muon import Muon
    from trimtab.train.objectives import ReplyLoss

    source, encoder = model.source(ctx), model.encoder(ctx)
    sequences = _tokenized(encoder, texts.rows["reply"].to_list())
    network = ctx.loaded(replace(source, spec=source.spec.model_copy(update={"dtype": "float32"})), initial_weights)
    run = digest([pretrained_weights.code_hash(), model, texts, training, seed])[:32]
    checkpoint = Checkpoint(ctx.store.root / DRAFTS / "checkpoints" / f"{run}.safetensors")
    try:
        trainable = TrainableModel(network, source.family, training.pass_tokens, ctx.progress)
        trainable.dtype = getattr(torch, model.result.dtype)
        matrices = [tensor for tensor in trainable.layout.blocks.parameters() if tensor.ndim == 2]
        figures = train(
            dict(network.named_parameters()),
            batches_of(sequences, training, seed),
            ReplyLoss(trainable),
            training,
            seed=seed,
            checkpoint=checkpoint,
            progress=ctx.progress,
            key=key,
            optimiser_of=partial(Muon, matrices=matrices, dtype=trainable.dtype),
        )
        with quiet_transformers():
            network.save_pretrained(folder)
    finally:
        ctx.unload()  # Training has changed the model that was loaded, so no other stage may have that one.
    encoder.tokenizer.save_pretrained(folder)
    curve = pl.DataFrame(figures).with_row_index("step", offset=1)
    curve.write_parquet(folder / CURVE)
    checkpoint.remove()
    return _summary(curve, len(sequences), network.num_parameters())


@stage(Model, role="prepare")
def pretrained_model(
    ctx: StageContext, folder: Path, source: ModelSource, machine: list[Any], untrained: Model, weights: Weights
) -> ModelResult:
    """What the stage `model` gives for the same files. This one's record also names the weights, for audits."""
    changed = {"fingerprint": source.fingerprint, "files": source.files, "untrained": False}
    return untrained.result.model_copy(update=changed)


def model_with(ctx: StageContext, untrained: Model, weights: Weights) -> Model:
    """The trained model, which is run with the settings of the untrained one."""
    spec = untrained.settings.model_copy(update={"id": str(weights.folder), "untrained": False})
    files = {name: weights.files[name] for name in sorted(fingerprinted_files(weights.files))}
    source = ModelSource(spec, weights.folder, None, files)
    ctx.add_source(source)
    return pretrained_model(ctx, source, untrained.record["arguments"]["machine"], untrained, weights)
