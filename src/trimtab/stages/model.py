"""The model as an artifact: what it is, and how it will be run here."""

import os
import platform
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trimtab.core.artifact import Artifact
from trimtab.core.errors import BadInput
from trimtab.model.source import ModelSource, fingerprint_of
from trimtab.model.spec import ModelSpec
from trimtab.model.tokens import Encoder
from trimtab.stages.stage_context import Facts, StageContext, stage

if TYPE_CHECKING:
    from trimtab.backends.exact.engine import Engine


class Model(Artifact):
    """Its content names the weights and the precision, not their location, so a moved model keeps its caches."""

    @property
    def depth(self) -> int:
        return self.facts["depth"]

    @property
    def fingerprint(self) -> str:
        """It is computed from the stored file hashes, so that it compares with a model that is located today."""
        return fingerprint_of(self.facts["files"])

    def is_shaped_like(self, other: Artifact) -> bool:
        return all(self.facts[name] == other.facts[name] for name in ("depth", "width"))

    def source(self, ctx: StageContext) -> ModelSource:
        source = ctx.located(self.fingerprint)
        # A key that is newer than this artifact keeps its default.
        stored = (ModelSpec.model_fields.keys() & self.facts.keys()) - {"id", "revision"}
        pinned = ModelSpec(id="", **{name: self.facts[name] for name in stored})
        return replace(source, spec=pinned.model_copy(update={"id": source.spec.id, "revision": source.spec.revision}))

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


@stage(Model, version=1)
def model(ctx: StageContext, folder: Path, source: ModelSource, machine: list[Any]) -> Facts:
    generates = not source.family.masked_head

    from trimtab.model.loading import choose_device, choose_dtype, load_config
    from trimtab.model.tokenizer_loading import load_encoder

    config, device = load_config(source).get_text_config(), choose_device(source.spec)
    encoder, heads = load_encoder(source), config.num_attention_heads
    # Where the two differ, `head_dim` is the size of a head's keys, and what a head writes has that of its values.
    head_size = getattr(config, "v_head_dim", None) or getattr(config, "head_dim", None)
    return {
        **source.identity,
        "files": source.files,
        "family": source.config.get("model_type"),
        "generates": generates,
        "depth": config.num_hidden_layers,
        "width": config.hidden_size,
        "heads": heads,
        "head_size": head_size or config.hidden_size // heads,
        "context": config.max_position_embeddings,
        "device": str(device),
        "dtype": str(choose_dtype(source.spec, device)).removeprefix("torch."),
        "chat_template": encoder.has_template,
        "system_role": encoder.has_system_role,
    }


def other_model(ctx: StageContext, base: Model, spec: ModelSpec) -> Model:
    """A second model of a study, such as a judge, on the machine that `base` was described for."""
    return model(ctx, ctx.locate(spec), base.record["arguments"]["machine"])


def checkpoint(ctx: StageContext, base: Model, spec: ModelSpec, name: str) -> Model:
    """A fine-tune, run as its base model is."""
    pinned = {"id": ModelSpec(id=name).id, "revision": None}
    found = other_model(ctx, base, spec.model_copy(update=pinned))
    if not found.is_shaped_like(base):
        raise BadInput(f"The checkpoint {name} has another depth or width than {spec.id}.")
    return found
