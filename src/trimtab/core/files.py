"""JSON records. Each carries a format version, and is written whole or not at all."""

import hashlib
import json
import math
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, SupportsFloat

from trimtab.core.errors import Damaged, Problem

FORMAT = 1

Record = dict[str, Any]

_SEAL, _END = b',\n "seal": ', b"\n}"
"""What starts the key `seal` in an encoded record, and what ends the record."""


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """A file to write, which takes the place of `path` once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes) -> None:
    with drafted(path) as draft:
        draft.write_bytes(content)


def _encoded(record: Record) -> bytes:
    return json.dumps({"format": FORMAT, **record}, indent=1, allow_nan=False, default=asdict).encode()


def _current(record: Record, name: object) -> Record:
    version = int(record.pop("format"))  # The file of a version in MLflow has it as a tag, which is text.
    if version > FORMAT:
        raise Problem(f"{name} has format {version}, and this trimtab reads up to {FORMAT}. Upgrade trimtab.")
    return record


def write_record(path: Path, record: Record) -> None:
    write_whole(path, _encoded(record))


def decoded(content: bytes, name: object) -> Record:
    return _current(json.loads(content), name)


def read_record(path: Path) -> Record:
    return decoded(path.read_bytes(), path)


def _with_seal(encoded: bytes) -> bytes:
    """An encoded record, with the hash of those bytes added as its last key."""
    return encoded.removesuffix(_END) + _SEAL + b'"%s"' % hashlib.sha256(encoded).hexdigest().encode() + _END


def sealed(record: Record) -> bytes:
    """A record that ends with its own hash, for those that no other record holds the hash of."""
    return _with_seal(_encoded(record))


def unsealed(content: bytes, name: object) -> Record:
    """The seal is checked on the bytes, since encoding a record again takes far longer than reading it."""
    encoded = content.rpartition(_SEAL)[0] + _END
    try:
        if _with_seal(encoded) == content:
            return decoded(encoded, name)
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise Damaged(f"{name} does not match its seal.")


def finite(value: SupportsFloat) -> float | None:
    """JSON has no NaN or infinity, so a figure that could not be measured is null."""
    return float(value) if math.isfinite(value) else None
