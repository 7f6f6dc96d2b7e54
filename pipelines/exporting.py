"""Export an edit or a monitor, and put the files where the user asks."""

import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from trimtab.assets.exporting import EXPORT, record_export
from trimtab.core.artifact import Artifact, Reference
from trimtab.core.errors import BadInput
from trimtab.core.files import Record
from trimtab.core.progress import Listener
from trimtab.export import EXPORTERS, Export, runtimes_for
from trimtab.export.runtimes import RUNTIMES
from trimtab.kinds.monitor.evidence import evidence_of
from trimtab.kinds.monitor.exporting import MONITOR_FILE, monitor_export, shared_location
from trimtab.kinds.steer.exporting import ExportedFiles, exported_path
from trimtab.model.source import ModelSource
from trimtab.model.spec import ModelLocation
from trimtab.pipelines.running import execute
from trimtab.report.writing import Report
from trimtab.resources.edits import choice_of, edit_report, model_to_edit
from trimtab.resources.home import Home
from trimtab.resources.monitors import edit_tested_under, monitor_of
from trimtab.resources.results import model_of, refuse_an_adapter, report_of
from trimtab.resources.run_resources import RunResources
from trimtab.stages.stage_context import StageContext


def require_unused(to: Path) -> None:
    """Refuse a path that writing to would overwrite something. An empty folder counts as unused."""
    is_empty_folder = to.is_dir() and not any(to.iterdir())
    if to.is_symlink() or (to.exists() and not is_empty_folder):
        raise BadInput(f"{to} exists already, and trimtab overwrites nothing. Give --to a new path.")


def _wanted(name: str, runtime: str | None) -> Export:
    if name not in EXPORTERS:
        raise BadInput(f"There is no format {name!r}. The formats are {', '.join(EXPORTERS)}.")
    if runtime not in (None, *RUNTIMES):
        raise BadInput(f"There is no runtime {runtime!r}. The runtimes are {', '.join(RUNTIMES)}.")
    return Export.model_validate({"format": name, "runtime": runtime})


def _copy_out(folder: Path, names: Iterable[str], single_file: str | None, to: Path) -> Path:
    """Copy an export out of the store, and give its new path. The copy appears whole or not at all."""
    if single_file and to.is_dir():
        to = to / single_file
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=to.parent, prefix=".trimtab") as scratch:
            draft = Path(scratch, "new")
            for name in names:
                destination = draft / exported_path(name)
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(folder / name, destination)
            require_unused(to)  # Something may have been put there while the export was made.
            finished = draft / single_file if single_file else draft
            finished.rename(to)
    except OSError as error:
        raise BadInput(f"{to} could not be written: {error.strerror}.") from error
    return to


def _require_outside(source: ModelSource, to: Path) -> None:
    if to.resolve().is_relative_to(source.folder.resolve()):
        raise BadInput(f"{to} is inside the original model's folder, which trimtab leaves as it is.")


def _export_monitor(home: Home, report: Report, wanted: Export, to: Path) -> Record:
    monitor = monitor_of(home.store, report)
    if wanted.format != "safetensors" or wanted.runtime:
        raise BadInput("Only trimtab runs a monitor, so export it with `--format safetensors` and no `--runtime`.")
    with RunResources.open(home, "export") as resources:
        ctx = resources.ctx
        model = model_of(ctx, report)
        source = model.source(ctx)
        _require_outside(source, to)
        location = source.spec.part(ModelLocation).model_copy(update={"revision": source.revision})
        location = shared_location(location, to if to.is_dir() else to.parent)
        exported = monitor_export(ctx, report, monitor, model, edit_tested_under(ctx.store, report), location)
        record_export(home, report, exported, [uri for uri in [report.direction_of("monitor")] if uri])
    evidence = evidence_of(report, monitor)
    return {
        **evidence.model_dump(include={"study", "verdict", "rules"}),
        "kind": wanted.format,
        "monitor": evidence.figures,
        "files": exported.result.files,
        "path": str(_copy_out(exported.folder, [MONITOR_FILE], MONITOR_FILE, to)),
    }


def export(
    home: Home,
    target: str,
    name: str,
    to: Path,
    watcher: Listener | None = None,
    runtime: str | None = None,
    monitor: bool = False,
) -> Record:
    """Write the edit of a study or of an MLflow version to a new path, in the format called `name`.

    Its monitor is written instead if `monitor` asks for that, or if the study has no `steer` section.
    """
    wanted = _wanted(name, runtime)
    to = to.expanduser().absolute()
    require_unused(to)
    refuse_an_adapter(home, target)
    report = report_of(home, target)
    if monitor or ("monitor" in report.sections and "steer" not in report.sections):
        return _export_monitor(home, report, wanted, to)

    ctx = StageContext(home.store)
    report = edit_report(home, target)
    edit = choice_of(home, report).edit
    source = model_to_edit(ctx, report).source(ctx)
    runtimes_for(wanted, edit, source)  # This refuses a format that cannot hold the edit, before a run is started.
    _require_outside(source, to)

    result = execute(home, f"{EXPORT}_{wanted.label}", report.result.study, target, watcher)
    files = home.store.open(Artifact.holding(ExportedFiles), Reference(**result.pop("artifact")))
    path = _copy_out(files.folder, files.result.files, EXPORTERS[files.result.format].file, to)
    return result | {"path": str(path)}
