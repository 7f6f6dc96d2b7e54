"""A report as the store holds it. It is where every other command starts from."""

from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ConfigDict, Field

from trimtab.core.artifact import FACTS, Artifact, Reference
from trimtab.core.files import Record, read_record
from trimtab.core.hashing import digest
from trimtab.core.result import Result
from trimtab.core.store import Store
from trimtab.stats.verdict import Criterion, Outcome

A = TypeVar("A", bound=Artifact)

PAGE, CONTENT = "report.html", "report.json"


class DataSummary(Result):
    fingerprint: str
    rows: dict[str, int]


class Try(Result):
    """One choice with one draw of its controls, which was evaluated on some of the study's held-out rows."""

    what: str
    draw: dict[str, int]
    verdicts: list[Outcome]
    """Empty if none is known. One try has several if it was judged again under other limits or rules."""


class StudyResult(Result):
    """What `trimtab run --json` prints. Each section's headline stands beside these fields, under the section's key."""

    model_config = ConfigDict(extra="allow")

    study: str
    outcome: Outcome = Field(alias="verdict")
    rules: str | None = None
    """The release whose rules gave the verdict. 0.1.0 and 0.2.0 did not store it, so read `StoredReport.rules`."""
    data: DataSummary
    tries: dict[str, int] = Field(default_factory=dict)
    """For each sort of thing that the study tested, the number of tries on its held-out rows, its own included."""
    tried: list[Try] = Field(default_factory=list)
    """Those tries, oldest first."""

    @property
    def headlines(self) -> dict[str, dict[str, Any]]:
        return self.model_extra or {}


class DirectionPlace(Result):
    """Where a section's direction is stored."""

    asset: str
    name: str
    among: str
    """The asset that holds the directions which it was chosen from."""


class Watched(Result):
    """The frozen choice that nights evaluate again."""

    identity: str
    strength: float | None = None


class Section(Result):
    """What a report records of one section, so that it can be used without knowing the section's kind."""

    outcome: Outcome = Field(alias="verdict")
    criteria: list[Criterion] = Field(alias="gates")
    remarks: list[str]
    summary: list[str]
    verdict_asset: str
    scores_asset: str
    direction: DirectionPlace | None
    watched: Watched | None
    mlflow_files: dict[str, str]
    metric_prefix: str
    adapter_asset: str | None = None


class StoredReport(Artifact):
    result: StudyResult

    @property
    def page(self) -> Path:
        return self.folder / PAGE

    @property
    def pages(self) -> list[Path]:
        """The files that people get: the page, its JSON, and the attachments."""
        return [self.folder / name for name in self.files if name != FACTS]

    @cached_property
    def content(self) -> Record:
        """All that the page is written from, as `report.json` has it."""
        return read_record(self.folder / CONTENT)

    @property
    def rules(self) -> str:
        """The release whose rules gave the verdict."""
        return self.result.rules or self.content["about"]["trimtab"]

    @cached_property
    def sections(self) -> dict[str, Section]:
        return {key: Section.from_json(section) for key, section in self.content["sections"].items()}

    def direction_of(self, section: str) -> str | None:
        """The MLflow URI of a section's direction, if the report has that section and it has a direction."""
        return self.result.headlines.get(section, {}).get("direction")

    @property
    def directions(self) -> list[str]:
        """The URI of each section's direction."""
        return list(filter(None, map(self.direction_of, self.sections)))

    @property
    def adapters(self) -> dict[str, str]:
        """By section, the URI of the adapter that it has trained."""
        return self.content["about"].get("adapters", {})

    @property
    def versions(self) -> list[str]:
        """The URIs of all that it has in MLflow's registry. The first is the one that promotion approves."""
        return [*self.adapters.values(), *self.directions]

    @property
    def first_watched(self) -> Watched | None:
        return next((section.watched for section in self.sections.values() if section.watched), None)

    @property
    def watched(self) -> str | None:
        """The hash that this result's nights go by. It is None if the result has nothing for a night to evaluate."""
        return self.first_watched.identity if self.first_watched else None

    @property
    def baseline(self) -> str:
        """The hash of the verdicts that nights compare with. Reports that share it share their nights."""
        verdicts = [self.reference_to(section.verdict_asset) for section in self.sections.values() if section.watched]
        return digest([verdict.content for verdict in verdicts if verdict])

    @property
    def model_name(self) -> str:
        """The folder or hub id of its model. If that has an adapter, this is the adapter's."""
        about = self.content["about"]
        return about.get("adapter") or about["model"]

    @property
    def is_a_retest(self) -> bool:
        return "retest" in self.assets

    @cached_property
    def assets(self) -> dict[str, Reference]:
        """Where the artifacts of the study's assets are, by the name of each asset."""
        inputs = self.record["inputs"].items()
        return {name.removeprefix("assets."): Reference(**one) for name, one in inputs if name.startswith("assets.")}

    def reference_to(self, asset: str) -> Reference | None:
        """Where the artifact of one of the study's assets is, or None if the study had no such asset."""
        return self.assets.get(asset)

    def asset(self, store: Store, kind: type[A], name: str) -> A:
        reference = self.reference_to(name)
        assert reference, name
        return store.open(kind, reference)
