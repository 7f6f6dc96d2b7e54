"""What stages work with, and the decorator that makes a function a cached stage."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from trimtab.core.answers import Answers
from trimtab.core.progress import Meter
from trimtab.core.store import Artifact, Recipe, Store
from trimtab.engine.source import ModelSource, locate
from trimtab.engine.spec import ModelSpec

A = TypeVar("A", bound=Artifact)
T = TypeVar("T")
P = ParamSpec("P")


class NotBuilt(Exception):
    """A stage was asked only for its cached result, and has none."""


@dataclass
class Bench:
    """The store, and the models of one run. Each model is fingerprinted once, and loaded only if it is needed."""

    store: Store
    meter: Meter = field(default_factory=Meter)
    may_build: bool = True
    _sources: dict[ModelSpec, ModelSource] = field(default_factory=dict)
    _loaded: dict[tuple[ModelSpec, Any], Any] = field(default_factory=dict)

    @property
    def answers(self) -> Answers:
        return Answers(self.store.root / "answers.sqlite")

    def locate(self, spec: ModelSpec) -> ModelSource:
        if spec not in self._sources:
            self._sources[spec] = locate(spec)
        return self._sources[spec]

    def located(self, fingerprint: str) -> ModelSource:
        return next(source for source in self._sources.values() if source.fingerprint == fingerprint)

    def loaded(self, source: ModelSource, load: Callable[[ModelSource], T]) -> T:
        if (source.spec, load) not in self._loaded:
            self._loaded[source.spec, load] = load(source)
        return self._loaded[source.spec, load]

    @contextmanager
    def building(self, allowed: bool) -> Iterator[None]:
        before, self.may_build = self.may_build, allowed
        try:
            yield
        finally:
            self.may_build = before


Facts = dict[str, Any]


def stage(
    kind: type[A], version: int
) -> Callable[[Callable[Concatenate[Bench, Path, P], Facts]], Callable[Concatenate[Bench, P], A]]:
    """Turn `build(bench, folder, ...)`, which fills the folder and returns facts, into `stage(bench, ...) -> kind`.

    Every argument is part of the key, so a stage cannot depend on a setting that its key forgets. Raise `version`
    whenever the same arguments would give another result.
    """

    def decorate(build: Callable[Concatenate[Bench, Path, P], Facts]) -> Callable[Concatenate[Bench, P], A]:
        signature = inspect.signature(build)

        @functools.wraps(build)
        def cached(bench: Bench, /, *args: P.args, **kwargs: P.kwargs) -> A:
            bound = signature.bind(bench, None, *args, **kwargs)
            bound.apply_defaults()
            recipe = Recipe(build.__name__, version, dict(list(bound.arguments.items())[2:]))
            if found := bench.store.find(kind, recipe):
                return found
            if not bench.may_build:
                raise NotBuilt(recipe.stage)
            return bench.store.make(kind, recipe, lambda folder: build(bench, folder, *args, **kwargs))

        return cached

    return decorate
