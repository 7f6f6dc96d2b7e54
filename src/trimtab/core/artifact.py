"""Artifacts, and the recipes that name them.

An artifact is a folder `<stage>/<key>/` of files, with a `record.json` that lists their hashes and the recipe that made
them. The key hashes the recipe. A recipe names its inputs by *content*, so a stage that is rerun to the same result
leaves everything after it cached.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import Field

from trimtab.core.files import Record, read_record
from trimtab.core.hashing import canonical, digest
from trimtab.core.spec import Spec

RECORD = "record.json"
FACTS = "facts.json"


class Reference(Spec):
    """Where an artifact is, and what it must hold."""

    stage: str = Field(pattern=r"^\w+$")
    key: str = Field(pattern=r"^[0-9a-f]{32}$")
    content: str
    cache: bool = False
    """It can be freed, since nothing that it holds is evidence."""

    @classmethod
    def to(cls, record: Record) -> "Reference":
        return cls(stage=record["stage"], key=key_of(record), content=digest(record["files"]), cache=record["cache"])

    @property
    def place(self) -> str:
        return f"{self.stage}/{self.key}"


def key_of(record: Record) -> str:
    return digest([record["stage"], record["version"], record["arguments"]])[:32]


def sources_of(record: Record) -> list[Reference]:
    """Its inputs, and the cached calls that its stage made."""
    return [Reference(**one) for one in (*record["inputs"].values(), *record["calls"])]


@dataclass(frozen=True)
class Artifact:
    folder: Path
    record: Record

    @property
    def files(self) -> Mapping[str, str]:
        """SHA-256 by file name."""
        return self.record["files"]

    @property
    def key(self) -> str:
        return self.folder.name

    @property
    def identity(self) -> str:
        """The hash of the content."""
        return digest(self.files)

    @property
    def reference(self) -> Reference:
        return Reference.to(self.record)

    @cached_property
    def facts(self) -> dict[str, Any]:
        """What the stage found, apart from its tables and tensors."""
        return read_record(self.folder / FACTS)


@dataclass(frozen=True)
class Recipe:
    stage: str
    version: int
    arguments: Mapping[str, Any]
    """Settings and input artifacts, by name. An argument may also be a list or a dict of artifacts."""
    cache: bool = False

    @cached_property
    def inputs(self) -> dict[str, Artifact]:
        found = dict(self.arguments)
        for name, value in self.arguments.items():
            parts = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
            found |= {f"{name}.{part}": item for part, item in parts}
        return {name: value for name, value in found.items() if isinstance(value, Artifact)}

    @cached_property
    def description(self) -> Record:
        arguments = json.loads(canonical(dict(self.arguments)))
        return {"stage": self.stage, "version": self.version, "cache": self.cache, "arguments": arguments}

    @property
    def place(self) -> str:
        return f"{self.stage}/{key_of(self.description)}"
