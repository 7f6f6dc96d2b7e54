"""The asset that evaluates a study's frozen choice again, and the checks that it still holds."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import dagster as dg

from trimtab.assets import metadata
from trimtab.assets.factory import RESOURCE_KEY, placement, working
from trimtab.assets.failure import ExplainedFailure
from trimtab.assets.night import Aspect, NightlyEvaluation
from trimtab.assets.publishing import Published, addresses_of_this_run, publish
from trimtab.audit.history import artifact_of
from trimtab.core.artifact import FACTS, Artifact
from trimtab.core.errors import BadInput, Damaged, Problem
from trimtab.core.store import now
from trimtab.evaluate import nights
from trimtab.evaluate.nights import Night
from trimtab.report.writing import Report
from trimtab.resources.approvals import Approvals
from trimtab.resources.pages import up_to_date
from trimtab.resources.run_resources import RunResources
from trimtab.resources.webhook import notify

NIGHTLY = "nightly"
CHECK = "edit_still_holds"

_CHECKS_BY_ASPECT: dict[Aspect, tuple[str, str]] = {
    "effect": ("effect_holds", "The effect of an edit, or the recall of a monitor, is not significantly worse."),
    "damage": ("no_more_damage", "No side effect, such as KL or the rate of false alarms, is significantly worse."),
    "drift": ("no_drift", "The canaries, measured again without the cache, have not moved."),
    "leaks": ("no_leak", "No row that is now held out was used to fit or choose."),
}
"""The name and the description of each check that stands beside the overall one."""


def accepted_report(resources: RunResources, study: str) -> Report | None:
    """The approved report, or else the latest. None if it has nothing frozen for a nightly run to evaluate."""
    entry = resources.home.history(study).accepted
    report = resources.ctx.store.open(Report, artifact_of(entry)) if entry else None
    return report if report and report.watched else None


def _show(resources: RunResources, study: str, accepted: Report, night: Artifact[Night]) -> Published:
    """Publish a nightly result: in the study's reports, on the direction's version, and as a run in MLflow."""
    home, registry = resources.home, resources.registry
    latest = home.history(study).latest
    others: list[Report] = []
    if latest and artifact_of(latest) != accepted.reference:
        with suppress(Damaged):  # An audit tells of that. The night is about the accepted result.
            others.append(home.store.open(Report, artifact_of(latest)))
    for report in (accepted, *others):  # On disk first, so that they show the night even if MLflow does not answer.
        up_to_date(home, report, addresses_of_this_run(home))
    published = publish(resources, accepted)
    for report in others:
        publish(resources, report)
    values = dict(night.facts) | {"report": accepted.key}
    Approvals(home, registry, study).settle()
    for direction in accepted.versions[:1]:
        flag = None if night.result.passed else f"{night.result.time[:10]}: {night.result.summary}"
        registry.tag(direction, flagged=flag)
        values["direction"] = direction
    del values["tracked"]  # Those names are sentences, which MLflow may refuse.
    files = [night.folder / FACTS]
    registry.log(study, NIGHTLY, night.key, page=night.key, files=files, values=values, report=published.address)
    return published


def _watch(resources: RunResources, study: str, found: NightlyEvaluation) -> tuple[Artifact[Night], dict[str, Any]]:
    """Evaluate, store and publish one nightly run, and give its artifact and its metadata.

    Whatever stops the evaluation is stored as a failure, since nobody is watching the run's log.
    """
    accepted = None
    try:
        accepted = accepted_report(resources, study)
        if accepted:
            found.evaluate(accepted)
    except Exception as error:
        cause = error if isinstance(error, Problem) else f"{type(error).__name__}: {error}"
        found.failures.append(f"It could not be evaluated. {cause}")
    if not (accepted or found.failures):
        raise BadInput(f"{study} has no frozen edit or monitor to evaluate again. Run the study first.")
    watched = accepted.watched if accepted else None
    rules = accepted.rules if accepted else None
    night = nights.night(
        resources.ctx, accepted, found.verdicts, found.outcomes, rules, watched, now(), found.changes, found.failures
    )
    resources.home.history(study).add_night(night, accepted)
    result = night.facts | {"study": study}
    told = {} if result["passed"] else {"webhook": notify(resources.home.settings.nightly, study, night.facts)}
    if accepted is None:
        return night, {**told, "result": result}
    published = _show(resources, study, accepted, night)
    return night, {**told, **published.links, "result": result | {"report": str(published.page)}}


def check_results(found: NightlyEvaluation) -> Iterator[dg.AssetCheckResult]:
    """One result for each aspect. An aspect that an evaluation did not reach before it broke off is a warning."""
    for aspect, (name, _) in _CHECKS_BY_ASPECT.items():
        failures = found.by_aspect.get(aspect)
        severity = dg.AssetCheckSeverity.ERROR
        if failures is not None:
            passed, summary = not failures, " ".join(failures) or "It holds."
        elif found.is_finished:
            passed, summary = True, "This study has nothing of that sort to measure."
        else:
            passed, summary = False, "The evaluation broke off before this was measured."
            severity = dg.AssetCheckSeverity.WARN
        shown = {"summary": metadata.text(summary)}
        yield dg.AssetCheckResult(check_name=name, passed=passed, severity=severity, metadata=shown)


def nightly_definitions(study: str, reference: str, *, follows_report: bool = True) -> dg.Definitions:
    """A study's nightly asset, its checks and its job.

    They do not need the study's file until they run, so a file that has broken gives a failed nightly run.
    """
    key = dg.AssetKey([study, NIGHTLY])
    overall = (CHECK, "The other checks pass, and the verdict still meets every criterion that it was accepted on.")
    checks = [overall, *_CHECKS_BY_ASPECT.values()]

    @dg.asset(
        key=key,
        deps=[dg.AssetKey([study, "report"])] if follows_report else [],
        group_name=study,
        description="The frozen edit or monitor, evaluated on today's model, data and judge. It is never chosen anew.",
        check_specs=[dg.AssetCheckSpec(name, asset=key, description=about) for name, about in checks],
        required_resource_keys={RESOURCE_KEY},
        **placement(gpu=True),
    )
    def watch(context: dg.AssetExecutionContext) -> Iterator[Any]:
        with working(NIGHTLY, context) as resources:
            found = NightlyEvaluation(resources, study, reference)
            night, shown = _watch(resources, study, found)
        summary = {"summary": metadata.text(night.result.summary)}
        tokens = resources.ctx.progress.forward_tokens
        yield dg.MaterializeResult(metadata={**summary, **shown, "forward_tokens": tokens})
        yield dg.AssetCheckResult(check_name=CHECK, passed=night.result.passed, metadata=summary)
        yield from check_results(found)
        if not night.result.passed:  # A failed check alone would leave the run a success.
            raise ExplainedFailure(Problem(night.result.summary), f"The nightly check of {study} failed.")

    job = dg.define_asset_job(
        f"{NIGHTLY}_{study}", dg.AssetSelection.assets(key), description="Evaluate the edit again."
    )
    return dg.Definitions(assets=[watch], jobs=[job])
