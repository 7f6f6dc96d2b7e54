"""Log a comparison of models to MLflow, as one run in the study's experiment."""

import re
import time
from collections.abc import Iterator
from pathlib import Path

from trimtab.core.artifact import Artifact
from trimtab.core.hashing import digest
from trimtab.report.comparison import COMPARISON_PAGE, ModelComparison
from trimtab.resources.registry import ModelRegistry

COMPARISON = "comparison"
FOLDER = "comparisons"
"""The folder of the comparisons' copies, both in the home and on the overview's server."""


def comparison_path(key: str) -> str:
    return f"{FOLDER}/{key}/{COMPARISON_PAGE}"


def _points(compared: ModelComparison) -> Iterator[tuple[str, float, int]]:
    """Each metric's name, value and step. A model's step is its place in the table, so MLflow draws one curve."""
    for step, model in enumerate(compared.models):
        if model.outcome:
            yield "supported", float(model.outcome == "supported"), step
        for section in model.sections:
            for figure in section.figures:
                words = re.findall(r"[a-z0-9]+", figure.name.lower().replace("'", "").removeprefix("the "))
                name = "_".join([section.key, *words])
                yield name, figure.interval.value, step
                yield f"{name}_low", figure.interval.low, step
                yield f"{name}_high", figure.interval.high, step


def log_comparison(registry: ModelRegistry, artifact: Artifact[ModelComparison], files: list[Path]) -> str:
    """Log the page, the table and the chart as files and the figures as metrics, and give the run's address."""
    from mlflow.entities import Metric

    compared = artifact.result
    models = {f"model_{step}": model.model for step, model in enumerate(compared.models)}
    same_figures = digest(compared)[:32]  # Comparisons that differ only in their links share a run.
    served = registry.home.addresses.served(comparison_path(artifact.key))
    address = registry.log(
        compared.study, COMPARISON, same_figures, page=artifact.key, files=files, values=models, report=served
    )
    run_id = address.rpartition("/")[2]
    with registry._writing() as client:
        if not client.get_run(run_id).data.metrics:
            now = int(time.time() * 1000)
            client.log_batch(run_id, [Metric(name, value, now, step) for name, value, step in _points(compared)])
    return address
