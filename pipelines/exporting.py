"""Export an edit, and put the files where the user asks."""

import shutil
import tempfile
from pathlib import Path

from trimtab.assets.exporting import EXPORT
from trimtab.core.artifact import Artifact, Reference
from trimtab.core.errors import BadInput
from trimtab.core.files import Record
from trimtab.core.progress import Listener
from trimtab.export import EXPORTERS, Export, runtimes_for
from trimtab.export.runtimes import RUNTIMES
from trimtab.kinds.steer.exporting import ExportedFiles, exported_path
from trimtab.pipelines.running import execute
from trimtab.resources.edits import choice_of, edit_report, model_to_edit
from trimtab.resources.home import Home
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


def _copy_out(files: Artifact[ExportedFiles], to: Path) -> Path:
    """Copy an export out of the store, and give its new path. The copy appears whole or not at all."""
    single_file = EXPORTERS[files.result.format].file
    if single_file and to.is_dir():
        to = to / single_file
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=to.parent, prefix=".trimtab") as scratch:
            draft = Path(scratch, "new")
            for name in files.result.files:
                destination = draft / exported_path(name)
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(files.folder / name, destination)
            require_unused(to)  # Something may have been put there while the export was made.
            finished = draft / single_file if single_file else draft
            finished.rename(to)
    except OSError as error:
        raise BadInput(f"{to} could not be written: {error.strerror}.") from error
    return to


def export(
    home: Home, target: str, name: str, to: Path, watcher: Listener | None = None, runtime: str | None = None
) -> Record:
    """Write the edit of a study or of an MLflow version to a new path, in the format called `name`."""
    wanted = _wanted(name, runtime)
    to = to.expanduser().absolute()
    require_unused(to)
    ctx = StageContext(home.store)
    report = edit_report(home, target)
    edit = choice_of(home, report).edit
    source = model_to_edit(ctx, report).source(ctx)
    runtimes_for(wanted, edit, source)  # This refuses a format that cannot hold the edit, before a run is started.
    if to.resolve().is_relative_to(source.folder.resolve()):
        raise BadInput(f"{to} is inside the original model's folder, which trimtab leaves as it is.")

    result = execute(home, f"{EXPORT}_{wanted.label}", report.result.study, target, watcher)
    files = home.store.open(Artifact.holding(ExportedFiles), Reference(**result.pop("artifact")))
    return result | {"path": str(_copy_out(files, to))}
