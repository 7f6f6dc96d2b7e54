"""The Dagster instance of a home."""

import tempfile
from pathlib import Path

import dagster as dg
import yaml

from trimtab.core.files import write_whole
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


def _create_databases(folder: Path) -> None:
    """Elsewhere first, since a database whose creation is cut short never opens."""
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
        with dg.DagsterInstance.local_temp(scratch, overrides={"telemetry": {"enabled": False}}) as instance:
            instance.get_runs_count()
            instance.get_asset_keys(limit=1)
            instance.all_instigator_state()
        for name in ("schedules", "history"):
            if not (folder / name).exists():
                Path(scratch, name).rename(folder / name)


def dagster_home(home: Home) -> Path:
    """The instance's folder. Its dagster.yaml is written once, and is then the user's to edit."""
    folder = home.root / "dagster"
    with home.lock("dagster"):
        if not (folder / "dagster.yaml").exists():
            write_whole(folder / "dagster.yaml", yaml.safe_dump(_SETTINGS).encode())
        if not (folder / "history").exists():
            _create_databases(folder)
    return folder


def open_instance(home: Home) -> dg.DagsterInstance:
    return dg.DagsterInstance.from_config(str(dagster_home(home)))


def close_dead_runs(home: Home, instance: dg.DagsterInstance) -> None:
    """Dagster cannot tell that a local run was killed, and would keep its slot for good."""
    with home.lock("gc"):
        for run_id, alive, lock in unfinished_runs(home):
            if not alive:
                lock.unlink(missing_ok=True)
                # In a cluster the process held one step, which another worker takes up.
                if not home.settings.celery and (run := instance.get_run_by_id(run_id)) and not run.is_finished:
                    instance.report_run_failed(run, "The process of this run has died.")
