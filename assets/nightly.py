"""The asset that evaluates a study's frozen edit or monitor again, and the check that it still holds."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import dagster as dg
import polars as pl

from trimtab.assets import metadata
from trimtab.assets.factory import RESOURCE_KEY, placement, working
from trimtab.assets.graph import Run, assets_of, frozen_of
from trimtab.assets.reporting import Published, publish
from trimtab.audit.changes import STUDY_FILE, changed_data, changed_settings
from trimtab.audit.history import artifact_of
from trimtab.core.artifact import FACTS, Artifact
from trimtab.core.errors import BadInput, Damaged, Problem
from trimtab.core.store import now
from trimtab.evaluate import nights as nightly
from trimtab.report.writing import Report
from trimtab.resources.approvals import Approvals
from trimtab.resources.home import Home
from trimtab.resources.naming import read_study
from trimtab.resources.pages import up_to_date
from trimtab.resources.run_resources import RunResources
from trimtab.resources.webhook import notify
from trimtab.stages.sets import RowSet, Tabular, subjects
from trimtab.study.accepted import on_todays_inputs
from trimtab.study.loading import StudyFile

NIGHTLY, CHECK = "nightly", "edit_still_holds"

_APART = {
    "heldout_split": ("train_split", "select_split", "neutral_select", "gate_set", "fit_set", "ordinary_set"),
    "neutral_heldout": ("neutral_select",),
    "ordinary_heldout": ("train_split", "select_split", "fit_set", "ordinary_set"),
}
"""For each set of held-out rows, the assets whose rows were used to fit or choose."""
_WATCHED = {"steer": ("verdict", "canary"), "monitor": ("monitor_verdict", "monitor_canary")}


def _used(asset: Tabular) -> set[str]:
    return subjects(asset.rows.filter(pl.col("split") != "heldout") if isinstance(asset, RowSet) else asset.rows)


def accepted_report(resources: RunResources, study: str) -> Report | None:
    """The approved report, or else the latest. None if it has neither an edit nor a monitor."""
    entry = resources.home.history(study).accepted
    report = resources.ctx.store.open(Report, artifact_of(entry)) if entry else None
    return report if report and report.watched else None


def _leaked(run: Run, before: Mapping[str, Any]) -> set[str]:
    """The prompts that are held out today, and were used to fit or choose the accepted result."""
    leaked: set[str] = set()
    for hidden in (name for name in _APART if name in before and name in run.steps):
        used = set().union(*(_used(before[name]) for name in _APART[hidden] if name in before))
        leaked |= subjects(run.build_all(hidden)[hidden].rows) & used
    return leaked


class _Night:
    """What has been found so far, which is kept if the evaluation then breaks off."""

    def __init__(self) -> None:
        self.changes = nightly.Changes()
        self.failures: list[str] = []
        self.verdicts: dict[str, Artifact | None] = dict.fromkeys(_WATCHED)

    def _study(self, home: Home, study: str, reference: str, accepted: Report) -> StudyFile:
        """The accepted study, on the inputs that its file names today."""
        self.changes.settings = [STUDY_FILE]  # This stands if the file cannot be read.
        today = read_study(study, home.names.holder(study) or reference)
        self.changes.settings = changed_settings(accepted, today)
        file = accepted.study_file_at(today.path)
        file = replace(file, study=on_todays_inputs(file.study, today.study))
        self.changes.files = changed_data(home.history(study), accepted, file)
        return file

    def evaluate(self, resources: RunResources, study: str, reference: str, accepted: Report) -> None:
        file = self._study(resources.home, study, reference, accepted)
        before = assets_of(resources.ctx.store, accepted)
        run = Run(file, resources, frozen=frozen_of(before))
        run.build("model")
        model = run.verified("model")
        self.changes.model += nightly.model_changes(before["model"], model)
        if not model.is_shaped_like(before["model"]):
            raise BadInput("The model has another depth or width, so the direction no longer fits it.")
        if leaked := _leaked(run, before):
            self.changes.evaluated.append("the held-out rows")
            raise BadInput(f"{len(leaked)} prompts that are now held out were used to fit or choose it.")
        frozen = {"steer": accepted.edit, "monitor": accepted.facts.get("monitor")}
        sections = [section for section, held in frozen.items() if held]
        after = run.build_all(*(name for section in sections for name in _WATCHED[section]))
        self.changes.evaluated += nightly.evaluation_changes(before, after)
        self.changes.complete = True
        sign = file.study.steer.sign if file.study.steer else 1
        for section in sections:
            verdict, canary = _WATCHED[section]
            self.verdicts[section] = after[verdict]
            self.failures += nightly.setbacks(before[verdict].facts, after[verdict].facts, sign)
            inputs = run.inputs(canary)
            with resources.ctx.uncached():
                self.failures += nightly.drift(after[canary], run.steps[canary].make(run, *inputs), model)


def _show(resources: RunResources, study: str, accepted: Report, night: Artifact) -> Published:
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
    direction = accepted.directions[0]
    Approvals(home, registry, study).settle()
    registry.tag(direction, flagged=None if facts["passed"] else f"{facts['time'][:10]}: {facts['summary']}")
    values, files = facts | {"direction": direction}, [night.folder / FACTS]
    registry.log(study, NIGHTLY, night.key, page=night.key, files=files, values=values, report=published.address)
    return published


def _watch(resources: RunResources, study: str, reference: str) -> tuple[Artifact, dict[str, Any]]:
    """Whatever stops the evaluation makes a failed night, since nobody is watching the run's log."""
    found, accepted = _Night(), None
    try:
        if accepted := accepted_report(resources, study):
            found.evaluate(resources, study, reference, accepted)
    except Exception as error:
        cause = error if isinstance(error, Problem) else f"{type(error).__name__}: {error}"
        found.failures.append(f"It could not be evaluated. {cause}")
    if not (accepted or found.failures):
        raise BadInput(f"{study} has no frozen edit or monitor to evaluate again. Run the study first.")
    night = nightly.night(
        resources.ctx,
        accepted,
        found.verdicts["steer"],
        found.verdicts["monitor"],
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
        summary = {"summary": metadata.text(night.facts["summary"])}
        tokens = resources.ctx.progress.forward_tokens
        yield dg.MaterializeResult(metadata={**summary, **shown, "forward_tokens": tokens})
        yield dg.AssetCheckResult(passed=night.facts["passed"], metadata=summary)
        if not night.facts["passed"]:  # A failed check alone would leave the run a success.
            cause = metadata.problem(night.facts["summary"], Problem.exit_code)
            raise dg.Failure(f"The nightly check of {study} failed. {night.facts['summary']}", cause, False)

    job = dg.define_asset_job(
        f"{NIGHTLY}_{study}", dg.AssetSelection.assets(key), description="Evaluate the edit again."
    )
    return dg.Definitions(assets=[watch], jobs=[job])
