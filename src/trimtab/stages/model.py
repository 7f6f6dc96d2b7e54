"""The model as an artifact: what it is, and how it will be run here."""

import os
import platform
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trimtab.core.artifact import Artifact
from trimtab.engine.families import family_of
from trimtab.engine.source import ModelSource
from trimtab.engine.tokens import Encoder
from trimtab.stages.bench import Bench, Facts, stage

if TYPE_CHECKING:
    from trimtab.engine.engine import Engine


class Model(Artifact):
    """Its content names the weights and the precision, not their location, so a moved model keeps its caches."""

    @property
    def depth(self) -> int:
        return self.facts["depth"]

    def _source(self, bench: Bench) -> ModelSource:
        source = bench.located(self.facts["fingerprint"])
        pinned = {name: self.facts[name] for name in ("dtype", "device", "system", "trust_remote_code")}
        return replace(source, spec=source.spec.model_copy(update=pinned))

    def encoder(self, bench: Bench) -> Encoder:
        from trimtab.engine.loading import load_encoder

        return bench.loaded(self._source(bench), load_encoder, weights=False)

    def engine(self, bench: Bench, *, untrained: bool = False) -> "Engine":
        from trimtab.engine.engine import Engine

        engine = bench.loaded(self._source(bench), Engine.untrained if untrained else Engine.load)
        engine.meter = bench.meter
        return engine


def this_machine() -> list[Any]:
    """Enough to tell that `auto` may mean another device or precision than last time, without importing torch."""
    cards = sorted(path.name for path in Path("/dev").glob("nvidia[0-9]*"))
    return [platform.node(), platform.machine(), os.environ.get("CUDA_VISIBLE_DEVICES"), cards]


@stage(Model, version=1)
def model(bench: Bench, folder: Path, source: ModelSource, machine: list[Any]) -> Facts:
    family = source.config.get("model_type", "")
    generates = not family_of(family).masked_head

    from trimtab.engine.loading import choose_device, choose_dtype, load_config, load_tokenizer

    config, device = load_config(source), choose_device(source.spec)
    return {
        **source.identity,
        "files": source.files,
        "family": family,
        "generates": generates,
        "depth": config.num_hidden_layers,
        "width": config.hidden_size,
        "context": config.max_position_embeddings,
        "device": str(device),
        "dtype": str(choose_dtype(source.spec, device)).removeprefix("torch."),
        "chat_template": Encoder(load_tokenizer(source)).has_template,
    }
