"""The Dagster instance of a home."""

from pathlib import Path

import dagster as dg
import yaml

from trimtab.core.files import write_text
from trimtab.resources.home import Home

_SETTINGS = {
    "telemetry": {"enabled": False},
    "nux": {"enabled": False},
    # Progress goes to the run's own log. Capturing the terminal too would cost two processes for each step.
    "compute_logs": {"module": "dagster._core.storage.noop_compute_log_manager", "class": "NoOpComputeLogManager"},
    "concurrency": {"runs": {"max_concurrent_runs": 1}},
}


def dagster_home(home: Home) -> Path:
    """The instance's folder. Its dagster.yaml is written once, and is then the user's to edit."""
    folder = home.root / "dagster"
    if not (folder / "dagster.yaml").exists():
        write_text(folder / "dagster.yaml", yaml.safe_dump(_SETTINGS))
    return folder


def open_instance(home: Home) -> dg.DagsterInstance:
    with home.lock("dagster"):  # The first to open it creates its databases.
        instance = dg.DagsterInstance.from_config(str(dagster_home(home)))
        instance.get_runs_count()
        instance.get_asset_keys(limit=1)
    return instance
