"""The content-addressed artifact store."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from trimtab.core.artifact import FACTS, RECORD, Artifact, Recipe, Reference, key_of
from trimtab.core.errors import Damaged
from trimtab.core.files import Record, sealed, write_record, write_whole
from trimtab.core.hashing import file_digest
from trimtab.core.leases import exclusive
from trimtab.core.storage import Storage
from trimtab.core.system_errors import explained

A = TypeVar("A", bound=Artifact)

DRAFTS = ".drafts"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def altered(storage: Storage, place: str, record: Record) -> list[str]:
    """The files of an artifact that are missing, or do not have the hash on record."""
    return [f"{place}/{name}" for name, sha in record["files"].items() if storage.digest(f"{place}/{name}") != sha]


@dataclass(frozen=True)
class Store:
    root: Path
    shared: Storage | None = None
    """Where the artifacts are, if not in `root`, which then holds copies of those that this machine has used."""

    @property
    def storage(self) -> Storage:
        return self.shared or Storage.at(self.root)

    def find(self, kind: type[A], place: str) -> A | None:
        """The artifact, unless it is missing or any of its files fails its hash."""
        try:
            record = self.storage.read(f"{place}/{RECORD}")
        except Damaged:
            return None
        if record and (not altered(Storage.at(self.root), place, record) or self._fetch(place, record)):
            return kind(self.root / place, record)
        return None

    def open(self, kind: type[A], reference: Reference) -> A:
        found = self.find(kind, reference.place)
        if found is None or found.identity != reference.content:
            raise Damaged(f"The artifact {reference.place} is missing or damaged. Run its study again.")
        return found

    def make(self, kind: type[A], recipe: Recipe, build: Callable[[Path], tuple[Record, Record]]) -> A:
        """`build` fills a folder, and returns its facts and what to add to its record. One rename publishes it."""
        with self._draft() as draft:
            facts, origin = build(draft)
            write_record(draft / FACTS, facts)
            record = recipe.description | {
                "inputs": {name: one.reference.model_dump() for name, one in recipe.inputs.items()},
                **origin,
                "created": now(),
                "files": {path.name: file_digest(path) for path in sorted(draft.iterdir())},
            }
            with exclusive(self.shared, f"publish-{key_of(record)}"):
                if found := self.find(
                    kind, recipe.place
                ):  # Another run was quicker, and others may build on its bytes.
                    return found
                self._upload(draft, recipe.place, record)
            self._publish(draft, recipe.place, record)
        if made := self.find(kind, recipe.place):
            return made
        raise Damaged(f"The artifact {recipe.place} was written, but does not read back the same.")

    @contextmanager
    def _draft(self) -> Iterator[Path]:
        with explained(self.root):
            (self.root / DRAFTS).mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.root / DRAFTS) as scratch:
                Path(scratch, "new").mkdir()
                yield Path(scratch, "new")

    def _upload(self, draft: Path, place: str, record: Record) -> None:
        """The record goes last, so that no other machine finds the artifact before all its files are there."""
        if self.shared:
            self.shared.system.makedirs(self.shared.path(place), exist_ok=True)
            for name in record["files"]:
                self.shared.system.put_file(str(draft / name), self.shared.path(f"{place}/{name}"))
            self.shared.write(f"{place}/{RECORD}", record)

    def _publish(self, draft: Path, place: str, record: Record) -> None:
        write_whole(draft / RECORD, sealed(record))
        folder = self.root / place
        folder.parent.mkdir(exist_ok=True)
        with FileLock(self.root / DRAFTS / "publish.lock"):
            if not self.shared and self.find(Artifact, place):
                return
            if folder.exists():
                shutil.move(folder, draft.with_name("old"))
            draft.rename(folder)

    def _fetch(self, place: str, record: Record) -> bool:
        if not self.shared:
            return False
        with self._draft() as draft:
            for name, sha in record["files"].items():
                try:
                    with self.shared.open(f"{place}/{name}") as source, (draft / Path(name).name).open("wb") as copy:
                        shutil.copyfileobj(source, copy, 2**22)
                except FileNotFoundError:
                    return False
                if file_digest(draft / Path(name).name) != sha:
                    return False
            self._publish(draft, place, record)
        return True
