"""One study's entries in the ledger."""

from collections.abc import Sequence
from dataclasses import dataclass

from trimtab.core.artifact import Artifact, Reference
from trimtab.core.files import Record
from trimtab.core.hashing import digest
from trimtab.core.ledger import Ledger
from trimtab.core.store import now
from trimtab.evaluate.stored_report import StoredReport

RESULTS, NIGHTS, PROMOTIONS = "results", "nights", "promotions"


def artifact_of(entry: Record) -> Reference:
    return Reference(**entry["artifact"])


def stored(ledger: Ledger, study: str = "") -> list[Reference]:
    """Every artifact that the ledger vouches for, of one study or of all."""
    entries = [entry for kind in (RESULTS, NIGHTS, PROMOTIONS) for entry in ledger.entries(f"{kind}/{study}")]
    return list(dict.fromkeys(map(artifact_of, entries)))


def dependents(ledger: Ledger, names: set[str]) -> list[Record]:
    """The results that were made from a data set or model that goes by any of these names or hashes."""
    return [
        {key: entry[key] for key in ("study", "time", "directions", "artifact")} | {"as": roles}
        for entry in ledger.entries(RESULTS)
        if (roles := sorted({role for role, known in entry["sources"].items() if names.intersection(known)}))
    ]


def _is_about(night: Record, report: StoredReport) -> bool:
    if night["edit"] != report.watched:
        return False
    if "baseline" in night:
        return night["baseline"] == report.baseline
    return report.record["created"] <= night["time"]  # The first releases recorded only the choice.


@dataclass(frozen=True)
class History:
    ledger: Ledger
    study: str

    def _entry(self, artifact: Artifact, **rest: object) -> Record:
        return {"study": self.study, "artifact": artifact.reference.model_dump(), **rest}

    def add_result(self, artifact: Artifact, directions: Sequence[str], sources: dict[str, list[str]]) -> None:
        """`sources` gives, for each model and data set, its names and hashes."""
        name = f"{RESULTS}/{self.study}/{artifact.key}"
        held = self.ledger.intact(name) or {"sources": {}, "directions": []}
        for role, known in held["sources"].items():
            sources = sources | {role: sorted({*known, *sources.get(role, ())})}
        self.ledger.set(name, self._entry(artifact, directions=list(directions) or held["directions"], sources=sources))

    def results(self) -> list[Record]:
        return self.ledger.entries(f"{RESULTS}/{self.study}")

    @property
    def is_empty(self) -> bool:
        return not self.ledger.names(f"{RESULTS}/{self.study}")

    def sources_of(self, key: str) -> dict[str, list[str]]:
        """By key in the study, the names and hashes of each model and data set behind the result with this key."""
        return (self.ledger.get(f"{RESULTS}/{self.study}/{key}") or {}).get("sources", {})

    def set_latest(self, report: Artifact, files: str) -> None:
        """`files` is the hash of the study file and its data files."""
        self.ledger.set(f"latest/{self.study}", self._entry(report, files=files))

    @property
    def latest(self) -> Record | None:
        return self.ledger.get(f"latest/{self.study}")

    def _append(self, kind: str, entry: Record) -> None:
        self.ledger.add(f"{kind}/{self.study}/{now().replace(':', '')}", entry)

    def add_night(self, night: Artifact, accepted: StoredReport | None) -> None:
        """`accepted` is the result that the night evaluated, or None if that could not be opened."""
        self._append(NIGHTS, self._entry(night, **night.facts, baseline=accepted and accepted.baseline))

    def nights(self, report: StoredReport) -> list[Record]:
        """The nights that held a report's frozen choice to that report's figures, oldest first."""
        if not report.watched:
            return []
        return [night for night in self.ledger.entries(f"{NIGHTS}/{self.study}") if _is_about(night, report)]

    def latest_night(self, report: StoredReport) -> Record | None:
        return next(reversed(self.nights(report)), None)

    @property
    def last_night(self) -> Record | None:
        """The study's latest night, whichever result it was about."""
        return next(reversed(self.ledger.entries(f"{NIGHTS}/{self.study}")), None)

    def add_pages(self, report: Artifact, state: str, files: dict[str, str]) -> None:
        """Keep the hashes of one version of a report's up-to-date copy. `state` is the hash of what was added to it."""
        entry = self._entry(report, state=state, files=files)
        self.ledger.add(f"pages/{self.study}/{digest(entry)[:32]}", entry)

    def pages(self) -> list[Record]:
        return self.ledger.entries(f"pages/{self.study}")

    def add_promotion(self, approval: Record) -> None:
        """The entry keeps the approval's own time, which a signature may cover."""
        self._append(PROMOTIONS, approval)

    def promotions(self) -> list[Record]:
        return self.ledger.entries(f"{PROMOTIONS}/{self.study}")

    @property
    def was_promoted(self) -> bool:
        return bool(self.ledger.names(f"{PROMOTIONS}/{self.study}"))

    @property
    def approved(self) -> Record | None:
        return next(reversed(self.promotions()), None)

    @property
    def accepted(self) -> Record | None:
        """The result that nights watch: the approved one, or with none the latest."""
        return self.approved or self.latest
