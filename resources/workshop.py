"""The Dagster resource that a run's assets share, so that each model loads once."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import dagster as dg

from trimtab.core.progress import Listener
from trimtab.resources.home import Home
from trimtab.resources.registry import Registry
from trimtab.stages.bench import Bench

T = TypeVar("T")


@dataclass
class Workshop:
    home: Home
    bench: Bench
    registry: Registry
    watcher: Listener | None = None
    """Shows progress in a terminal. The run's log gets it either way."""
    _kept: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def at(cls, home: Home, watcher: Listener | None = None) -> "Workshop":
        return cls(home, Bench(home.store), Registry(home), watcher)

    def kept(self, name: str, make: Callable[[], T]) -> T:
        """One value per name for the length of the run."""
        if name not in self._kept:
            self._kept[name] = make()
        return self._kept[name]


@dg.resource(description="The artifact store, the models and the MLflow registry of TRIMTAB_HOME.")
def workshop_resource() -> Workshop:
    return Workshop.at(Home.from_environment())
