"""What is known about a frozen monitor, for whoever is about to use it."""

from trimtab.core.files import Record
from trimtab.core.result import Result
from trimtab.evaluate.stored_report import PAGE, StoredReport
from trimtab.kinds.monitor.fit import Monitor
from trimtab.stats.verdict import Outcome


class MonitorEvidence(Result):
    """A monitor's verdict, and the result that gave it. It names no path and no prompt."""

    study: str
    verdict: Outcome
    """The verdict of the `monitor` section alone."""
    rules: str
    """The release whose rules the verdict was given under."""
    false_alarms: float
    """The share of ordinary chat that the threshold was set to fire on, at most."""
    reasons: list[str]
    figures: Record
    """What `trimtab run --json` prints under `monitor`."""
    report: dict[str, str]
    """The report's place in its store, and the hash of its page."""


def evidence_of(report: StoredReport, monitor: Monitor) -> MonitorEvidence:
    section = report.sections["monitor"]
    return MonitorEvidence(
        study=report.result.study,
        verdict=section.outcome,
        rules=report.rules,
        false_alarms=monitor.result.false_alarms,
        reasons=[f"{one.name}, {one.state}: {one.reason}" for one in section.criteria],
        figures=report.result.headlines["monitor"],
        report={"artifact": report.reference.place, "sha256": report.files[PAGE]},
    )
