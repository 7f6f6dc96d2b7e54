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
from trimtab.kinds.steer.exporting import exported_path
from trimtab.pipelines.running import execute
from trimtab.resources.edits import choice_of, edit_report
from trimtab.resources.home import Home
from trimtab.resources.results import model_of
from trimtab.stages.stage_context import StageContext


def refuse_unless_free(to: Path) -> None:
    if to.is_symlink() or (to.exists() and not (to.is_dir() and not any(to.iterdir()))):
        raise BadInput(f"{to} exists already, and trimtab overwrites nothing. Give --to a new path.")


def export(
    home: Home, target: str, name: str, to: Path, watcher: Listener | None = None, runtime: str | None = None
) -> Record:
    if name not in EXPORTERS:
        raise BadInput(f"There is no format {name!r}. The formats are {', '.join(EXPORTERS)}.")
    if runtime not in (None, *RUNTIMES):
        raise BadInput(f"There is no runtime {runtime!r}. The runtimes are {', '.join(RUNTIMES)}.")
    wanted = Export.model_validate({"format": name, "runtime": runtime})
    refuse_unless_free(to := to.expanduser().absolute())
    report, ctx = edit_report(home, target), StageContext(home.store)
    edit, source = choice_of(home, report).edit, model_of(ctx, report).source(ctx)
    runtimes_for(wanted, edit, source)  # It refuses before a run is started.
    if to.resolve().is_relative_to(source.folder.resolve()):
        raise BadInput(f"{to} is inside the original model's folder, which trimtab leaves as it is.")
    result = execute(home, f"{EXPORT}_{wanted.label}", report.result.study, target, watcher)
    files, single = home.store.open(Artifact, Reference(**result.pop("artifact"))), EXPORTERS[name].file
    to = to / single if single and to.is_dir() else to
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=to.parent, prefix=".trimtab") as scratch:
            (draft := Path(scratch, "new")).mkdir()
            for file in result["files"]:
                destination = draft / exported_path(file)
                destination.parent.mkdir(exist_ok=True)
                shutil.copyfile(files.folder / file, destination)
            refuse_unless_free(to)
            (draft / single if single else draft).rename(to)
    except OSError as error:
        raise BadInput(f"{to} could not be written: {error.strerror}.") from error
    return result | {"path": str(to)}
