"""What a home's studies have found, and how their directions relate."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np

from trimtab.audit.history import artifact_of
from trimtab.core.edit import Direction
from trimtab.core.errors import BadInput, Damaged
from trimtab.core.files import Record
from trimtab.model.source import fingerprint_of
from trimtab.report.writing import Report
from trimtab.resources.home import Home
from trimtab.resources.pages import up_to_date
from trimtab.resources.results import directions_of, report_of
from trimtab.study.loading import bundled_studies


def _page(home: Home, report: Report) -> Path:
    try:
        return up_to_date(home, report).page
    except OSError:  # A home that cannot be written to can still be listed.
        return report.page


@dataclass(frozen=True)
class Standing:
    """Where a study stands: its latest result, its approval and its latest night."""

    report: Report
    time: str
    approval: Record | None
    accepted: Report
    """The result that nights evaluate: the approved one, or with none the latest."""
    night: Record | None


def standing_of(home: Home, name: str) -> Standing | None:
    """None for a study that has no result."""
    history = home.history(name)
    latest = history.latest
    if not latest:
        return None
    report = home.store.open(Report, artifact_of(latest))
    approval = history.approved
    accepted = home.store.open(Report, artifact_of(approval)) if approval else report
    return Standing(report, latest["time"], approval, accepted, history.latest_night(accepted))


def _listed(home: Home, name: str) -> Record:
    try:
        standing = standing_of(home, name)
        if standing is None:
            return {"verdict": None}
        report, approval, night = standing.report, standing.approval, standing.night
        return {
            "verdict": report.result.outcome,
            "rules": report.rules,
            "sections": list(report.content["sections"]),
            "model": report.content["about"]["model"],
            "adapter": report.content["about"].get("adapter"),
            "time": standing.time,
            "report": str(_page(home, report)),
            "approved": approval and approval["direction"],
            "approved_rules": approval and standing.accepted.rules,
            "night_passed": night and night["passed"],
        }
    except Damaged:
        return {"verdict": "damaged"}


def known_studies(home: Home) -> dict[str, str]:
    """The file of each study that has been run or is bundled, in the order of their names."""
    known = home.studies()
    known |= {name: name for name in bundled_studies() if name not in known.values() and name not in known}
    return dict(sorted(known.items()))


def list_studies(home: Home) -> list[Record]:
    return [{"study": name, "file": file} | _listed(home, name) for name, file in known_studies(home).items()]


def _cosine(one: Direction, other: Direction | None) -> float | None:
    alike = other and (one.site, one.vector.shape) == (other.site, other.vector.shape)
    return float(np.vdot(one.unit, other.unit)) if other and alike else None


@dataclass(frozen=True)
class _Side:
    """One of the results that are compared."""

    name: str
    model: Record
    chosen: Direction
    candidates: list[Direction]

    @classmethod
    def of(cls, home: Home, target: str) -> "_Side":
        report = report_of(home, target)
        name = target if target.startswith("models:/") else report.result.study
        return cls(name, report.content["model"], *directions_of(home, report, target))

    def at_layer(self, layer: int) -> Direction | None:
        """Its direction at another layer, read at the same position as the chosen one."""
        wanted = (layer, self.chosen.position)
        return next((one for one in (self.chosen, *self.candidates) if (one.layer, one.position) == wanted), None)


def _pair(one: _Side, other: _Side) -> Record:
    same_model = fingerprint_of(one.model["files"]) == fingerprint_of(other.model["files"])
    return {
        "studies": [one.name, other.name],
        "layers": [one.chosen.layer, other.chosen.layer],
        "same_model": same_model,
        "cosine": _cosine(one.chosen, other.chosen) if same_model else None,
        "cosine_at_one_layer": _cosine(one.chosen, other.at_layer(one.chosen.layer)) if same_model else None,
        "chance": (one.chosen.vector.shape[-1] if "recorded" in one.model else one.model["width"]) ** -0.5,
    }


def compare(home: Home, targets: Sequence[str]) -> Record:
    """The cosine between each two results' directions: at their own layers, and with both at the first one's layer.

    Layers share the residual stream's coordinates, but a concept's direction turns with depth, so both are given.
    """
    if len(targets) < 2:
        raise BadInput("Give two studies or more to compare.")
    sides = [_Side.of(home, target) for target in targets]
    return {"pairs": [_pair(one, other) for one, other in combinations(sides, 2)]}
