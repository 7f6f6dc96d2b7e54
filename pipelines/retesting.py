"""`trimtab retest`: write the study that evaluates a frozen edit or monitor on another model, and run it."""

import shlex
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from trimtab.assets.reporting import graph_of
from trimtab.assets.study_run import StudyRun
from trimtab.core.errors import BadInput
from trimtab.core.files import Record
from trimtab.core.progress import Listener
from trimtab.core.system_errors import explained
from trimtab.model.spec import ModelLocation
from trimtab.pipelines.comparing import Comparing
from trimtab.pipelines.other_models import location_of, study_on, written
from trimtab.pipelines.running import Warn, run_study
from trimtab.report.writing import Report
from trimtab.resources.checkpoints import in_order_of_steps
from trimtab.resources.edits import asset_of_the_edit, edited_model
from trimtab.resources.home import Home
from trimtab.resources.results import report_of, retests_of
from trimtab.resources.run_resources import RunResources
from trimtab.stages.stage_context import StageContext
from trimtab.study.loading import StudyFile


def retest_study(home: Home, original: Report, model: str | Path) -> StudyFile:
    """The file of a result's retest on a model. It is not written yet."""
    study = original.result.study
    location = location_of(model, home.names.as_evaluated(original).study.model)
    return study_on(home, location, study, "retest", {"retest": {"study": study, "report": original.key}})


def _refuse_another_shape(home: Home, file: StudyFile) -> None:
    """The run would refuse it too, but only after it had registered the study and fetched and hashed the weights."""
    graph = graph_of(file.study)
    assert graph.retest
    StudyRun(file, graph, RunResources.without_weights(home)).early_value(graph.retest.shape_rule)


def study_under_an_edit(home: Home, original: Report, target: str) -> StudyFile:
    """The file of a monitor's retest on a model as another result has changed it. It is not written yet."""
    ctx = StageContext(home.store)
    report, _, model, edit = edited_model(ctx, home, target)
    retested: Record = {"study": original.result.study, "report": original.key}
    if edit.steps:
        retested["edit"] = {"study": report.result.study, "report": report.key, "asset": asset_of_the_edit(report)}
    location = model.source(ctx).spec.part(ModelLocation)
    settings = {"model": location.model_dump(exclude_none=True) | model.behaviour, "retest": retested}
    return study_on(home, location, original.result.study, "under", settings, label=report.result.study)


def _refuse_to_drop_an_edit(report: Report) -> None:
    """A retest starts from the original result, which has no edit. The edit needs a test of its own on a new model."""
    link = report.study_file.study.retest if report.is_a_retest else None
    if link and link.edit:
        of_the_edit = shlex.join(["trimtab", "retest", link.edit.study, "--model", "MODEL"])
        of_the_monitor = shlex.join(["trimtab", "retest", link.study, "--edit", "THAT_RETEST"])
        raise BadInput(
            f"{report.result.study} tests a monitor under the edit of {link.edit.study}, and that edit belongs to its "
            f"own model. Retest the edit on the new model, and then the monitor under that retest:\n"
            f"  {of_the_edit}\n  {of_the_monitor}"
        )


def _run(home: Home, write: Callable[[], StudyFile], watcher: Listener | None, warn: Warn | None) -> Record:
    with explained(home.root):
        file = write()
        _refuse_another_shape(home, home.names.completed(file))
        path = written(file)
    return run_study(path, home, watcher, warn=warn)


def retest_result(
    home: Home, original: Report, model: str | Path, watcher: Listener | None = None, warn: Warn | None = None
) -> Record:
    """Retest a result on one model, and give what a run gives."""
    return _run(home, partial(retest_study, home, original, model), watcher, warn)


def compare_retests_in(home: Home, original: Report, folder: Path) -> Record:
    """Compare a result with its retests on a folder's checkpoints, those that have since been deleted included."""
    retests = [report for report in retests_of(home, original) if Path(report.model_name).parent == folder]
    retests.sort(key=lambda report: in_order_of_steps(report.model_name))
    return Comparing(home, original.result.study, original).published(retests)


def retest(
    target: str | Path,
    model: str | Path | Sequence[str | Path] = (),
    home: Home | None = None,
    watcher: Listener | None = None,
    warn: Warn | None = None,
    *,
    edit: str | Path | None = None,
) -> Record:
    """Evaluate the frozen edit or monitor of a study, or of `models:/STUDY@approved`, on another model.

    The result is a run's. Its `study` is the retest's own name, by which it is promoted and loaded, and its `retest`
    sets it beside the original result. For a list of models, the results are under `runs`, with their `comparison`.

    With `edit` in place of a model, a monitor is evaluated on that target's model while the model has its edit.
    """
    has_model = isinstance(model, str | Path) or len(model) > 0
    if bool(edit) == has_model:
        raise BadInput("Give either `--model`, or for a monitor `--edit`, whose own model is then used.")
    home = home or Home.from_environment()
    report = report_of(home, str(target))
    original = home.names.original_of(report)
    if edit:
        return _run(home, partial(study_under_an_edit, home, original, str(edit)), watcher, warn)
    _refuse_to_drop_an_edit(report)
    if isinstance(model, str | Path):
        return retest_result(home, original, model, watcher, warn)
    comparing = Comparing(home, original.result.study, original)
    return comparing.over(model, lambda one, watching: retest_result(home, original, one, watching, warn), watcher)
