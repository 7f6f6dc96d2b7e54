"""Approve a study's direction."""

from trimtab.audit.history import artifact_of
from trimtab.core.errors import BadInput, Problem
from trimtab.core.files import Record
from trimtab.core.store import now
from trimtab.pipelines.auditing import Subject, verify
from trimtab.resources.home import Home
from trimtab.resources.origin import user
from trimtab.resources.registry import APPROVED, Registry
from trimtab.stages.report.writing import Report


def promote(home: Home, study: str, why: str, by: str | None = None) -> Record:
    """What is approved is the latest result: its direction, at the layer and strength that were evaluated."""
    if not why.strip():
        raise BadInput("Give the reason with --why.")
    history = home.history(name := home.name_of(study))
    if (latest := history.latest) is None:
        raise BadInput(f"{name} has no result to promote. Run the study first.")

    def refused(*reasons: str) -> Problem:
        return Problem(f"{name} was not promoted." + "".join(f"\n  {reason}" for reason in reasons))

    uris = [uri for one in history.results() if one["artifact"] == latest["artifact"] for uri in one["directions"]]
    if faults := verify(home, Subject(name, [artifact_of(latest)], uris))[0]["faults"]:
        raise refused("Its audit fails.", *faults)
    report, registry = home.store.open(Report, artifact_of(latest)), Registry(home)
    if report.facts["verdict"] != "supported":
        raise refused(f"Its verdict is {report.facts['verdict']}.")
    if (uri := next(iter(report.directions), None)) is None:
        raise refused("It has no direction.")
    if (nights := history.nights(report.watched)) and not nights[-1]["passed"]:
        raise refused(f"Its latest night failed. {nights[-1]['summary']}")
    by = by or user()
    history.add_promotion(report, uri, by, why)
    tags = {"by": by, "why": why, "at": now(), "report": report.key}
    tags |= {"strength": str(report.facts["steer"]["strength"]), "edit": report.edit} if report.edit else {}
    registry.tag(uri, **{f"{APPROVED}_{key}": value for key, value in tags.items()})
    registry.point(name, APPROVED, uri)
    return {"study": name, "direction": uri, "alias": f"models:/{name}@{APPROVED}", "by": by, "why": why}
