"""What an export format is."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from trimtab.core.edit import Edit
from trimtab.core.errors import BadInput
from trimtab.core.files import Record
from trimtab.core.spec import Registry
from trimtab.engine.source import ModelSource

Reloaded = Callable[[int], AbstractContextManager[Any]]
"""From a prompt's length to the model, edited for that prompt."""


@dataclass(frozen=True)
class Shipment:
    edit: Edit
    source: ModelSource
    about: Record
    """The verdict and the lineage."""
    signature: Mapping[str, np.ndarray]


class Exporter(Protocol):
    file: str | None
    """The one file that it writes, or None for a folder."""

    def obstacle(self, edit: Edit, source: ModelSource) -> str | None:
        """Why it cannot hold this edit of this model, if it cannot."""

    def write(self, folder: Path, shipment: Shipment) -> None: ...

    def reloaded(self, folder: Path, source: ModelSource) -> Reloaded:
        """The edited model, from the files alone, as their user would load it."""


EXPORTERS: Registry[type[Exporter]] = Registry("export format")


def not_everywhere(edit: Edit) -> str | None:
    """The obstacle for a format that treats every token of every prompt alike."""
    if edit.gate:
        return "it has a gate"
    if any(step.per_position for step in edit.steps):
        return "it has a vector for each position"
    return "it acts on some tokens only (`steer.scope`)" if any(s.scope != "all" for s in edit.steps) else None


def refuse_unless_held(name: str, edit: Edit, source: ModelSource) -> None:
    if obstacle := EXPORTERS[name]().obstacle(edit, source):
        able = [other for other, exporter in EXPORTERS.items() if not exporter().obstacle(edit, source)]
        raise BadInput(f"The format {name} cannot hold this edit, since {obstacle}. These can: {', '.join(able)}.")
