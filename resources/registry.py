"""MLflow: a registered model for each study, a version for each direction, and a run for each evaluation."""

import json
import logging
import os
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors.numpy import save_file

from trimtab.core.files import FORMAT
from trimtab.resources.home import Home
from trimtab.stages.directions import Directions
from trimtab.stages.report.writing import Report

CHOSEN = "chosen"
DEFAULT_PORT = 5000


def _metrics(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _metrics(value, f"{prefix}{name}_")
        elif isinstance(value, int | float):
            yield f"{prefix}{name}".removesuffix("_value"), value


@dataclass(frozen=True)
class Registry:
    home: Home

    @property
    def uri(self) -> str:
        return f"sqlite:///{self.home.root / 'mlflow' / 'mlflow.db'}"

    @property
    def artifacts(self) -> Path:
        return self.home.root / "mlflow" / "artifacts"

    @property
    def ui(self) -> str:
        return f"http://127.0.0.1:{os.environ.get('TRIMTAB_MLFLOW_PORT', DEFAULT_PORT)}"

    @cached_property
    def client(self) -> Any:
        from mlflow import MlflowClient

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        (self.home.root / "mlflow").mkdir(exist_ok=True)
        with self.home.lock("mlflow"):  # Two processes that create the database at once break it for good.
            client = MlflowClient(self.uri, self.uri)
            client.search_registered_models(max_results=1)
        return client

    def _experiment(self, study: str) -> str:
        if found := self.client.get_experiment_by_name(study):
            if found.lifecycle_stage == "deleted":
                self.client.restore_experiment(found.experiment_id)
            return found.experiment_id
        return self.client.create_experiment(study, (self.artifacts / study).as_uri())

    def _run(self, study: str, kind: str, key: str) -> Any:
        """The one run for an artifact. A run that a crash left unfinished is taken up again."""
        experiment = self._experiment(study)
        found = self.client.search_runs([experiment], f"tags.artifact = '{key}'", max_results=1)
        tags = {"artifact": key, "kind": kind, "format": str(FORMAT)}
        return found[0] if found else self.client.create_run(experiment, tags=tags, run_name=f"{kind} {key[:8]}")

    def _versions(self, study: str) -> dict[str, str]:
        """Version by the direction's hash."""
        versions: dict[str, str] = {}
        token = None
        while True:
            page = self.client.search_model_versions(f"name = '{study}'", page_token=token)
            versions |= {version.tags.get("hash"): str(version.version) for version in page}
            if not (token := page.token):
                return versions

    def register(self, study: str, directions: Directions, origin: Mapping[str, str]) -> dict[str, str]:
        """Register the directions that are new, and give every one's URI by its name."""
        client, described = self.client, directions.facts["directions"]
        with self.home.lock("mlflow"), tempfile.TemporaryDirectory() as scratch:
            if not client.search_registered_models(f"name = '{study}'"):
                client.create_registered_model(study, description="Directions found by trimtab.")
            versions = self._versions(study)
            if new := [found for found in described if found["hash"] not in versions]:
                run = self._run(study, "directions", directions.key).info
                for found in new:
                    site = {
                        "site": "residual",
                        **{name: str(found[name]) for name in ("layer", "position", "residual_norm")},
                    }
                    tags = {
                        "format": str(FORMAT),
                        "hash": found["hash"],
                        "method": directions.facts["method"],
                        **site,
                        **origin,
                    }
                    file, folder = Path(scratch, "direction.safetensors"), found["name"].replace("@", "_")
                    save_file(
                        {"direction": directions.by_name[found["name"]].vector}, file, {"trimtab": json.dumps(tags)}
                    )
                    client.log_artifact(run.run_id, file, folder)
                    version = client.create_model_version(study, f"{run.artifact_uri}/{folder}", run.run_id, tags=tags)
                    versions[found["hash"]] = str(version.version)
                client.set_terminated(run.run_id)
        return {found["name"]: f"models:/{study}/{versions[found['hash']]}" for found in described}

    def mark_chosen(self, study: str, uri: str | None) -> None:
        if uri:
            self.client.set_registered_model_alias(study, CHOSEN, uri.rpartition("/")[2])
        elif CHOSEN in self.client.get_registered_model(study).aliases:
            self.client.delete_registered_model_alias(study, CHOSEN)

    def log_evaluation(self, report: Report, key: str, files: Iterable[Path]) -> str:
        """Record an evaluation once, keep its report current, and give the address of its page."""
        from mlflow.entities import Metric, RunTag

        client, result = self.client, report.result
        with self.home.lock("mlflow"):
            run = self._run(result["study"], "evaluation", key)
            run_id = run.info.run_id
            if run.data.tags.get("report") != report.key:
                for path in files:
                    client.log_artifact(run_id, path)
                now = int(time.time() * 1000)
                metrics = [
                    Metric(name, value, now, 0)
                    for name, value in _metrics(result["steer"])
                    if name not in run.data.metrics
                ]
                tags = {"verdict": result["verdict"], "direction": result["steer"]["direction"] or "none"}
                tags |= {"data_fingerprint": result["data"]["fingerprint"]}
                client.log_batch(run_id, metrics, tags=[RunTag(*tag) for tag in tags.items()])
                client.set_terminated(run_id)
                client.set_tag(run_id, "report", report.key)
        return f"{self.ui}/#/experiments/{run.info.experiment_id}/runs/{run_id}"

    def page_of(self, uri: str) -> str:
        study, version = uri.removeprefix("models:/").split("/")
        return f"{self.ui}/#/models/{study}/versions/{version}"
