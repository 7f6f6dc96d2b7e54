"""Find a concept's direction in a language model, steer with it, and get evidence that it is real."""

import os
from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# These libraries report their use to their makers unless told otherwise before they are imported.
os.environ.update(
    DAGSTER_DISABLE_TELEMETRY="1",
    GX_ANALYTICS_ENABLED="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    MLFLOW_DISABLE_TELEMETRY="true",
)
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")

_PUBLIC = {"load": "resources.results"}


def __getattr__(name: str) -> Any:
    """Each public name is imported when it is first used."""
    if name not in _PUBLIC:
        raise AttributeError(f"module 'trimtab' has no attribute {name!r}")
    return getattr(import_module(f"trimtab.{_PUBLIC[name]}"), name)
