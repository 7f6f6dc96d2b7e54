"""JSON records on disk. Each carries a format version, and is written whole or not at all."""

import json
import math
import os
import uuid
from pathlib import Path
from typing import Any, SupportsFloat

from trimtab.core.errors import Problem

FORMAT = 1


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_record(path: Path, record: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format": FORMAT, **record}, indent=1, allow_nan=False))


def read_record(path: Path) -> dict[str, Any]:
    record: dict[str, Any] = json.loads(path.read_bytes())
    if (version := record.pop("format")) > FORMAT:
        raise Problem(f"{path} has format {version}, and this trimtab reads up to {FORMAT}. Upgrade trimtab.")
    return record


def finite(value: SupportsFloat) -> float | None:
    """JSON has no NaN or infinity, so a figure that could not be measured is null."""
    return float(value) if math.isfinite(value) else None
