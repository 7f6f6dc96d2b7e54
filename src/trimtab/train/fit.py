"""The stage that trains a LoRA adapter, and the way to use that adapter as a model."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, Self

import polars as pl

from trimtab.core.artifact import FACTS, Artifact, Tested
from trimtab.core.edit import ORIGINAL, Edit
from trimtab.core.errors import BadInput, needs
from trimtab.core.hashing import digest
from trimtab.core.result import Result
from trimtab.model.model_files import ADAPTER_PREFIX
from trimtab.model.source import ModelSource
from trimtab.model.tokens import Tokens
from trimtab.stages.model import Model, ModelResult
from trimtab.stages.sets import Split
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.train.batches import batches_of
from trimtab.train.curve import CURVE, Curve
from trimtab.train.spec import Lora, Training


class AdapterResult(Result):
    samples: int
    steps: int
    reply_tokens: int
    """The tokens that were trained on, over all steps."""
    parameters: int
    first_loss: float
    last_loss: float
    """The mean over the last tenth of the steps."""

    @classmethod
    def of(cls, curve: Curve, parameters: int, samples: int, trained_on: Iterable[Tokens]) -> Self:
        last_losses = [figures["loss"] for figures in curve[-max(1, len(curve) // 10) :]]
        return cls(
            samples=samples,
            steps=len(curve),
            reply_tokens=sum(len(sequence.reply) for sequence in trained_on),
            parameters=parameters,
            first_loss=curve[0]["loss"],
            last_loss=sum(last_losses) / len(last_losses),
        )


class Adapter(Artifact):
    """A trained LoRA adapter. peft loads its folder, and `tuned_model` gives it as a model for other stages."""

    result: AdapterResult

    @cached_property
    def curve(self) -> pl.DataFrame:
        """For each `step`, counted from 1, its `loss`, `gradient_norm` and `rate`."""
        return pl.read_parquet(self.folder / CURVE, glob=False)

    @property
    def peft_files(self) -> dict[str, str]:
        """The SHA-256 of each file that peft reads, by its name."""
        return {name: sha for name, sha in self.files.items() if name not in (CURVE, FACTS)}

    def as_tested(self) -> Tested | None:
        return Tested("adapter", digest(self.peft_files))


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


def require_no_adapter(ctx: StageContext, model: Model, what: str) -> None:
    """Refuse a model that has an adapter, where another would take its place."""
    if model.source(ctx).adapter_folder:
        raise BadInput(f"{what} needs a model without an adapter. Merge this one, with peft's `merge_and_unload`.")


def trained_layers(model: Model, layers: Iterable[int], key: str) -> tuple[int, ...]:
    """The layers that an objective reads, in order. No adapter can change layer 0, which is the embeddings."""
    ordered = tuple(sorted(set(layers)))
    if ordered[0] < 1 or ordered[-1] > model.depth:
        raise BadInput(f"`{key}` must be from 1 to {model.depth}, which is this model's last layer.")
    return ordered


def sequences_of(ctx: StageContext, model: Model, samples: Split) -> list[Tokens]:
    """Each sample's prompt and reply, with the token that ends the reply."""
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
    from trimtab.train.adapter_training import train_adapter
    from trimtab.train.objectives import ReplyLoss

    require_trainable(ctx, model, Lora())
    if edit.gate:
        raise BadInput("An edit with a gate cannot act during training. Give one that acts on every sample.")
    batches = batches_of(sequences_of(ctx, model, samples), training, seed)
    identity = [trained_adapter.code_hash(), samples, edit]
    objective = partial(ReplyLoss.under, edit)
    curve, parameters = train_adapter(ctx, folder, model, training, seed, batches, objective, identity)
    return AdapterResult.of(curve, parameters, len(samples.examples), chain.from_iterable(batches))


@stage(Model, role="prepare")
def adapted_model(
    ctx: StageContext, folder: Path, source: ModelSource, machine: list[Any], base: Model, adapter: Adapter
) -> ModelResult:
    """What the stage `model` gives for the same files. This one's record also names the adapter, for audits."""
    return base.result.model_copy(update={"fingerprint": source.fingerprint, "files": source.files})


def tuned_model(ctx: StageContext, base: Model, adapter: Adapter) -> Model:
    """The model that an adapter was trained from, with that adapter in place of any that it had."""
    plain = base.source(ctx).base
    own = {ADAPTER_PREFIX + name: sha for name, sha in adapter.peft_files.items()}
    spec = plain.spec.model_copy(update={"adapter": str(adapter.folder)})
    source = replace(plain, spec=spec, files=plain.files | own, adapter_folder=adapter.folder)
    ctx.add_source(source)
    return adapted_model(ctx, source, base.record["arguments"]["machine"], base, adapter)
