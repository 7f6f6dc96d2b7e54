"""The asset that evaluates a study's frozen choice again, and the check that it still holds."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import dagster as dg

from trimtab.assets import metadata
from trimtab.assets.factory import RESOURCE_KEY, placement, working
from trimtab.assets.night import NightlyEvaluation
from trimtab.assets.publishing import Published, publish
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

NIGHTLY, CHECK = "nightly", "edit_still_holds"


def accepted_report(resources: RunResources, study: str) -> Report | None:
    """The approved report, or else the latest. None if it has nothing frozen for a night to evaluate."""
    entry = resources.home.history(study).accepted
    report = resources.ctx.store.open(Report, artifact_of(entry)) if entry else None
    return report if report and report.watched else None


def _show(resources: RunResources, study: str, accepted: Report, night: Artifact[Night]) -> Published:
    """Put a stored night where people look: in the study's reports, on the direction's version, and in MLflow."""
    home, registry, facts = resources.home, resources.registry, night.facts
    latest = home.history(study).latest
    others: list[Report] = []
    if latest and artifact_of(latest) != accepted.reference:
        with suppress(Damaged):  # An audit tells of that. The night is about the accepted result.
            others.append(home.store.open(Report, artifact_of(latest)))
    for report in (accepted, *others):  # On disk first, so that they show the night even if MLflow does not answer.
        up_to_date(home, report)
    published, *_ = [publish(resources, report) for report in (accepted, *others)]
    values = dict(facts)
    Approvals(home, registry, study).settle()
    for direction in accepted.directions[:1]:
        flag = None if night.result.passed else f"{night.result.time[:10]}: {night.result.summary}"
        registry.tag(direction, flagged=flag)
        values["direction"] = direction
    del values["tracked"]  # Those names are sentences, which MLflow may refuse.
    files = [night.folder / FACTS]
    registry.log(study, NIGHTLY, night.key, page=night.key, files=files, values=values, report=published.address)
    return published


def _watch(resources: RunResources, study: str, reference: str) -> tuple[Artifact[Night], dict[str, Any]]:
    """Whatever stops the evaluation makes a failed night, since nobody is watching the run's log."""
    found, accepted = NightlyEvaluation(resources, study, reference), None
    try:
        if accepted := accepted_report(resources, study):
            found.evaluate(accepted)
    except Exception as error:
        cause = error if isinstance(error, Problem) else f"{type(error).__name__}: {error}"
        found.failures.append(f"It could not be evaluated. {cause}")
    if not (accepted or found.failures):
        raise BadInput(f"{study} has no frozen edit or monitor to evaluate again. Run the study first.")
    night = nights.night(
        resources.ctx,
        accepted,
        found.verdicts,
        accepted.watched if accepted else None,
        now(),
        found.changes,
        found.failures,
    )
    resources.home.history(study).add_night(night)
    result = night.facts | {"study": study}
    told = {} if result["passed"] else {"webhook": notify(resources.home.settings.nightly, study, night.facts)}
    if accepted is None:
        return night, {**told, "result": result}
    published = _show(resources, study, accepted, night)
    return night, {**told, **published.links, "result": result | {"report": str(published.page)}}


def nightly_definitions(study: str, reference: str, *, follows_report: bool = True) -> dg.Definitions:
    """They do not need the study's file until they run, so a file that has broken fails its night aloud."""
    key = dg.AssetKey([study, NIGHTLY])
    about = "No significant loss of effect or rise in damage, and no drift in the canary replies."

    @dg.asset(
        key=key,
        deps=[dg.AssetKey([study, "report"])] * follows_report,
        group_name=study,
        description="The frozen edit or monitor, evaluated on today's model, data and judge. It is never chosen anew.",
        check_specs=[dg.AssetCheckSpec(CHECK, asset=key, description=about)],
        required_resource_keys={RESOURCE_KEY},
        **placement(gpu=True),
    )
    def watch(context: dg.AssetExecutionContext) -> Iterator[Any]:
        with working(NIGHTLY, context) as resources:
            night, shown = _watch(resources, study, reference)
        summary = {"summary": metadata.text(night.result.summary)}
        tokens = resources.ctx.progress.forward_tokens
        yield dg.MaterializeResult(metadata={**summary, **shown, "forward_tokens": tokens})
        yield dg.AssetCheckResult(passed=night.result.passed, metadata=summary)
        if not night.result.passed:  # A failed check alone would leave the run a success.
            cause = metadata.problem(night.result.summary, Problem.exit_code)
            raise dg.Failure(f"The nightly check of {study} failed. {night.result.summary}", cause, False)

    job = dg.define_asset_job(
        f"{NIGHTLY}_{study}", dg.AssetSelection.assets(key), description="Evaluate the edit again."
    )
    return dg.Definitions(assets=[watch], jobs=[job])
