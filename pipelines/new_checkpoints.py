"""The sensor that retests approved results on each new checkpoint, and the job that it launches."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import dagster as dg

from trimtab.assets.failure import ExplainedFailure
from trimtab.audit.history import artifact_of
from trimtab.core.errors import BadInput, Problem
from trimtab.core.hashing import digest
from trimtab.pipelines.retesting import compare_retests_in, retest_result
from trimtab.report.writing import Report
from trimtab.resources.checkpoints import Checkpoint, checkpoints_in
from trimtab.resources.home import Home
from trimtab.resources.settings import CheckpointFolder

RETEST_CHECKPOINT = "retest_checkpoint"


class RetestConfig(dg.Config):
    study: str
    report: str
    """The key of the report whose edit or monitor is retested."""
    checkpoint: str


def _approved_results(home: Home, studies: Sequence[str] | None, notes: list[str]) -> list[Report]:
    """The results that these studies' approved edits and monitors were chosen in. `notes` is told of any that fail."""
    found: dict[tuple[str, str], Report] = {}
    for study in studies or sorted(home.studies()):
        try:
            approved = home.history(study).approved
            report = home.store.open(Report, artifact_of(approved)) if approved else None
            if report and report.watched and not report.adapters:
                original = home.names.original_of(report)
                found.setdefault((original.result.study, original.baseline), original)
            elif studies:
                notes.append(f"{study} has no approved edit or monitor.")
        except Problem as problem:
            notes.append(f"{study}: {problem}")
    return list(found.values())


def _request(original: Report, checkpoint: Checkpoint) -> dg.RunRequest:
    """Dagster launches one run for each key, however often it is asked for."""
    study, folder = original.result.study, str(checkpoint.folder)
    config = RetestConfig(study=study, report=original.key, checkpoint=folder)
    return dg.RunRequest(
        run_key=digest([study, original.baseline, folder, checkpoint.version])[:16],
        run_config=dg.RunConfig(ops={"retest": config}),
        tags={"study": study, "checkpoint": checkpoint.folder.name},
    )


def _requests(home: Home, watched: CheckpointFolder, notes: list[str]) -> Iterator[dg.RunRequest]:
    contents = checkpoints_in(watched.folder, watched.quiet_seconds)
    notes += [f"{folder}: {reason}" for folder, reason in contents.passed_over.items()]
    originals = _approved_results(home, watched.studies, notes)
    for checkpoint in contents.ready:
        for original in originals:
            yield _request(original, checkpoint)


def _retested(home: Home, config: RetestConfig, context: Any) -> dict[str, Any]:
    """Retest one checkpoint, compare it with those beside it, and give the metadata that says how it went."""
    original = home.store.find(Report, f"report/{config.report}")
    if original is None or original.result.study != config.study:
        raise BadInput(f"{config.study} has no intact report {config.report}.")
    if not Path(config.checkpoint).is_dir():
        raise BadInput(f"The checkpoint {config.checkpoint} is gone. Have the trainer keep its checkpoints for longer.")
    result = retest_result(home, original, config.checkpoint, warn=context.log.warning)
    context.log.info(f"{result['study']}: {result['verdict']}")
    compared = compare_retests_in(home, original, Path(config.checkpoint).parent)
    return {
        "study": result["study"],
        "verdict": result["verdict"],
        "worse": result["retest"]["worse"],
        "report": dg.MetadataValue.path(result["report"]),
        "comparison": dg.MetadataValue.path(compared["report"]),
        "mlflow": dg.MetadataValue.url(compared["mlflow"]),
    }


def checkpoint_definitions(home: Home) -> dg.Definitions:
    """The sensor and its job. There are none unless the home's settings name a folder under `checkpoints`."""
    folders = home.settings.checkpoints
    if not folders:
        return dg.Definitions()

    @dg.op(pool="gpu")
    def retest(context: dg.OpExecutionContext, config: RetestConfig) -> None:
        """Run the retest's study as a run of its own, since the loaded definitions have no job for a new study."""
        try:
            context.add_output_metadata(_retested(home, config, context))
        except Problem as problem:
            raise ExplainedFailure(problem, "The checkpoint could not be retested.") from None

    # In a cluster this step only waits for the study's steps, so it must not hold one of their workers.
    @dg.job(name=RETEST_CHECKPOINT, executor_def=dg.in_process_executor)
    def job() -> None:
        """Retest one result on one checkpoint. Nothing is promoted."""
        retest()

    @dg.sensor(job=job, default_status=dg.DefaultSensorStatus.RUNNING)
    def new_checkpoints(context: dg.SensorEvaluationContext) -> dg.SensorResult:
        """Retest each approved edit and monitor once on each checkpoint that has been written in full."""
        notes: list[str] = []
        requests = {one.run_key: one for watched in folders for one in _requests(home, watched, notes)}
        asked_for = set((context.cursor or "").split())
        new = [request for key, request in requests.items() if key not in asked_for]
        nothing_new = None if new else " ".join(["There is no new checkpoint for an approved result.", *notes])
        return dg.SensorResult(new, nothing_new, cursor=" ".join(map(str, requests)))

    return dg.Definitions(jobs=[job], sensors=[new_checkpoints])
