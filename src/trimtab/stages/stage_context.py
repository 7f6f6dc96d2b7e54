"""What stages work with, and the decorator that makes a function a cached stage."""

import functools
import gc
import inspect
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from trimtab.core.answers import Answers
from trimtab.core.artifact import Artifact, Recipe, Reference
from trimtab.core.progress import Progress
from trimtab.core.store import Store
from trimtab.model.source import ModelSource, locate
from trimtab.model.spec import ModelSpec

A = TypeVar("A", bound=Artifact)
T = TypeVar("T")
P = ParamSpec("P")

Facts = dict[str, Any]


class NotBuilt(Exception):
    """A stage was asked only for its cached result, and has none."""


@dataclass
class StageContext:
    """The store, and the models of one run. Each model is fingerprinted once, and loaded only if it is needed."""

    store: Store
    progress: Progress = field(default_factory=Progress)
    origin: Facts = field(default_factory=dict)
    """Who is working, with what. Every new artifact records it."""
    admit: Callable[[], None] = lambda: None
    """Waits until the device is free for weights to be loaded."""
    may_build: bool = True
    _sources: dict[ModelSpec, ModelSource] = field(default_factory=dict)
    _loaded: dict[tuple[ModelSpec, Any], Any] = field(default_factory=dict)
    _with_weights: dict[ModelSpec, Any] = field(default_factory=dict)
    """For each model whose weights are in memory, the function that loaded them."""
    _calls: list[dict[Reference, Artifact]] = field(default_factory=list)

    @property
    def answers(self) -> Answers:
        return Answers(self.store.root.with_name("answers.sqlite"))

    def locate(self, spec: ModelSpec) -> ModelSource:
        if spec not in self._sources:
            self._sources[spec] = locate(spec)
        return self._sources[spec]

    def located(self, fingerprint: str) -> ModelSource:
        return next(source for source in self._sources.values() if source.fingerprint == fingerprint)

    def loaded(self, source: ModelSource, load: Callable[[ModelSource], T], *, weights: bool = True) -> T:
        """What `load` makes of a model, which is kept for the next call.

        A model's weights are in memory in one form at a time, so its untrained twin takes the trained model's place.
        """
        if (source.spec, load) not in self._loaded:
            if weights:
                self._release_weights(source.spec)
                self.admit()
            self._loaded[source.spec, load] = load(source)
            if weights:
                self._with_weights[source.spec] = load
        return self._loaded[source.spec, load]

    def _release_weights(self, spec: ModelSpec) -> None:
        if spec in self._with_weights:
            del self._loaded[spec, self._with_weights.pop(spec)]
            _free_memory()

    def unload(self) -> None:
        if self._loaded:
            self._loaded.clear()
            self._with_weights.clear()
            _free_memory()

    @contextmanager
    def building(self, allowed: bool) -> Iterator[None]:
        before, self.may_build = self.may_build, allowed
        try:
            yield
        finally:
            self.may_build = before

    @contextmanager
    def uncached(self) -> Iterator[None]:
        """Work in an empty store that is thrown away."""
        kept = self.store
        with tempfile.TemporaryDirectory() as scratch:
            self.store = Store(Path(scratch, "store"))
            try:
                yield
            finally:
                self.store = kept

    @contextmanager
    def tracing(self) -> Iterator[dict[Reference, Artifact]]:
        """Collect the artifacts that stages give meanwhile."""
        self._calls.append({})
        try:
            yield self._calls[-1]
        finally:
            self._calls.pop()

    def made(self, kind: type[A], recipe: Recipe, build: Callable[[Path], Facts]) -> A:
        def traced(folder: Path) -> tuple[Facts, Facts]:
            with self.tracing() as calls:
                facts = build(folder)
            called = [call.model_dump() for call in calls]
            return facts, {"calls": called, "model": _model_behind(recipe), "origin": self.origin}

        if (artifact := self.store.find(kind, recipe.place)) is None:
            if not self.may_build:
                raise NotBuilt(recipe.stage)
            artifact = self.store.make(kind, recipe, traced)
        if self._calls:
            self._calls[-1][artifact.reference] = artifact
        return artifact


def _free_memory() -> None:
    """A model's modules refer to one another, so only the garbage collector frees them."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def _model_behind(recipe: Recipe) -> Facts | None:
    own = [value.provenance for value in recipe.arguments.values() if isinstance(value, ModelSource)]
    return next(filter(None, [*own, *(artifact.record["model"] for artifact in recipe.inputs.values())]), None)


def stage(
    kind: type[A], version: int, *, cache: bool = False
) -> Callable[[Callable[Concatenate[StageContext, Path, P], Facts]], Callable[Concatenate[StageContext, P], A]]:
    """Turn `build(bench, folder, ...)`, which fills the folder and returns facts, into `stage(bench, ...) -> kind`.

    Every argument is part of the key, so a stage cannot depend on a setting that its key forgets. Raise `version`
    whenever the same arguments would give another result. `trimtab gc` may free a `cache`.
    """

    def decorate(
        build: Callable[Concatenate[StageContext, Path, P], Facts],
    ) -> Callable[Concatenate[StageContext, P], A]:
        signature = inspect.signature(build)

        @functools.wraps(build)
        def cached(ctx: StageContext, /, *args: P.args, **kwargs: P.kwargs) -> A:
            bound = signature.bind(ctx, None, *args, **kwargs)
            bound.apply_defaults()
            recipe = Recipe(build.__name__, version, dict(list(bound.arguments.items())[2:]), cache)
            return ctx.made(kind, recipe, lambda folder: build(ctx, folder, *args, **kwargs))

        return cached

    return decorate
