"""What a home's studies have found, and how their directions relate."""

from collections.abc import Sequence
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


def _listed(home: Home, name: str) -> Record:
    history = home.history(name)
    try:
        if not (latest := history.latest):
            return {"verdict": None}
        report = home.store.open(Report, artifact_of(latest))
        approved = history.approved
        watched = home.store.open(Report, artifact_of(approved)) if approved else report
        night = history.latest_night(watched.watched) if watched.watched else None
        return {
            "verdict": report.result.outcome,
            "sections": list(report.content["sections"]),
            "model": report.content["about"]["model"],
            "time": latest["time"],
            "report": str(_page(home, report)),
            "approved": approved and approved["direction"],
            "night_passed": night and night["passed"],
        }
    except Damaged:
        return {"verdict": "damaged"}


def list_studies(home: Home) -> list[Record]:
    known = home.studies()
    known |= {name: name for name in bundled_studies() if name not in known.values() and name not in known}
    return [{"study": name, "file": file} | _listed(home, name) for name, file in sorted(known.items())]


def _cosine(one: Direction, other: Direction | None) -> float | None:
    alike = other and (one.site, one.vector.shape) == (other.site, other.vector.shape)
    return float(np.vdot(one.unit, other.unit)) if other and alike else None


def compare(home: Home, targets: Sequence[str]) -> Record:
    """Layers share the residual stream's coordinates, but a concept turns with depth, so both cosines are given."""
    if len(targets) < 2:
        raise BadInput("Give two studies or more to compare.")
    sides = []
    for target in targets:
        report = report_of(home, target)
        sides.append(
            (
                target if target.startswith("models:/") else report.result.study,
                report.content["model"],
                *directions_of(home, report, target),
            )
        )
    pairs = []
    for (name, model, one, _), (other_name, other_model, other, others) in combinations(sides, 2):
        same = fingerprint_of(model["files"]) == fingerprint_of(other_model["files"])
        beside = next(
            (found for found in (other, *others) if (found.layer, found.position) == (one.layer, other.position)), None
        )
        cosines = {"cosine": _cosine(one, other), "cosine_at_one_layer": _cosine(one, beside)}
        pair = {"studies": [name, other_name], "layers": [one.layer, other.layer], "same_model": same}
        pairs.append(pair | (cosines if same else dict.fromkeys(cosines)) | {"chance": model["width"] ** -0.5})
    return {"pairs": pairs}
