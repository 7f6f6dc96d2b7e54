"""The asset that evaluates a study's frozen edit again, and the check that it still holds."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import dagster as dg
import polars as pl

from trimtab.assets import metadata
from trimtab.assets.evaluating import canary
from trimtab.assets.factory import WORKSHOP, placement, working
from trimtab.assets.graph import Run, assets_of
from trimtab.assets.reporting import links
from trimtab.audit.history import artifact_of
from trimtab.core.artifact import Artifact
from trimtab.core.errors import BadInput, Problem
from trimtab.core.store import now
from trimtab.resources.webhook import notify
from trimtab.resources.workshop import Workshop
from trimtab.stages import nightly
from trimtab.stages.report.writing import Report, with_history
from trimtab.stages.sets import subjects
from trimtab.study.loading import load_study

NIGHTLY, CHECK = "nightly", "edit_still_holds"

_FROZEN = ("choice", "placebos", "dose_response")
_APART = {"heldout_split": ("train_split", "select_split", "neutral_select"), "neutral_heldout": ("neutral_select",)}


def accepted_report(workshop: Workshop, study: str) -> Report | None:
    """The report of the approved edit, or else of the latest one. None if there is no edit."""
    history = workshop.home.history(study)
    entry = history.approved or history.latest
    report = workshop.bench.store.open(Report, artifact_of(entry)) if entry else None
    return report if report and report.edit else None


class _Night:
    """What has been found so far, which is kept if the evaluation then breaks off."""

    def __init__(self) -> None:
        self.changes: list[str] = []
        self.failures: list[str] = []
        self.verdict: Artifact | None = None

    def evaluate(self, workshop: Workshop, study: str, reference: str, accepted: Report) -> None:
        file = replace(load_study(reference), name=study)
        if file.study.steer is None:
            raise BadInput("The study no longer has a `steer` section.")
        self.changes += ["the study file"] * (file.settings != accepted.content["about"]["file"])
        before = assets_of(workshop.bench.store, accepted)
        run = Run(file, workshop, frozen={name: before[name] for name in _FROZEN})
        run.build("model")
        model = run.verified("model")
        self.changes += nightly.model_changes(before["model"], model)
        if any(model.facts[name] != before["model"].facts[name] for name in ("depth", "width")):
            raise BadInput("The model has another depth or width, so the edit no longer fits it.")
        leaked: set[str] = set()
        for hidden, used in _APART.items():
            run.build(hidden)
            leaked |= subjects(run.verified(hidden).rows) & set().union(
                *(subjects(before[name].rows) for name in used if name in before)
            )
        if "gate_set" in before:
            fitted = before["gate_set"].rows.filter(pl.col("split") != "heldout")
            leaked |= subjects(run.verified("heldout_split").rows) & subjects(fitted)
        if leaked:
            self.changes.append("the held-out rows")
            raise BadInput(f"{len(leaked)} prompts that are now held out were used to fit or choose the edit.")
        after = run.build_all("verdict", "canary")
        self.verdict = after["verdict"]
        self.changes += nightly.evaluation_changes(before, after)
        self.failures += nightly.setbacks(before["verdict"].facts, self.verdict.facts, run.study.steering.sign)
        with workshop.bench.uncached():
            self.failures += nightly.drift(after["canary"], canary.make(run, *run.inputs("canary")), model)


def _watch(workshop: Workshop, study: str, reference: str) -> tuple[Artifact, dict[str, Any]]:
    """Whatever stops the evaluation makes a failed night, since nobody is watching the run's log."""
    found, accepted = _Night(), None
    try:
        if accepted := accepted_report(workshop, study):
            found.evaluate(workshop, study, reference, accepted)
    except Exception as error:
        cause = error if isinstance(error, Problem) else f"{type(error).__name__}: {error}"
        found.failures.append(f"The edit could not be evaluated. {cause}")
    if not (accepted or found.failures):
        raise BadInput(f"{study} has no frozen edit to evaluate again. Run the study first.")
    edit = accepted.edit if accepted else None
    night = nightly.night(workshop.bench, accepted, found.verdict, edit, now(), found.changes, found.failures)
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
        description="The frozen edit, evaluated on today's model, data and judge. It is never chosen anew.",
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
