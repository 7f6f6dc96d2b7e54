"""The Dagster instance of a home."""

import tempfile
from pathlib import Path

import dagster as dg
import yaml

from trimtab.core.files import write_whole
from trimtab.pipelines.event_log import OpenEventLog
from trimtab.resources.home import Home
from trimtab.resources.run_resources import unfinished_runs

_SETTINGS = {
    "telemetry": {"enabled": False},
    "nux": {"enabled": False},
    # Progress goes to the run's own log. Capturing the terminal too would cost two processes for each step.
    "compute_logs": {"module": "dagster._core.storage.noop_compute_log_manager", "class": "NoOpComputeLogManager"},
    # A run keeps its model loaded between steps, so it is whole runs that take a slot.
    "concurrency": {"pools": {"granularity": "run", "default_limit": 1}},
    "run_monitoring": {"enabled": True, "free_slots_after_run_end_seconds": 60},
}
_STORAGE_KEYS = ("storage", "run_storage", "event_log_storage", "schedule_storage", "instance_class")
"""The keys of dagster.yaml with which a user can choose where Dagster keeps its history."""


def _create_databases(folder: Path) -> None:
    """Create the databases in a scratch folder first, since one whose creation is cut short never opens."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
        with dg.DagsterInstance.local_temp(scratch, overrides={"telemetry": {"enabled": False}}) as instance:
            instance.get_runs_count()
            instance.get_asset_keys(limit=1)
            instance.all_instigator_state()
        for name in ("schedules", "history"):
            if not (folder / name).exists():
                Path(scratch, name).rename(folder / name)


def dagster_home(home: Home) -> Path:
    """The instance's folder, which is created if need be. Its dagster.yaml is written once, for the user to edit."""
    folder = home.root / "dagster"
    with home.lock("dagster"):
        if not (folder / "dagster.yaml").exists():
            write_whole(folder / "dagster.yaml", yaml.safe_dump(_SETTINGS).encode())
        if not (folder / "history").exists():
            _create_databases(folder)
    return folder


def open_instance(home: Home) -> dg.DagsterInstance:
    """The home's Dagster instance. Use it in a `with` statement, which closes its databases."""
    folder = dagster_home(home)
    settings = yaml.safe_load((folder / "dagster.yaml").read_text()) or {}
    if any(key in settings for key in _STORAGE_KEYS):
        return dg.DagsterInstance.from_config(str(folder))
    event_log = {
        "module": OpenEventLog.__module__,
        "class": OpenEventLog.__name__,
        "config": {"base_dir": str(folder / "history" / "runs")},
    }
    # Despite its name, this method opens the folder that it is given, and deletes nothing.
    return dg.DagsterInstance.local_temp(str(folder), overrides={"event_log_storage": event_log})


def close_dead_runs(home: Home, instance: dg.DagsterInstance) -> None:
    """Mark the runs whose process has died as failed. Dagster cannot tell, and would keep their slots for good."""
    with home.lock("gc"):
        for run_id, alive, lock in unfinished_runs(home):
            if alive:
                continue
            lock.unlink(missing_ok=True)
            if home.settings.celery:  # In a cluster the process held one step, which another worker takes up.
                continue
            run = instance.get_run_by_id(run_id)
            if run and not run.is_finished:
                instance.report_run_failed(run, "The process of this run has died.")
