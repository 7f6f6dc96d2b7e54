"""Find a concept's direction in a language model, steer with it, and get evidence that it is real."""

import os
from importlib import import_module
from typing import Any

__version__ = "0.3.0"

# These libraries report their use to their makers unless told otherwise before they are imported. A value that the
# host program has set is kept.
os.environ.setdefault("DAGSTER_DISABLE_TELEMETRY", "1")
os.environ.setdefault("GX_ANALYTICS_ENABLED", "false")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")

_PUBLIC = {
    "run": "pipelines.running:run_study",
    "check": "pipelines.checking:check_study",
    "diff": "pipelines.diffing:diff",
    "retest": "pipelines.retesting:retest",
    "run_on_models": "pipelines.comparing:run_on_models",
    "probe_network": "pipelines.probing:probe_network",
    "probe_arrays": "pipelines.probing:probe_arrays",
    "load_eraser": "resources.erasers:load_eraser",
    "scores": "resources.results:scores",
    "load": "resources.edits:load",
    "load_direction": "resources.results:load_direction",
    "find_adapter": "resources.results:find_adapter",
    "load_monitor": "resources.monitors:load_monitor",
    "definitions": "pipelines.definitions:embedded",
    "extractor": "methods.extractors:extractor",
    "Contrast": "methods.extractors:Contrast",
    "scorer": "methods.scorers.base:scorer",
    "TextScorer": "methods.scorers.base:TextScorer",
    "Problem": "core.errors:Problem",
    "BadInput": "core.errors:BadInput",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    """Each public name is imported when it is first used."""
    if name not in _PUBLIC:
        raise AttributeError(f"module 'trimtab' has no attribute {name!r}")
    module, _, attribute = _PUBLIC[name].partition(":")
    return getattr(import_module(f"trimtab.{module}"), attribute)
