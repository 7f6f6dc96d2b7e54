"""The content-addressed artifact store.

An artifact is a folder `<stage>/<key>/` of files, with a `record.json` that lists their hashes and the recipe that made
them. The key hashes the recipe. A recipe names its inputs by *content*, so a stage that is rerun to the same result
leaves everything after it cached.
"""

import json
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from trimtab import __version__
from trimtab.core.files import read_record, write_record
from trimtab.core.hashing import canonical, digest, file_digest

RECORD = "record.json"
FACTS = "facts.json"


@dataclass(frozen=True)
class Artifact:
    folder: Path
    files: Mapping[str, str]
    """SHA-256 by file name."""

    @property
    def stage(self) -> str:
        return self.folder.parent.name

    @property
    def key(self) -> str:
        return self.folder.name

    @property
    def identity(self) -> str:
        """The hash of the content."""
        return digest(dict(self.files))

    @cached_property
    def facts(self) -> dict[str, Any]:
        """What the stage found, apart from its tables and tensors."""
        return read_record(self.folder / FACTS)


A = TypeVar("A", bound=Artifact)


@dataclass(frozen=True)
class Recipe:
    stage: str
    version: int
    arguments: Mapping[str, Any]
    """Input artifacts and settings, by name."""

    @cached_property
    def key(self) -> str:
        return digest([self.stage, self.version, dict(self.arguments)])[:32]

    def describe(self) -> dict[str, Any]:
        inputs = {name: value for name, value in self.arguments.items() if isinstance(value, Artifact)}
        settings = {name: value for name, value in self.arguments.items() if name not in inputs}
        return {
            "stage": self.stage,
            "version": self.version,
            "inputs": {name: {"stage": a.stage, "key": a.key, "content": a.identity} for name, a in inputs.items()},
            "settings": json.loads(canonical(settings)),
        }


@dataclass(frozen=True)
class Store:
    root: Path

    def find(self, kind: type[A], recipe: Recipe) -> A | None:
        """The artifact, unless it is missing or any of its files fails its hash."""
        folder = self.root / recipe.stage / recipe.key
        try:
            files = read_record(folder / RECORD)["files"]
            intact = FACTS in files and all(file_digest(folder / name) == sha for name, sha in files.items())
        except (FileNotFoundError, ValueError, KeyError):
            return None
        return kind(folder, files) if intact else None

    def make(self, kind: type[A], recipe: Recipe, build: Callable[[Path], dict[str, Any]]) -> A:
        """Have `build` fill a folder and return its facts, then publish the folder in one rename."""
        drafts = self.root / ".drafts"
        drafts.mkdir(parents=True, exist_ok=True)
        with FileLock(drafts / f"{recipe.key}.lock"):
            if found := self.find(kind, recipe):  # Another run held the lock and made it.
                return found
            with tempfile.TemporaryDirectory(dir=drafts, prefix=f"{recipe.key}.") as scratch:
                draft = Path(scratch, "artifact")
                draft.mkdir()
                write_record(draft / FACTS, build(draft))
                files = {path.name: file_digest(path) for path in sorted(draft.iterdir())}
                made = {"created": datetime.now(UTC).isoformat(timespec="seconds"), "trimtab": __version__}
                write_record(draft / RECORD, {**recipe.describe(), **made, "files": files})
                folder = self.root / recipe.stage / recipe.key
                folder.parent.mkdir(exist_ok=True)
                if folder.exists():  # It is damaged, or `find` would have returned it.
                    shutil.rmtree(folder)
                draft.rename(folder)
        return kind(folder, files)
