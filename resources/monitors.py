"""Load a study's frozen monitor."""

from pathlib import Path

from trimtab.core.errors import BadInput
from trimtab.evaluate.scoring import Scoring
from trimtab.kinds.monitor.fit import Monitor
from trimtab.kinds.monitor.scanning import Scanner
from trimtab.report.writing import Report
from trimtab.resources.home import Home
from trimtab.resources.naming import Names
from trimtab.resources.results import model_of, report_of
from trimtab.stages.model import Model, checkpoint
from trimtab.stages.stage_context import StageContext


def scanner_of(ctx: StageContext, report: Report, fine_tune: str | None = None, *, judge: bool = False) -> Scanner:
    if "monitor" not in report.sections:
        raise BadInput(f"{report.result.study} has no monitor. Give it a `monitor` section, and run it.")
    study = Names(ctx.store).as_evaluated(report).study
    base = report.asset(ctx.store, Model, "model")
    model = checkpoint(ctx, base, study.model, fine_tune) if fine_tune else model_of(ctx, report)
    if judge and not (study.monitor and study.monitor.cascade):
        raise BadInput(f"{report.result.study} has no judge. Give it `monitor.cascade`, and run it.")
    scoring = Scoring.of(ctx, study.monitor.cascade) if judge and study.monitor and study.monitor.cascade else None
    return Scanner(ctx, model, report.asset(ctx.store, Monitor, "monitor"), scoring)


def load_monitor(target: str | Path, model: str | None = None, *, judge: bool = False) -> Scanner:
    """A study's frozen monitor, on its own model or on a fine-tune of it. With `judge`, its cascade decides too."""
    home = Home.from_environment()
    return scanner_of(StageContext(home.store), report_of(home, str(target)), model, judge=judge)
