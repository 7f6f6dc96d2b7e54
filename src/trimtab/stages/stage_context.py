"""What a stage works with: the store, the run's models, and the held-out log."""

import copy
import gc
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from trimtab.core.answers import Answers
from trimtab.core.artifact import Artifact, Evaluation, Exposure, Recipe, Reference, Tested
from trimtab.core.files import Record
from trimtab.core.ledger import Ledger
from trimtab.core.progress import Progress
from trimtab.core.result import Result
from trimtab.core.store import Store
from trimtab.model.locating import locate
from trimtab.model.remembered_hashes import RememberedHashes
from trimtab.model.source import ModelSource
from trimtab.model.spec import ModelSpec
from trimtab.stages.heldout_log import HeldoutLog

A = TypeVar("A", bound=Artifact)
T = TypeVar("T")


class NotBuilt(Exception):
    """A stage was asked only for its cached result, and has none."""


class RunJob(Protocol):
    def __call__(self, job: Callable[[], T], /) -> T: ...


@dataclass
class StageContext:
    """The store, and the models of one run. Each model is fingerprinted once, and loaded only if it is needed."""

    store: Store
    progress: Progress = field(default_factory=Progress)
    origin: Record = field(default_factory=dict)
    """Who is working, with what. Every new artifact records it."""
    admit: Callable[[], None] = lambda: None
    """Waits until the device is free for weights to be loaded."""
    in_cluster: bool = False
    study: str = "unnamed"
    """The name that the held-out log gives."""
    as_logged: Callable[[Tested], Tested] = lambda tested: tested
    """Gives what the held-out log knows a choice as. A choice that is retested on another model is a new try."""
    may_build: bool = True
    exposures: Sequence[Exposure] = ()
    """The held-out rows behind whatever is being worked on. A stage that is called meanwhile descends from them."""
    evaluations: list[Evaluation] = field(default_factory=list)
    """The evaluations on held-out rows that this study's stages have asked for, cached or not."""
    in_main_thread: RunJob = lambda job: job()
    """Runs a job and gives its result. A stage that is `overlapped` must run the model through it."""
    _sources: dict[ModelSpec, ModelSource] = field(default_factory=dict)
    _loaded: dict[tuple[ModelSpec, Any], Any] = field(default_factory=dict)
    _with_weights: dict[ModelSpec, Any] = field(default_factory=dict)
    """For each model whose weights are in memory, the function that loaded them."""
    _calls: list[dict[Reference, Artifact]] = field(default_factory=list)

    def for_study(self, name: str) -> Self:
        """A context for one study, which shares its store and its loaded models with this one."""
        own = copy.copy(self)
        own.study, own.evaluations = name, []
        return own

    def for_thread(self, in_main_thread: RunJob) -> Self:
        """A context for a stage that another thread calls. This one must `trace` the artifact that comes of it."""
        own = copy.copy(self)
        own.in_main_thread, own._calls = in_main_thread, []
        return own

    @property
    def heldout_log(self) -> HeldoutLog:
        return HeldoutLog(Ledger(self.store.storage))

    @property
    def answers(self) -> Answers:
        return Answers(self.store.root.with_name("answers.sqlite"))

    def locate(self, spec: ModelSpec) -> ModelSource:
        if spec not in self._sources:
            remembered = RememberedHashes(self.store.root.with_name("hashes"))
            self._sources[spec] = locate(spec, hash_of=remembered.of)
        return self._sources[spec]

    def add_source(self, source: ModelSource) -> None:
        """Make known a model whose files are hashed already, such as one with an adapter from the store."""
        self._sources.pop(source.spec, None)
        self._sources[source.spec] = source

    def located(self, fingerprint: str) -> ModelSource:
        """A model's files. An adapter from the store is taken where it was added last, since a store may be gone."""
        sources = list(self._sources.values())
        with_adapters = [source for source in reversed(sources) if source.adapter_folder]
        return next(source for source in [*with_adapters, *sources] if source.fingerprint == fingerprint)

    def loaded(self, source: ModelSource, load: Callable[[ModelSource], T], *, weights: bool = True) -> T:
        """What `load` makes of a model, which is kept for the next call.

        A model's weights are in memory in one form at a time, so its untrained twin takes the trained model's place.
        """
        if (source.spec, load) not in self._loaded:
            self.in_main_thread(partial(self._load, source, load, weights))
        return self._loaded[source.spec, load]

    def _load(self, source: ModelSource, load: Callable[[ModelSource], Any], weights: bool) -> None:
        if (source.spec, load) in self._loaded:  # Another thread asked first.
            return
        if weights:
            self._release_weights(source.spec)
            self.admit()
        self._loaded[source.spec, load] = load(source)
        if weights:
            self._with_weights[source.spec] = load

    def _release_weights(self, spec: ModelSpec) -> None:
        if spec in self._with_weights:
            del self._loaded[spec, self._with_weights.pop(spec)]
            _free_memory()

    def unload(self) -> None:
        self._loaded.clear()
        if self._with_weights:
            self._with_weights.clear()
            _free_memory()

    @contextmanager
    def exposed_to(self, exposures: Sequence[Exposure]) -> Iterator[None]:
        before, self.exposures = self.exposures, exposures
        try:
            yield
        finally:
            self.exposures = before

    @contextmanager
    def building(self, allowed: bool) -> Iterator[None]:
        """Say whether a stage with no cached result may be run. If it may not, it raises NotBuilt."""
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

    def trace(self, artifact: Artifact) -> None:
        """Add an artifact to those that are being collected."""
        if self._calls:
            self._calls[-1][artifact.reference] = artifact

    def made(self, kind: type[A], recipe: Recipe, build: Callable[[Path], Result], about: Record) -> A:
        """The artifact of a recipe, from the store or else newly built. `about` is added to a new one's record."""

        def traced(folder: Path) -> tuple[Record, Record]:
            with self.tracing() as calls:
                result = build(folder)
            called = [call.model_dump() for call in calls]
            return result.to_json(), about | {"calls": called, "model": _model_behind(recipe), "origin": self.origin}

        if (artifact := self.store.find(kind, recipe.place)) is None:
            if not self.may_build:
                raise NotBuilt(recipe.stage)
            artifact = self.store.make(kind, recipe, traced)
        self.trace(artifact)
        return artifact


def _free_memory() -> None:
    """A model's modules refer to one another, so only the garbage collector frees them."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def _model_behind(recipe: Recipe) -> Record | None:
    """What a record says of the model that its artifact was made with, if any was."""
    own = [value.provenance for value in recipe.arguments.values() if isinstance(value, ModelSource)]
    inherited = [artifact.record["model"] for artifact in recipe.inputs.values()]
    return next(filter(None, [*own, *inherited]), None)
