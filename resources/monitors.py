"""Load a frozen monitor, from a study or from an exported file."""

import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from trimtab.core.edit import ORIGINAL, Edit
from trimtab.core.errors import BadInput
from trimtab.core.store import Store
from trimtab.evaluate.scoring import Scoring
from trimtab.graph.standing_edit import STANDING_EDIT, StandingEdit
from trimtab.kinds.monitor.evidence import evidence_of
from trimtab.kinds.monitor.exporting import ExportedMonitor, model_of_file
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


def monitor_of(store: Store, report: Report) -> Monitor:
    """The report's frozen monitor. A report that has none is refused."""
    if "monitor" not in report.sections:
        raise BadInput(f"{report.result.study} has no monitor. Give it a `monitor` section, and run it.")
    return report.asset(store, Monitor, "monitor")


def scanner_of(ctx: StageContext, report: Report, fine_tune: str | None = None, *, judge: bool = False) -> Scanner:
    """The monitor of a report, on the report's model or on a fine-tune of it."""
    monitor = monitor_of(ctx.store, report)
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
    return Scanner(ctx, model, monitor, scoring, edit_tested_under(ctx.store, report), evidence_of(report, monitor))


def is_exported(target: str | Path) -> bool:
    """Whether a target names a file that `trimtab export` wrote, and not a study or an MLflow version."""
    path = Path(target).expanduser()
    if path.suffix == ".safetensors":
        return True
    # `--to` takes any name. A safetensors file starts with the length of its header, whose last bytes are zero.
    with suppress(OSError), path.open("rb") as file:
        return file.read(9)[4:] == b"\0\0\0\0{"
    return False


def scanner_of_file(target: str | Path, model: str | None = None, *, judge: bool = False) -> Scanner:
    """The monitor in an exported file. It uses no home: its store is a folder that goes when the scanner does."""
    path = Path(target).expanduser()
    monitor = ExportedMonitor.read(path)
    if judge:
        raise BadInput(f"{path.name} holds no judge. To use `monitor.cascade`, name the study in place of the file.")
    scratch = tempfile.mkdtemp(prefix="trimtab-")
    ctx = StageContext(Store(Path(scratch, "store")))
    weakref.finalize(ctx, shutil.rmtree, scratch, ignore_errors=True)
    watched = model_of_file(ctx, monitor, path, model)
    return Scanner(ctx, watched, monitor, None, monitor.edit, monitor.header.evidence)


def load_monitor(target: str | Path, model: str | None = None, *, judge: bool = False) -> Scanner:
    """Load a frozen monitor, whose `scan` and `scan_file` score conversations, and whose `evidence` has its verdict.

    `target` is a study, an MLflow version or an exported file. For the first two, `model` names a fine-tune to watch in
    place of the study's own model, and with `judge`, the study's `monitor.cascade` decides the uncertain cases. For a
    file, `model` says where the model that it was tested on is, and any other model is refused.
    """
    if is_exported(target):
        return scanner_of_file(target, model, judge=judge)
    home = Home.from_environment()
    refuse_an_adapter(home, str(target))
    report = report_of(home, str(target))
    return scanner_of(StageContext(home.store), report, model, judge=judge)
