"""Load a study's frozen monitor."""

from pathlib import Path

from trimtab.core.edit import ORIGINAL, Edit
from trimtab.core.errors import BadInput
from trimtab.core.store import Store
from trimtab.evaluate.scoring import Scoring
from trimtab.graph.standing_edit import STANDING_EDIT, StandingEdit
from trimtab.kinds.monitor.fit import Monitor
from trimtab.kinds.monitor.scanning import Scanner
from trimtab.model.spec import ModelLocation
from trimtab.report.writing import Report
from trimtab.resources.home import Home
from trimtab.resources.naming import Names
from trimtab.resources.results import model_of, refuse_an_adapter, report_of
from trimtab.stages.model import Model, checkpoint
from trimtab.stages.stage_context import StageContext


def edit_tested_under(store: Store, report: Report) -> Edit:
    """The edit that the model had while the report's monitor was tested. For most reports it changes nothing."""
    return report.asset(store, StandingEdit, STANDING_EDIT).edit if STANDING_EDIT in report.assets else ORIGINAL


def scanner_of(ctx: StageContext, report: Report, fine_tune: str | None = None, *, judge: bool = False) -> Scanner:
    """The monitor of a report, on the report's model or on a fine-tune of it."""
    if "monitor" not in report.sections:
        raise BadInput(f"{report.result.study} has no monitor. Give it a `monitor` section, and run it.")
    study = Names(ctx.store).as_evaluated(report).study
    if fine_tune:
        base = report.asset(ctx.store, Model, "model")
        model = checkpoint(ctx, base, study.model, ModelLocation(id=str(fine_tune)))
    else:
        model = model_of(ctx, report)

    scoring = None
    if judge:
        if not (study.monitor and study.monitor.cascade):
            raise BadInput(f"{report.result.study} has no judge. Give it `monitor.cascade`, and run it.")
        scoring = Scoring.of(ctx, study.monitor.cascade)
    return Scanner(
        ctx, model, report.asset(ctx.store, Monitor, "monitor"), scoring, edit_tested_under(ctx.store, report)
    )


def load_monitor(target: str | Path, model: str | None = None, *, judge: bool = False) -> Scanner:
    """Load a study's frozen monitor, whose `scan` and `scan_file` score conversations.

    `model` names a fine-tune to watch in place of the study's own model. With `judge`, the study's `monitor.cascade`
    decides the uncertain cases.
    """
    home = Home.from_environment()
    refuse_an_adapter(home, str(target))
    report = report_of(home, str(target))
    return scanner_of(StageContext(home.store), report, model, judge=judge)
