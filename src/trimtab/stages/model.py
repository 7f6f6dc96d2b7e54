"""The model as an artifact: what it is, and how it will be run here."""

import os
import platform
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ConfigDict

from trimtab.core.artifact import Artifact
from trimtab.core.errors import BadInput
from trimtab.core.result import Result
from trimtab.model.adapter_files import holds_weights, is_adapter
from trimtab.model.source import LOCATION_KEYS, ModelSource, fingerprint_of
from trimtab.model.spec import ModelLocation, ModelSpec
from trimtab.model.tokens import Encoder
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

if TYPE_CHECKING:
    from trimtab.backends.exact.engine import Engine


class ModelResult(Result):
    """What a model is, and how it is run here. The other keys of its ModelSpec are stored beside these."""

    model_config = ConfigDict(extra="allow")

    fingerprint: str
    engine: str | int
    """The backend's name and the hash of its code. The first releases gave a number."""
    libraries: dict[str, str]
    files: dict[str, str]
    family: str | None
    generates: bool
    depth: int
    width: int
    heads: int
    head_size: int
    context: int
    device: str
    dtype: str
    chat_template: bool
    system_role: bool


class Model(Artifact):
    """Its content names the weights and the precision, not their location, so a moved model keeps its caches."""

    result: ModelResult

    @property
    def depth(self) -> int:
        return self.result.depth

    @property
    def width(self) -> int:
        return self.result.width

    @property
    def fingerprint(self) -> str:
        """It is computed from the stored file hashes, so that it compares with a model that is located today."""
        return fingerprint_of(self.result.files)

    @cached_property
    def settings(self) -> ModelSpec:
        """The study's `model` keys, with the device and precision that were chosen, and with no id."""
        stored_keys = ModelSpec.model_fields.keys() - LOCATION_KEYS  # A newer key than these keeps its default.
        return ModelSpec(id="", **self.result.model_dump(include=stored_keys))

    @property
    def behaviour(self) -> dict[str, Any]:
        """The settings that decide, beside the model's files, what its activations on a conversation are."""
        return self.settings.model_dump(include={"dtype", "quantise", "template", "system", "thinking", "bos"})

    def is_shaped_like(self, other: "Model") -> bool:
        return (self.depth, self.width) == (other.depth, other.width)

    def source(self, ctx: StageContext) -> ModelSource:
        """The model's files, which the context must have located, with this artifact's settings."""
        source = ctx.located(self.fingerprint)
        location = {key: getattr(source.spec, key) for key in LOCATION_KEYS}
        return replace(source, spec=self.settings.model_copy(update=location))

    def encoder(self, ctx: StageContext) -> Encoder:
        from trimtab.model.tokenizer_loading import load_encoder

        return ctx.loaded(self.source(ctx), load_encoder, weights=False)

    def engine(self, ctx: StageContext, *, untrained: bool = False) -> "Engine":
        from trimtab.backends.exact.engine import Engine

        engine = ctx.loaded(self.source(ctx), Engine.untrained if untrained else Engine.load)
        engine.progress = ctx.progress
        return engine


def this_machine() -> list[Any]:
    """Enough to tell that `auto` may mean another device or precision than last time, without importing torch."""
    cards = sorted(path.name for path in Path("/dev").glob("nvidia[0-9]*"))
    driver = Path("/proc/driver/nvidia/version")
    if driver.is_file():  # `auto` takes the CPU while the driver is too old.
        cards.append(driver.read_text())
    return [platform.node(), platform.machine(), os.environ.get("CUDA_VISIBLE_DEVICES"), cards]


@stage(Model, role="prepare")
def model(ctx: StageContext, folder: Path, source: ModelSource, machine: list[Any]) -> ModelResult:
    generates = not source.family.masked_head  # An unknown family is refused here, before the slow imports.

    from trimtab.model.loading import choose_device, choose_dtype, load_config
    from trimtab.model.tokenizer_loading import load_encoder

    config = load_config(source).get_text_config()
    device = choose_device(source.spec)
    encoder = load_encoder(source)
    heads = config.num_attention_heads
    # Where the two differ, `head_dim` is the size of a head's keys, and what a head writes has that of its values.
    head_size = getattr(config, "v_head_dim", None) or getattr(config, "head_dim", None)
    chosen = {"device": str(device), "dtype": str(choose_dtype(source.spec, device)).removeprefix("torch.")}
    return ModelResult(
        **(source.identity | chosen),
        files=source.files,
        family=source.config.get("model_type"),
        generates=generates,
        depth=config.num_hidden_layers,
        width=config.hidden_size,
        heads=heads,
        head_size=head_size or config.hidden_size // heads,
        context=config.max_position_embeddings,
        chat_template=encoder.has_template,
        system_role=encoder.has_system_role,
    )


def described_model(ctx: StageContext, spec: ModelSpec) -> Model:
    """A study's own model. In a cluster, the first worker to describe it fixes its device and precision for all."""
    return model(ctx, ctx.locate(spec), ["cluster"] if ctx.in_cluster else this_machine())


def other_model(ctx: StageContext, base: Model, spec: ModelSpec) -> Model:
    """A second model of a study, such as a judge, on the machine that `base` was described for."""
    return model(ctx, ctx.locate(spec), base.record["arguments"]["machine"])


def checkpoint(ctx: StageContext, base: Model, spec: ModelSpec, location: ModelLocation) -> Model:
    """A fine-tune, run as its base model is. A folder that holds an adapter alone is put on that base model."""
    keys = dict(location)
    if location.adapter is None and is_adapter(Path(location.id)) and not holds_weights(Path(location.id)):
        whole = ctx.locate(spec).base
        keys = {"id": whole.spec.id, "revision": whole.revision, "adapter": location.id}
    found = other_model(ctx, base, spec.model_copy(update=keys))
    if not found.is_shaped_like(base):
        raise BadInput(f"The checkpoint {location.id} has another depth or width than {spec.id}.")
    return found
