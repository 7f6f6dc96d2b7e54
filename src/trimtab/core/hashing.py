"""SHA-256 of files and of values, the same in every process."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from pydantic import BaseModel

T = TypeVar("T")

_FEWEST_BYTES_AT_ONCE, _MOST_BYTES_AT_ONCE = 2**18, 2**24
_PARTS = 64
"""After each part, a thread that hashes waits behind any that runs Python code. So a large file has large parts."""
_ABSENT = object()


def _plain(value: Any) -> Any:
    identity = getattr(value, "identity", _ABSENT)  # `hasattr` would compute a property a second time.
    if identity is not _ABSENT:
        return identity
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if isinstance(value, np.ndarray):
        return [value.dtype.name, value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise TypeError(f"{type(value).__name__} has no stable form to hash")


def canonical(value: Any) -> str:
    """One JSON spelling per value. An object with an `identity` attribute is spelled as that."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), default=_plain)


def digest(value: Any) -> str:
    return hashlib.sha256(canonical(value).encode()).hexdigest()


@dataclasses.dataclass(frozen=True)
class Hashed(Generic[T]):
    """Keeps a bulky argument out of a record, which holds only its hash."""

    items: Sequence[T]

    @property
    def identity(self) -> str:
        return digest(list(self.items))


def file_digest(path: Path) -> str:
    sha256 = hashlib.sha256()
    part_size = min(max(path.stat().st_size // _PARTS, _FEWEST_BYTES_AT_ONCE), _MOST_BYTES_AT_ONCE)
    with path.open("rb") as file:
        while part := file.read(part_size):
            sha256.update(part)
    return sha256.hexdigest()
