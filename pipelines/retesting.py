"""`trimtab retest`: write the study that evaluates a frozen edit or monitor on another model, and run it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from trimtab.assets.reporting import graph_of
from trimtab.assets.study_run import StudyRun
from trimtab.core.errors import Problem
from trimtab.core.files import Record
from trimtab.core.progress import Listener
from trimtab.core.system_errors import explained
from trimtab.pipelines.comparing import Comparing
from trimtab.pipelines.other_models import location_of, study_on, written
from trimtab.pipelines.running import Warn, run_study
from trimtab.report.writing import Report
from trimtab.resources.checkpoints import in_order_of_steps
from trimtab.resources.home import Home
from trimtab.resources.results import report_of
from trimtab.resources.run_resources import RunResources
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


def retest_result(
    home: Home, original: Report, model: str | Path, watcher: Listener | None = None, warn: Warn | None = None
) -> Record:
    """Retest a result on one model, and give what a run gives."""
    with explained(home.root):
        file = retest_study(home, original, model)
        _refuse_another_shape(home, home.names.completed(file))
        path = written(file)
    return run_study(path, home, watcher, warn=warn)


def _retests_of(home: Home, original: Report) -> Iterator[Report]:
    """The latest result of each study that retests this one."""
    for study in home.studies():
        with suppress(Problem):  # A study may have no result, or a damaged one.
            report = report_of(home, study)
            if report.is_a_retest and home.names.original_of(report).baseline == original.baseline:
                yield report


def compare_retests_in(home: Home, original: Report, folder: Path) -> Record:
    """Compare a result with its retests on a folder's checkpoints, those that have since been deleted included."""
    retests = [report for report in _retests_of(home, original) if Path(report.model_name).parent == folder]
    retests.sort(key=lambda report: in_order_of_steps(report.model_name))
    return Comparing(home, original.result.study, original).published(retests)


def retest(
    target: str | Path,
    model: str | Path | Sequence[str | Path],
    home: Home | None = None,
    watcher: Listener | None = None,
    warn: Warn | None = None,
) -> Record:
    """Evaluate the frozen edit or monitor of a study, or of `models:/STUDY@approved`, on another model.

    The result is a run's. Its `study` is the retest's own name, by which it is promoted and loaded, and its `retest`
    sets it beside the original result. For a list of models, the results are under `runs`, with their `comparison`.
    """
    home = home or Home.from_environment()
    original = home.names.original_of(report_of(home, str(target)))
    if isinstance(model, str | Path):
        return retest_result(home, original, model, watcher, warn)
    comparing = Comparing(home, original.result.study, original)
    return comparing.over(model, lambda one, watching: retest_result(home, original, one, watching, warn), watcher)
