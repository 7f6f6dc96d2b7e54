"""MLflow: a registered model for each study, a version for each direction, and a run for each evaluation."""

import json
import logging
import tempfile
import time
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors.numpy import save_file

from trimtab.core.artifact import Artifact
from trimtab.core.errors import BadInput
from trimtab.core.files import FORMAT
from trimtab.core.hashing import file_digest
from trimtab.resources.home import Home
from trimtab.stages.directions import Directions

CHOSEN, PROBE, APPROVED = "chosen", "probe", "approved"

_FILE = "direction.safetensors"
_NOTE = "mlflow.note.content"


def _metrics(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _metrics(value, f"{prefix}{name}_")
        elif isinstance(value, int | float):
            yield f"{prefix}{name}".removesuffix("_value"), float(value)


def parts_of(uri: str) -> list[str]:
    """The study and the version."""
    return uri.removeprefix("models:/").split("/")


@dataclass(frozen=True)
class Registry:
    home: Home

    @property
    def _database(self) -> Path:
        return self.home.root / "mlflow" / "mlflow.db"

    @property
    def uri(self) -> str:
        return self.home.settings.mlflow or f"sqlite:///{self._database}"

    @property
    def artifacts(self) -> Path:
        return self.home.root / "mlflow" / "artifacts"

    @cached_property
    def client(self) -> Any:
        from mlflow import MlflowClient

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        with self.home.lock("mlflow"):
            # A database whose creation is cut short, or done by two processes at once, is broken for good.
            if not self.home.settings.mlflow and not self._database.exists():
                self._database.parent.mkdir(exist_ok=True)
                draft = self._database.with_name(f".{uuid.uuid4().hex}.db")
                MlflowClient(*[f"sqlite:///{draft}"] * 2).search_registered_models(max_results=1)
                draft.rename(self._database)
            return MlflowClient(self.uri, self.uri)

    def _link(self, study: str, asset: str) -> str:
        return f"[The `{asset}` asset in Dagster]({self.home.dagster_ui}/assets/{study}/{asset})"

    def _experiment(self, study: str) -> str:
        if found := self.client.get_experiment_by_name(study):
            if found.lifecycle_stage == "deleted":
                self.client.restore_experiment(found.experiment_id)
            return found.experiment_id
        location = None if self.home.settings.mlflow else (self.artifacts / study).as_uri()
        return self.client.create_experiment(study, location, {"mlflow.experimentKind": "custom_model_development"})

    def _run(self, study: str, asset: str, key: str) -> Any:
        """The one run for an artifact. A run that a crash left unfinished is taken up again."""
        experiment = self._experiment(study)
        found = self.client.search_runs([experiment], f"tags.artifact = '{key}'", max_results=1)
        tags = {"artifact": key, "kind": asset, "format": str(FORMAT), _NOTE: self._link(study, asset)}
        return found[0] if found else self.client.create_run(experiment, tags=tags, run_name=f"{asset} {key[:8]}")

    def _versions(self, study: str) -> dict[str, Any]:
        """By the direction's hash."""
        versions: dict[str, Any] = {}
        token = None
        while True:
            page = self.client.search_model_versions(f"name = '{study}'", page_token=token)
            versions |= {version.tags.get("hash"): version for version in page}
            if not (token := page.token):
                return versions

    def _holds(self, run_id: str, name: str, sha: str | None) -> bool:
        from mlflow.exceptions import MlflowException

        with tempfile.TemporaryDirectory() as scratch:
            try:
                return file_digest(Path(self.client.download_artifacts(run_id, name, scratch))) == sha
            except (MlflowException, OSError):
                return False

    def _intact(self, version: Any) -> bool:
        name = f"{version.source.rpartition('/')[2]}/{_FILE}"
        return self._holds(version.run_id, name, version.tags.get("file_sha256"))

    def register(self, study: str, asset: str, directions: Directions, origin: Mapping[str, str]) -> dict[str, str]:
        """Register the directions that are new, mend any whose file is damaged, and give each one's URI by its name."""
        client, described = self.client, directions.facts["directions"]
        with self.home.lock("mlflow"), tempfile.TemporaryDirectory() as scratch:
            if not client.search_registered_models(f"name = '{study}'"):
                client.create_registered_model(study, description=self._link(study, asset))
            versions, run = self._versions(study), self._run(study, asset, directions.key).info
            for found in described:
                if (held := versions.get(found["hash"])) and self._intact(held):
                    continue
                tags = {name: str(found[name]) for name in ("hash", "layer", "position", "site", "norm", "scale")}
                tags |= {"layers": json.dumps(found["layers"])} if found["layers"] else {}
                tags |= {"format": str(FORMAT), "method": directions.facts["method"], **origin}
                file, folder = Path(scratch, _FILE), found["name"].replace("@", "_")
                save_file({"direction": directions.by_name[found["name"]].vector}, file, {"trimtab": json.dumps(tags)})
                client.log_artifact(held.run_id if held else run.run_id, file, folder)
                if held:
                    client.set_model_version_tag(study, held.version, "file_sha256", file_digest(file))
                else:
                    source, tags["file_sha256"] = f"{run.artifact_uri}/{folder}", file_digest(file)
                    versions[found["hash"]] = client.create_model_version(study, source, run.run_id, tags=tags)
            if run.status != "FINISHED":
                client.set_terminated(run.run_id)
        return {found["name"]: f"models:/{study}/{versions[found['hash']].version}" for found in described}

    def resolved(self, uri: str) -> str:
        """`models:/STUDY/VERSION`, from that or from `models:/STUDY@ALIAS`."""
        from mlflow.exceptions import MlflowException

        study, _, alias = uri.removeprefix("models:/").partition("@")
        try:
            client = self.client
            found = (
                client.get_model_version_by_alias(study, alias) if alias else client.get_model_version(*parts_of(uri))
            )
        except (MlflowException, TypeError) as error:
            raise BadInput(f"{uri} is not in MLflow. Give models:/STUDY/VERSION or models:/STUDY@ALIAS.") from error
        return f"models:/{found.name}/{found.version}"

    def _altered(self, run: Any) -> list[str]:
        logged = json.loads(run.data.tags.get("files", "{}"))
        return [name for name, sha in logged.items() if not self._holds(run.info.run_id, name, sha)]

    def faults(self, study: str, uris: Collection[str], pages: Collection[str]) -> Iterator[str]:
        """Whether MLflow still holds the files of these versions, and those logged with them or with these reports."""
        from mlflow.exceptions import MlflowException

        for uri in uris:
            try:
                if not self._intact(version := self.client.get_model_version(*parts_of(uri))):
                    yield f"{version.source}/{_FILE}, the file of {uri} in MLflow, is missing or has changed."
            except MlflowException:
                yield f"{uri} is missing from MLflow."
        if experiment := self.client.get_experiment_by_name(study):
            for run in self.client.search_runs([experiment.experiment_id], max_results=50_000):
                for name in (
                    self._altered(run)
                    if run.data.tags.get("page") in pages or run.data.tags.get("direction") in uris
                    else ()
                ):
                    yield f"{run.info.artifact_uri}/{name}, in MLflow, is missing or has changed."

    def point(self, study: str, alias: str, uri: str | None) -> None:
        if uri:
            with self.home.lock("mlflow"):
                self.client.set_registered_model_alias(study, alias, parts_of(uri)[1])
        elif alias in self.client.get_registered_model(study).aliases:
            self.client.delete_registered_model_alias(study, alias)

    def tag(self, uri: str, **tags: str | None) -> None:
        """None removes a tag."""
        for name, value in tags.items():
            if value is None:
                self.client.delete_model_version_tag(*parts_of(uri), name)
            else:
                self.client.set_model_version_tag(*parts_of(uri), name, value[:4000])

    def log(
        self, study: str, asset: str, key: str, page: Artifact, files: Sequence[Path], values: Mapping[str, Any]
    ) -> str:
        """Record numbers as metrics and text as tags, keep the files of `page` current, and give the run's address."""
        from mlflow.entities import Metric, RunTag

        client = self.client
        with self.home.lock("mlflow"):
            run = self._run(study, asset, key)
            run_id = run.info.run_id
            if run.data.tags.get("page") != page.key or self._altered(run):
                for path in files:
                    client.log_artifact(run_id, path)
                now = int(time.time() * 1000)
                metrics = [Metric(*metric, now, 0) for metric in _metrics(values) if metric[0] not in run.data.metrics]
                tags = [RunTag(name, value[:4000]) for name, value in values.items() if isinstance(value, str)]
                tags.append(RunTag("files", json.dumps({path.name: file_digest(path) for path in files})))
                client.log_batch(run_id, metrics, tags=tags)
                client.set_terminated(run_id)
                client.set_tag(run_id, "page", page.key)
        return f"{self.home.mlflow_ui}/#/experiments/{run.info.experiment_id}/runs/{run_id}"

    def page_of(self, uri: str) -> str:
        return "{}/#/models/{}/versions/{}".format(self.home.mlflow_ui, *parts_of(uri))
