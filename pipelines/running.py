"""Run a study, or its nightly evaluation, from Python. The command line is a thin layer over these."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import dagster as dg

from trimtab.assets.factory import RESOURCE_KEY, RUN
from trimtab.assets.nightly import NIGHTLY
from trimtab.assets.outline import with_settings
from trimtab.core.background import needing_later
from trimtab.core.errors import BadInput, Problem
from trimtab.core.progress import Listener
from trimtab.core.system_errors import explained, problem_in
from trimtab.pipelines.automation import has_an_edit, is_due_every_night
from trimtab.pipelines.instance import close_dead_runs, open_instance
from trimtab.pipelines.jobs import job_of
from trimtab.report.writing import Report
from trimtab.resources.home import Home
from trimtab.resources.naming import is_there
from trimtab.resources.pages import up_to_date
from trimtab.resources.run_resources import RunResources
from trimtab.study.overrides import as_overrides

Warn = Callable[[str], None]

_INTERRUPTIONS = ("KeyboardInterrupt", "DagsterExecutionInterruptedError")
_QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
_SLOW_IMPORTS = (
    "trimtab.data_contracts.suites",
    "trimtab.model.loading",
    "trimtab.backends.exact.engine",
    "mlflow",
    "mlflow.store.tracking.sqlalchemy_store",
    "trimtab.display.charts",
)
"""What a run that is not cached imports on its way. It does so earlier, while weights are being hashed or loaded."""


def _failure(home: Home, result: dg.ExecuteInProcessResult) -> BaseException:
    """The first thing that went wrong. Only a fault in trimtab itself comes with a traceback."""
    failures: list[Any] = [event.step_failure_data for event in result.get_step_failure_events()]
    told = [failure.user_failure_data.metadata for failure in failures if failure.user_failure_data]
    for metadata in told:
        if "problem" in metadata:
            kind = BadInput if metadata["exit_code"].value == BadInput.exit_code else Problem
            return kind(metadata["problem"].value)
    details: list[Any] = [event.event_specific_data for event in result.all_events]
    errors: list[Any] = [detail.error for detail in details if getattr(detail, "error", None)]
    if any(error.cls_name in _INTERRUPTIONS for error in errors):
        return KeyboardInterrupt()
    known = problem_in("".join(error.to_string() for error in errors), home.root)
    trace = "".join((error.cause or error).to_string() for error in errors[:1])
    return known or Problem(f"The Dagster run {result.run_id} failed.\n{trace}")


def _launch(
    home: Home,
    kind: str,
    study: str,
    reference: str,
    watcher: Listener | None,
    overrides: Sequence[str],
    warn: Warn | None,
) -> Any:
    config: dict[str, Any] = dict(_QUIET)
    if overrides:
        config["resources"] = {RESOURCE_KEY: {"config": {"settings": list(overrides)}}}
    with open_instance(home) as instance:
        close_dead_runs(home, instance)
        if home.settings.celery:
            named = {"kind": kind, "study": study, "reference": reference}
            job = dg.build_reconstructable_job(job_of.__module__, job_of.__name__, None, named)
            return dg.execute_job(job, instance, config)
        run_id = str(uuid.uuid4())
        with RunResources.open(home, run_id, watcher) as resources, needing_later(*_SLOW_IMPORTS):
            resources.warn = warn
            local = job_of(kind, study, reference, resources)
            return local.execute_in_process(config, instance, raise_on_error=False, run_id=run_id)


def execute(
    home: Home,
    kind: str,
    study: str,
    reference: str,
    watcher: Listener | None,
    overrides: Sequence[str] = (),
    warn: Warn | None = None,
) -> dict[str, Any]:
    """Run one of a study's jobs, and give the `result` in its metadata."""
    try:
        with explained(home.root):
            result = _launch(home, kind, study, reference, watcher, overrides, warn)
    except dg.DagsterExecutionInterruptedError:
        raise KeyboardInterrupt from None
    shown = [event.materialization.metadata for event in result.get_asset_materialization_events()]
    is_a_stored_night = kind == NIGHTLY and shown  # A night that did not pass fails its run, and has a result.
    if not (result.success or is_a_stored_night):
        raise _failure(home, result)
    found = next(metadata["result"].value for metadata in shown if "result" in metadata)
    if home.settings.celery and "report" in found:  # That copy is on a worker's disk, so make one here.
        report = home.store.find(Report, f"report/{Path(found['report']).parent.name}")
        if report:
            found["report"] = str(up_to_date(home, report).page)
    return {**found, "forward_tokens": sum(metadata["forward_tokens"].value for metadata in shown)}


def run_study(
    study: str | Path,
    home: Home | None = None,
    watcher: Listener | None = None,
    *,
    set: Mapping[str, Any] | Sequence[str] = (),
    warn: Warn | None = None,
) -> dict[str, Any]:
    """Materialize every asset of a study, as a run in the home's Dagster history.

    `set` replaces settings of the study's file for this run. It maps dotted keys to values, or lists KEY=VALUE texts.
    `warn` is told, before any weights are loaded, if the study has too few held-out groups to be supported.
    """
    home = home or Home.from_environment()
    overrides = as_overrides(set)
    with explained(home.root):
        file = home.names.load(study)
        with_settings(file, overrides)  # Settings that are refused must not be recorded, since they may hold a secret.
        file = home.register(file)
    return execute(home, RUN, file.name, file.reference, watcher, overrides, warn)


def run_nights(studies: Sequence[str], home: Home, watcher: Listener | None = None) -> list[dict[str, Any]]:
    """Do now what the schedule does, for these studies or else for all that have an edit."""
    named = [home.follow(study) for study in studies]
    nights = []
    known = home.studies()
    # As in Dagster, a study whose file is gone keeps its nights only if it was approved.
    current = [name for name, file in known.items() if is_there(file) or home.history(name).was_promoted]
    for name in named or [name for name in current if is_due_every_night(home, name)]:
        if not has_an_edit(home, name):
            raise BadInput(f"{name} has no frozen edit or monitor to evaluate again. Run the study first.")
        if watcher:
            watcher(f"Testing {name} again, on today's model and data", 0, 0)
        try:
            nights.append(execute(home, NIGHTLY, name, known[name], watcher))
        except Problem as problem:
            nights.append({"study": name, "passed": False, "summary": str(problem)})
    return nights
