"""Run or check a study from Python. The command line is a thin layer over these."""

from pathlib import Path
from typing import Any

import dagster as dg

from trimtab.assets.data import data_summary
from trimtab.assets.factory import WORKSHOP, job_name, study_definitions
from trimtab.assets.graph import Run
from trimtab.core.errors import BadInput, Problem
from trimtab.core.progress import Listener
from trimtab.pipelines.instance import open_instance
from trimtab.resources.home import Home
from trimtab.resources.workshop import Workshop
from trimtab.study.loading import load_study

_QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


def _failure(result: dg.ExecuteInProcessResult) -> Problem:
    """The first thing that went wrong. Only a fault in trimtab itself comes with a traceback."""
    told = [check.metadata for check in result.get_asset_check_evaluations() if not check.passed]
    failures: list[Any] = [event.step_failure_data for event in result.get_step_failure_events()]
    told += [failure.user_failure_data.metadata for failure in failures if failure.user_failure_data]
    for metadata in told:
        if "problem" in metadata:
            kind = BadInput if metadata["exit_code"].value == BadInput.exit_code else Problem
            return kind(metadata["problem"].value)
    errors = [(failure.error.cause or failure.error).to_string() for failure in failures]
    return Problem(f"The Dagster run {result.run_id} failed.\n{''.join(errors[:1])}")


def check_study(reference: str | Path, home: Home | None = None) -> dict[str, Any]:
    """Read the study and its data, and hold them to every contract that needs no model."""
    home = home or Home.from_environment()
    run = Run(home.named(load_study(reference)), Workshop.at(home), without={"model"})
    for name, one in run.steps.items():
        if one.source:
            run.verified(name)
    return {"study": run.file.name, "data": data_summary(run.verified("contrast_set"), run.verified("prompt_set"))}


def run_study(reference: str | Path, home: Home | None = None, watcher: Listener | None = None) -> dict[str, Any]:
    """Materialize every asset of a study, as a run in the home's Dagster history."""
    home = home or Home.from_environment()
    file, workshop = home.enrol(load_study(reference)), Workshop.at(home, watcher)
    bound = dg.Definitions(resources={WORKSHOP: workshop})
    job = dg.Definitions.merge(study_definitions(file), bound).resolve_job_def(job_name(file.name))
    with open_instance(home) as instance:
        result = job.execute_in_process(_QUIET, instance, raise_on_error=False)
    if not result.success:
        raise _failure(result)
    report = result.asset_materializations_for_node(f"{file.name}__report")[0]
    return {**report.metadata["result"].value, "forward_tokens": workshop.bench.meter.forward_tokens}  # type: ignore[dict-item]
