"""The asset that evaluates a study's frozen edit or monitor again, and the check that it still holds."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import dagster as dg
import polars as pl

from trimtab.assets import metadata
from trimtab.assets.factory import WORKSHOP, placement, working
from trimtab.assets.graph import Run, assets_of, frozen_of
from trimtab.assets.reporting import links
from trimtab.audit.history import artifact_of
from trimtab.core.artifact import Artifact
from trimtab.core.errors import BadInput, Problem
from trimtab.core.store import now
from trimtab.resources.webhook import notify
from trimtab.resources.workshop import Workshop
from trimtab.stages import nightly
from trimtab.stages.report.writing import Report, with_history
from trimtab.stages.sets import RowSet, Tabular, subjects
from trimtab.study.loading import load_study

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


def accepted_report(workshop: Workshop, study: str) -> Report | None:
    """The approved report, or else the latest. None if it has neither an edit nor a monitor."""
    history = workshop.home.history(study)
    entry = history.approved or history.latest
    report = workshop.bench.store.open(Report, artifact_of(entry)) if entry else None
    return report if report and report.watched else None


class _Night:
    """What has been found so far, which is kept if the evaluation then breaks off."""

    def __init__(self) -> None:
        self.changes: list[str] = []
        self.failures: list[str] = []
        self.verdicts: dict[str, Artifact | None] = dict.fromkeys(_WATCHED)

    def evaluate(self, workshop: Workshop, study: str, reference: str, accepted: Report) -> None:
        file = replace(load_study(reference), name=study)
        sections = [
            name for name, held in (("steer", accepted.edit), ("monitor", accepted.facts.get("monitor"))) if held
        ]
        if gone := [name for name in sections if name not in file.study.sections]:
            raise BadInput(f"The study no longer has a `{gone[0]}` section.")
        self.changes += ["the study file"] * (file.settings != accepted.content["about"]["file"])
        before = assets_of(workshop.bench.store, accepted)
        run = Run(file, workshop, frozen=frozen_of(before))
        run.build("model")
        model = run.verified("model")
        self.changes += nightly.model_changes(before["model"], model)
        if not model.is_shaped_like(before["model"]):
            raise BadInput("The model has another depth or width, so the direction no longer fits it.")
        leaked: set[str] = set()
        for hidden in (name for name in _APART if name in before and name in run.steps):
            used = set().union(*(_used(before[name]) for name in _APART[hidden] if name in before))
            leaked |= subjects(run.build_all(hidden)[hidden].rows) & used
        if leaked:
            self.changes.append("the held-out rows")
            raise BadInput(f"{len(leaked)} prompts that are now held out were used to fit or choose it.")
        after = run.build_all(*(name for section in sections for name in _WATCHED[section]))
        self.changes += nightly.evaluation_changes(before, after)
        for section in sections:
            verdict, canary = _WATCHED[section]
            self.verdicts[section], sign = after[verdict], file.study.steer.sign if file.study.steer else 1
            self.failures += nightly.setbacks(before[verdict].facts, after[verdict].facts, sign)
            inputs = run.inputs(canary)
            with workshop.bench.uncached():
                self.failures += nightly.drift(after[canary], run.steps[canary].make(run, *inputs), model)


def _watch(workshop: Workshop, study: str, reference: str) -> tuple[Artifact, dict[str, Any]]:
    """Whatever stops the evaluation makes a failed night, since nobody is watching the run's log."""
    found, accepted = _Night(), None
    try:
        if accepted := accepted_report(workshop, study):
            found.evaluate(workshop, study, reference, accepted)
    except Exception as error:
        cause = error if isinstance(error, Problem) else f"{type(error).__name__}: {error}"
        found.failures.append(f"It could not be evaluated. {cause}")
    if not (accepted or found.failures):
        raise BadInput(f"{study} has no frozen edit or monitor to evaluate again. Run the study first.")
    edit = accepted.watched if accepted else None
    night = nightly.night(
        workshop.bench,
        accepted,
        found.verdicts["steer"],
        found.verdicts["monitor"],
        edit,
        now(),
        found.changes,
        found.failures,
    )
    facts, history = night.facts, workshop.home.history(study)
    history.add_night(night)
    told = {} if facts["passed"] else {"webhook": notify(workshop.home.settings.nightly, study, facts)}
    if accepted is None:
        return night, {**told, "result": facts | {"study": study}}
    page, direction = with_history(workshop.bench, accepted, history.nights(edit)), accepted.directions[0]
    history.add_result(page, accepted.directions, {})
    workshop.registry.tag(direction, flagged=None if facts["passed"] else f"{facts['time'][:10]}: {facts['summary']}")
    address = workshop.registry.log(study, NIGHTLY, night.key, page, page.pages, facts | {"direction": direction})
    return night, {**told, **links(page, address), "result": facts | {"study": study, "report": str(page.page)}}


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
        required_resource_keys={WORKSHOP},
        **placement(gpu=True),
    )
    def watch(context: dg.AssetExecutionContext) -> Iterator[Any]:
        with working(NIGHTLY, context) as workshop:
            night, shown = _watch(workshop, study, reference)
        summary = {"summary": metadata.text(night.facts["summary"])}
        tokens = workshop.bench.meter.forward_tokens
        yield dg.MaterializeResult(metadata={**summary, **shown, "forward_tokens": tokens})
        yield dg.AssetCheckResult(passed=night.facts["passed"], metadata=summary)

    job = dg.define_asset_job(
        f"{NIGHTLY}_{study}", dg.AssetSelection.assets(key), description="Evaluate the edit again."
    )
    return dg.Definitions(assets=[watch], jobs=[job])
