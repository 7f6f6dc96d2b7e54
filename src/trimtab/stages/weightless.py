"""Work with models whose weights are never fetched, hashed or loaded."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from trimtab.model.locating import NotFetched, locate
from trimtab.model.source import ModelSource
from trimtab.model.spec import ModelSpec
from trimtab.stages.stage_context import StageContext

T = TypeVar("T")


class NeedsWeights(Exception):
    """Something asked for a model's weights where only its configuration and tokenizer may be used."""


@dataclass
class WeightlessContext(StageContext):
    """A bench on which a model is its configuration and its tokenizer.

    Such a model's fingerprint covers no weights, and a real model's always does. Every key that involves a model holds
    its fingerprint, so a run never finds what was stored here and takes it for its own model's.
    """

    _unavailable: dict[ModelSpec, NotFetched] = field(default_factory=dict)

    def locate(self, spec: ModelSpec) -> ModelSource:
        if spec in self._unavailable:  # Asking the hub again would only wait for another time-out.
            raise self._unavailable[spec]
        if spec not in self._sources:
            try:
                self._sources[spec] = locate(spec, weights=False)
            except NotFetched as error:
                self._unavailable[spec] = error
                raise
        return self._sources[spec]

    def loaded(self, source: ModelSource, load: Callable[[ModelSource], T], *, weights: bool = True) -> T:
        if weights:
            raise NeedsWeights(f"A scorer's own check needs the weights of {source.spec.id}, so it waits for the run.")
        return super().loaded(source, load, weights=False)
