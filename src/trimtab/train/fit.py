"""The stage that trains a LoRA adapter, and the way to use that adapter as a model."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from trimtab.core.artifact import FACTS, Artifact, Tested
from trimtab.core.edit import ORIGINAL, Edit
from trimtab.core.errors import BadInput, needs
from trimtab.core.hashing import digest
from trimtab.core.result import Result
from trimtab.core.store import DRAFTS
from trimtab.model.adapter_files import WEIGHTS
from trimtab.model.model_files import ADAPTER_PREFIX
from trimtab.model.source import ModelSource
from trimtab.model.tokens import Tokens
from trimtab.stages.model import Model, ModelResult
from trimtab.stages.sets import Split
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.train.batches import batches_of
from trimtab.train.spec import Lora, Training

CURVE = "curve.parquet"


class AdapterResult(Result):
    samples: int
    steps: int
    reply_tokens: int
    """The tokens that were trained on, over all steps."""
    parameters: int
    first_loss: float
    last_loss: float
    """The mean over the last tenth of the steps."""


class Adapter(Artifact):
    """A trained LoRA adapter. peft loads its folder, and `tuned_model` gives it as a model for other stages."""

    result: AdapterResult

    @cached_property
    def curve(self) -> pl.DataFrame:
        """For each `step`, counted from 1, its `loss`, `gradient_norm` and `rate`."""
        return pl.read_parquet(self.folder / CURVE, glob=False)

    def as_tested(self) -> Tested | None:
        return Tested("adapter", self.files[WEIGHTS])


def require_trainable(ctx: StageContext, model: Model, lora: Lora) -> None:
    """Refuse what cannot be trained, as far as that can be known without weights."""
    needs("peft", "lora", "Training an adapter")
    if not model.result.generates:
        raise BadInput("Training needs a model that writes replies, and this one is an encoder.")
    if model.result.dtype == "float16":
        raise BadInput("In float16, small gradients round to zero. Train with `model.dtype: bfloat16` or `float32`.")
    if lora.modules:
        from trimtab.model.loading import empty_model
        from trimtab.train.lora import with_new_lora

        with_new_lora(empty_model(model.source(ctx).base), lora, seed=0)


def _sequences(ctx: StageContext, model: Model, samples: Split) -> list[Tokens]:
    encoder = model.encoder(ctx)
    if not (samples.examples and all(example.reply for example in samples.examples)):
        raise BadInput("Training needs samples, each with a reply. Give conversations, or prompts and replies.")
    sequences = [encoder.finished(example.prompt, example.reply) for example in samples.examples]
    if (longest := max(map(len, sequences))) > model.result.context + 1:  # The last token is only predicted.
        raise BadInput(f"A sample has {longest} tokens, and the model takes {model.result.context}. Shorten it.")
    return sequences


@stage(Adapter, role="fit")
def trained_adapter(
    ctx: StageContext, folder: Path, model: Model, samples: Split, training: Training, seed: int, edit: Edit = ORIGINAL
) -> AdapterResult:
    """Train on the samples' replies. If the model has an adapter, a copy of that one is trained further.

    The `edit` acts during training only. The order of the samples and the first weights depend only on the seed, so
    runs that differ in their edit can be compared.
    """
    from trimtab.model.interventions import Interventions
    from trimtab.model.loading import load_base
    from trimtab.train.checkpoint import Checkpoint
    from trimtab.train.forward import TrainableModel
    from trimtab.train.loop import train
    from trimtab.train.lora import save_adapter, trainable_tensors, with_trainable_lora
    from trimtab.train.objectives import ReplyLoss

    require_trainable(ctx, model, Lora())
    if edit.gate:
        raise BadInput("An edit with a gate cannot act during training. Give one that acts on every sample.")
    source = model.source(ctx)
    batches = batches_of(_sequences(ctx, model, samples), training, seed)
    run = digest([trained_adapter.code_hash(), model, samples, training, seed, edit])[:32]
    checkpoint = Checkpoint(ctx.store.root / DRAFTS / "checkpoints" / f"{run}.safetensors")

    def train_and_save(base: Any) -> tuple[list[dict[str, float]], int]:
        wrapper = with_trainable_lora(base, source, training, seed)
        tensors = trainable_tensors(wrapper)
        trainable = TrainableModel(base, source.family, training.pass_tokens, ctx.progress)
        objective = ReplyLoss(trainable, Interventions.from_edits([edit], trainable.layout))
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

    last_losses = [figures["loss"] for figures in curve[-max(1, len(curve) // 10) :]]
    return AdapterResult(
        samples=len(samples.examples),
        steps=len(batches),
        reply_tokens=sum(len(sequence.reply) for batch in batches for sequence in batch),
        parameters=parameters,
        first_loss=curve[0]["loss"],
        last_loss=sum(last_losses) / len(last_losses),
    )


@stage(Model, role="prepare")
def adapted_model(
    ctx: StageContext, folder: Path, source: ModelSource, machine: list[Any], base: Model, adapter: Adapter
) -> ModelResult:
    """What the stage `model` gives for the same files. This one's record also names the adapter, for audits."""
    return base.result.model_copy(update={"fingerprint": source.fingerprint, "files": source.files})


def tuned_model(ctx: StageContext, base: Model, adapter: Adapter) -> Model:
    """The model that an adapter was trained from, with that adapter in place of any that it had."""
    plain = base.source(ctx).base
    own = {ADAPTER_PREFIX + name: sha for name, sha in adapter.files.items() if name not in (CURVE, FACTS)}
    spec = plain.spec.model_copy(update={"adapter": str(adapter.folder)})
    source = replace(plain, spec=spec, files=plain.files | own, adapter_folder=adapter.folder)
    ctx.add_source(source)
    return adapted_model(ctx, source, base.record["arguments"]["machine"], base, adapter)
