"""The nightly schedule, and the sensors."""

from collections.abc import Iterator, Mapping, Sequence

import dagster as dg

from trimtab.assets.factory import RUN
from trimtab.assets.nightly import NIGHTLY, accepted_report
from trimtab.core.errors import Problem
from trimtab.pipelines.instance import close_dead_runs
from trimtab.resources.home import Home
from trimtab.resources.run_resources import RunResources
from trimtab.study.sources import data_names, files_digest


def has_an_edit(home: Home, study: str) -> bool:
    """Whether a study has something for a nightly run to evaluate.

    A study whose stored result is damaged counts, so that its own nightly run fails and no other is stopped.
    """
    try:
        return accepted_report(RunResources.at(home), study) is not None
    except Problem:
        return True


def is_due_every_night(home: Home, study: str) -> bool:
    """Whether a study is evaluated nightly without being named.

    A training run leaves many checkpoints, so a study with `like` or `retest` is evaluated only once it is approved.
    """
    try:
        report = accepted_report(RunResources.at(home), study)
        if report is None or home.history(study).was_promoted:
            return report is not None
        settings = report.study_file.study
        return not (settings.like or settings.retest)
    except Problem:  # As in `has_an_edit`.
        return True


def _changed(home: Home, study: str, reference: str) -> str | None:
    """A key for the study's files as they stand, if they differ from those of its latest result."""
    try:
        latest = home.history(study).latest
        file = home.names.load(reference)
    except Problem:
        return None
    if latest is None:
        return None
    files = files_digest(file, data_names(file))
    return f"{study} {latest['time']} {files}" if files != latest["files"] else None


def automation(home: Home, studies: Mapping[str, str], jobs: Sequence[dg.JobDefinition]) -> dg.Definitions:
    """The schedules and sensors of these studies, whose files are given by name.

    Each study gets a run of its own, so that one's failure stops no other.
    """
    nightly = home.settings.nightly
    own = {kind: [job for job in jobs if job.name.startswith(f"{kind}_")] for kind in (RUN, NIGHTLY)}

    def schedule(job: dg.JobDefinition) -> dg.ScheduleDefinition:
        study = job.name.removeprefix(f"{NIGHTLY}_")
        return dg.ScheduleDefinition(
            job.name,
            job=job,
            cron_schedule=nightly.cron,
            execution_timezone=nightly.timezone,
            default_status=dg.DefaultScheduleStatus.RUNNING,
            should_execute=lambda _: is_due_every_night(home, study),
            description="Evaluate the frozen edit again, if the study has one.",
        )

    status = dg.DefaultSensorStatus.RUNNING if home.settings.watch else dg.DefaultSensorStatus.STOPPED

    @dg.sensor(jobs=own[RUN], default_status=status)
    def changed_studies() -> Iterator[dg.RunRequest]:
        """Run a study again when its file or one of its data files has changed."""
        for study in (job.name.removeprefix(f"{RUN}_") for job in own[RUN]):
            if key := _changed(home, study, studies[study]):
                yield dg.RunRequest(key, job_name=f"{RUN}_{study}")

    @dg.sensor(default_status=dg.DefaultSensorStatus.RUNNING)
    def dead_runs(context: dg.SensorEvaluationContext) -> None:
        """Mark killed runs as failed, which frees their slots in the GPU pool."""
        if home.root.is_dir():  # The first run creates the home.
            close_dead_runs(home, context.instance)

    return dg.Definitions(schedules=list(map(schedule, own[NIGHTLY])), sensors=[changed_studies, dead_runs])
