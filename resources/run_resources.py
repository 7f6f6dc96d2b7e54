"""What the steps of one run share, so that each model loads once, and the locks that show the run is alive."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from filelock import Timeout

from trimtab.core.errors import Problem
from trimtab.core.hashing import digest
from trimtab.core.leases import leased, leased_without
from trimtab.core.progress import Listener
from trimtab.resources.home import Home
from trimtab.resources.origin import origin
from trimtab.resources.registry import ModelRegistry
from trimtab.stages.stage_context import StageContext
from trimtab.stages.weightless import WeightlessContext

T = TypeVar("T")

_RUN = "run-"
_RUN_LEASE = "run"
_GC_LEASE = "gc"
_WAITING = "Waiting for another run to free the device"


def running(home: Home) -> AbstractContextManager[object]:
    """Keep `trimtab gc` on other machines from deleting anything. It first waits for one that is deleting."""
    shared = home.store.shared
    return leased_without(shared, _RUN_LEASE, rival=_GC_LEASE) if shared else nullcontext()


@dataclass
class RunResources:
    """What a step gets from the Dagster resource `trimtab`."""

    home: Home
    ctx: StageContext
    registry: ModelRegistry
    watcher: Listener | None = None
    """Shows progress in a terminal. A call with a total of 0 names a step, and any other tells of a loop in it."""
    overrides: Sequence[str] = ()
    """The settings that this run gives in place of the study file's, each as KEY=VALUE."""
    warn: Callable[[str], None] | None = None
    """Shows a warning in a terminal. The run's log gets it either way."""
    _kept: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def at(cls, home: Home, watcher: Listener | None = None, run_id: str | None = None) -> "RunResources":
        """Resources that hold no lock, for work that loads no model."""
        in_cluster = home.settings.celery is not None
        ctx = StageContext(home.store, origin=origin() | {"dagster_run": run_id}, in_cluster=in_cluster)
        return cls(home, ctx, ModelRegistry(home), watcher)

    @classmethod
    def without_weights(cls, home: Home) -> "RunResources":
        """Resources for which a model is its configuration and its tokenizer."""
        resources = cls.at(home)
        resources.ctx = WeightlessContext(resources.ctx.store, origin=resources.ctx.origin)
        return resources

    @classmethod
    @contextmanager
    def open(cls, home: Home, run_id: str, watcher: Listener | None = None) -> Iterator["RunResources"]:
        """Resources for one run. They hold a lock that shows the run is alive, and once a model loads, the device."""
        resources = cls.at(home, watcher, run_id)
        alive = home.lock(f"{_RUN}{run_id}.{os.getpid()}")
        device = home.lock(f"gpu-{digest(os.environ.get('CUDA_VISIBLE_DEVICES'))[:8]}")

        def admit() -> None:
            has_waited = False
            while not device.is_locked:
                try:
                    held.enter_context(device.acquire(timeout=1))
                except Timeout:
                    has_waited = True
                    resources.ctx.progress.tell(_WAITING, 0, 1)
            if has_waited:
                resources.ctx.progress.tell(_WAITING, 1, 1)

        with ExitStack() as held:
            with home.lock("gc"):
                held.enter_context(alive)
            held.callback(Path(alive.lock_file).unlink, missing_ok=True)
            held.enter_context(running(home))
            resources.ctx.admit = admit
            try:
                yield resources
            finally:
                resources.ctx.unload()

    def begin_step(self, name: str) -> None:
        """Tell the watcher what the run does next, in words for a person."""
        if self.watcher:
            self.watcher(name, 0, 0)

    def kept(self, name: str, make: Callable[[], T]) -> T:
        """One value per name for the length of the run."""
        if name not in self._kept:
            self._kept[name] = make()
        return self._kept[name]


class Process(NamedTuple):
    """A process that began work on a run."""

    run_id: str
    alive: bool
    lock: Path


def unfinished_runs(home: Home) -> Iterator[Process]:
    """The processes on this machine that began work on a run and have not ended it. Call it under the `gc` lock."""
    for path in (home.root / "locks").glob(f"{_RUN}*.lock"):
        try:
            with home.lock(path.stem).acquire(timeout=0):
                alive = False
        except Timeout:
            alive = True
        yield Process(path.stem.removeprefix(_RUN).partition(".")[0], alive, path)


@contextmanager
def without_runs(home: Home) -> Iterator[None]:
    """A time in which no run works on the store, on this machine or another. It is refused if one does now."""
    with home.lock("gc"), ExitStack() as held:
        busy = any(process.alive for process in unfinished_runs(home))
        if shared := home.store.shared:
            lease = held.enter_context(leased(shared, _GC_LEASE))
            busy = busy or bool(lease.others(_RUN_LEASE))
        if busy:
            raise Problem("A run is in progress, and may be about to use these caches. Try again when it has ended.")
        yield
