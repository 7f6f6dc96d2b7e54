"""A folder at any fsspec URL."""

import hashlib
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from trimtab.core.errors import BadInput
from trimtab.core.files import Record, sealed, unsealed, write_whole


@dataclass(frozen=True)
class Storage:
    """A folder, on disk or in an object store. The names of its files are relative to it, with forward slashes."""

    system: Any
    root: str

    @classmethod
    def at(cls, url: str | Path) -> "Storage":
        if isinstance(url, Path):
            return cls(LocalFileSystem(), str(url))
        try:
            return cls(*fsspec.url_to_fs(url, use_listings_cache=False))  # Other machines write here too.
        except (ImportError, ValueError) as error:
            raise BadInput(f"The store's URL cannot be opened: {error}") from error

    def path(self, name: str) -> str:
        return f"{self.root}/{name}" if self.root else name

    def open(self, name: str) -> BufferedIOBase:
        return self.system.open(self.path(name), "rb")

    def read(self, name: str) -> Record | None:
        try:
            return unsealed(self.system.cat_file(self.path(name)), name)
        except (FileNotFoundError, KeyError):  # An archive raises KeyError.
            return None

    def write(self, name: str, record: Record) -> None:
        if isinstance(self.system, LocalFileSystem):
            write_whole(Path(self.path(name)), sealed(record))
        else:  # An object store shows nothing of a file until it has all of it.
            self.system.pipe_file(self.path(name), sealed(record))

    def digest(self, name: str) -> str | None:
        try:
            with self.open(name) as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        except (FileNotFoundError, KeyError):
            return None

    def sizes(self, folder: str = "") -> dict[str, int]:
        """The bytes in every file below a folder, by its name."""
        found = self.system.find(self.path(folder).rstrip("/"), detail=True)
        return {path.removeprefix(self.path("")): about["size"] for path, about in sorted(found.items())}

    def remove(self, folder: str) -> None:
        self.system.rm(self.path(folder), recursive=True)
