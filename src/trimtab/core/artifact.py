"""Artifacts, and the recipes that name them.

An artifact is a folder `<stage>/<key>/` of files, with a `record.json` that lists their hashes and the recipe that made
them. The key hashes the recipe. A recipe names its inputs by *content*, so a stage that is rerun to the same result
leaves everything after it cached.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar, cast, get_type_hints

from pydantic import Field

from trimtab.core.files import Record, read_record
from trimtab.core.hashing import canonical, digest
from trimtab.core.result import Result
from trimtab.core.spec import Spec

R = TypeVar("R", bound=Result)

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
class Tested:
    """What an evaluation on held-out rows puts to the test. The held-out log counts the distinct ones."""

    what: str
    """A noun for reports, such as `edit` or `probe`. Only things of one sort are counted together."""
    identity: str
    """A hash that is the same whenever the very same thing is evaluated again."""
    layer: int | None = None
    strength: float | None = None
    texts: Sequence[str] | None = None
    """The held-out prompts that are used, where those are fewer than all that the stage is given."""


Draw = Mapping[str, int]
"""The seed and the number of an evaluation's random controls, by the name of each setting."""


@dataclass(frozen=True, eq=False)
class Evaluation:
    """One choice with one draw of its controls, evaluated on some held-out prompts or statements."""

    tested: Tested
    texts: Collection[str]
    draw: Draw

    @property
    def choice(self) -> str:
        """What the held-out log knows the choice by."""
        return self.tested.identity[:32]


@dataclass(frozen=True)
class Exposure:
    """A set of held-out rows that an artifact descends from."""

    rows: "Artifact"
    logged: tuple[Evaluation, ...] = ()
    """What has been logged as tested on these rows, on the way to the artifact."""
    evaluated: bool = False
    """Whether an `evaluate` stage lies on that way."""


class _StoredResult:
    """Reads an artifact's `facts.json` as its class's result type, the first time that it is asked for."""

    def __get__(self, artifact: "Artifact | None", owner: type["Artifact"]) -> Any:
        if artifact is None:
            return self
        artifact.__dict__["result"] = owner.result_type().from_json(artifact.facts)
        return artifact.__dict__["result"]


class Artifact(Generic[R]):
    """A stage's stored output: a folder of files, and a typed `result`.

    `Artifact[SomeResult]` is enough for most stages. A subclass adds methods that read the folder's other files, and
    names its result type by annotating `result` again.
    """

    result: R = cast(Any, _StoredResult())

    holds_heldout_rows: ClassVar[bool] = False
    """Whether held-out rows are among its rows. No stage may fit on such an artifact, or on one made from it."""
    leaves_out_heldout_rows: ClassVar[bool] = False
    """Whether it is cut from a data set in such a way that no held-out row is left."""

    def __init__(self, folder: Path, record: Record) -> None:
        self.folder, self.record = folder, record
        self.exposures: tuple[Exposure, ...] = (Exposure(self),) if self.holds_heldout_rows else ()
        """The held-out rows that it descends from. The stage that gives the artifact fills this in."""

    @classmethod
    @cache
    def result_type(cls) -> type[Result]:
        declared = get_type_hints(cls)["result"]
        return declared if isinstance(declared, type) else Result

    @staticmethod
    @cache
    def holding(result_type: type[Result]) -> type["Artifact"]:
        """The class of artifacts that have this result, and no methods of their own."""
        return type(f"Artifact[{result_type.__name__}]", (Artifact,), {"__annotations__": {"result": result_type}})

    @property
    def files(self) -> Mapping[str, str]:
        """SHA-256 by file name."""
        return self.record["files"]

    @property
    def key(self) -> str:
        return self.folder.name

    @cached_property
    def identity(self) -> str:
        """The hash of the content."""
        return digest(self.files)

    @cached_property
    def reference(self) -> Reference:
        return Reference.to(self.record)

    @cached_property
    def facts(self) -> Record:
        """The result as it is stored, for reports and the ledger. Code reads `result`."""
        return read_record(self.folder / FACTS)

    def as_tested(self) -> Tested | None:
        """How the held-out log names this artifact, if it is a fit and is evaluated. None is for a mere control."""
        return Tested(self.record["stage"].replace("_", " "), self.identity)


@dataclass(frozen=True)
class Recipe:
    stage: str
    version: str
    """The hash of the stage's code."""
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

    @cached_property
    def place(self) -> str:
        return f"{self.stage}/{key_of(self.description)}"
