"""Approve a study's direction."""

from trimtab.audit.approval import Approval
from trimtab.audit.changes import changes_since
from trimtab.audit.history import History, artifact_of
from trimtab.audit.ssh import SigningKey
from trimtab.core.errors import BadInput, Damaged, Problem
from trimtab.core.files import Record
from trimtab.pipelines.auditing import Subject, verify
from trimtab.report.writing import Report
from trimtab.resources.approvals import Approvals
from trimtab.resources.home import Home
from trimtab.resources.origin import user
from trimtab.resources.registry import APPROVED, ModelRegistry
from trimtab.stats.rules import with_its_rules


def _refusal(*reasons: str) -> Problem:
    return Problem("\n  ".join(reasons))


def _is_watched(home: Home, history: History, report: Report) -> bool:
    """Whether the study's nights are held to this report's figures."""
    try:
        return (
            not history.approved or home.store.open(Report, artifact_of(history.approved)).baseline == report.baseline
        )
    except Damaged:
        return False


def _deserving(home: Home, name: str, latest: Record) -> tuple[Report, str]:
    """The latest report, and its adapter or direction. A Problem says why they cannot be approved."""
    history = home.history(name)
    entries = [entry for entry in history.results() if entry["artifact"] == latest["artifact"]]
    uris = [uri for entry in entries for uri in entry["directions"]]
    findings = verify(home, Subject(name, [artifact_of(latest)], uris))[0]
    if findings["faults"]:
        raise _refusal("Its audit fails.", *findings["faults"])
    report = home.store.open(Report, artifact_of(latest))
    if report.result.outcome != "supported":
        raise _refusal(f"Its verdict is {with_its_rules(report.result.outcome, report.rules)}.")
    if not report.versions:
        raise _refusal("It has no direction and no adapter.")
    night = history.latest_night(report)
    # Nights evaluate only the accepted result, so another result could never clear a failure from its own time.
    if night and not night["passed"] and _is_watched(home, history, report):
        raise _refusal(f"Its latest night failed. {night['summary']}")
    changes = changes_since(history, report, home.names.read(name, home.studies()[name]))
    if changes:
        raise _refusal(
            f"Changed since its latest result: {', '.join(changes)}.",
            "Run the study again to promote what its files say now, or put the files back.",
        )
    return report, report.versions[0]


def _signed_approval(standing: Record | None, report: Report, uri: str) -> Approval | None:
    """The standing approval, if it is of this very result and is signed. An unsigned one must not replace it."""
    if standing is None:
        return None
    approval = Approval.from_json(standing)
    is_of_this_result = approval.artifact == report.reference and approval.direction == uri
    return approval if is_of_this_result and approval.check(report.record).state == "signer_not_checked" else None


def promote(home: Home, study: str, why: str, by: str | None = None, key: SigningKey | None = None) -> Record:
    """Approve a study's latest result: its adapter, or else its direction as it was evaluated."""
    if not why.strip():
        raise BadInput("Give the reason with --why.")
    name = home.follow(study)
    by = by or user()
    history = home.history(name)
    latest = history.latest
    if latest is None:
        raise BadInput(f"{name} has no result to promote. Run the study first.")
    earlier = history.approved
    try:
        report, uri = _deserving(home, name, latest)
        kept = None if key else _signed_approval(earlier, report, uri)
        approval = kept or Approvals(home, ModelRegistry(home), name).approve(report, uri, by, why, key)
    except Problem as problem:
        standing = f"\n  The earlier approval, of {earlier['direction']}, still stands." if earlier else ""
        raise type(problem)(f"{name} was not promoted.\n  {problem}{standing}") from None
    return {
        "study": name,
        "direction": uri,
        "alias": f"models:/{name}@{APPROVED}",
        "by": approval.by,
        "why": approval.why,
        "kept": kept is not None,
        "key": approval.check(report.record).key,
        "verdict": report.result.outcome,
        "rules": report.rules,
    }
