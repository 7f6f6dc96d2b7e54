"""MLflow: a registered model for each study, a version for each direction, and a run for each evaluation."""

import json
import logging
import sqlite3
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from trimtab.core.errors import BadInput, Problem
from trimtab.core.files import FORMAT
from trimtab.core.hashing import file_digest
from trimtab.core.system_errors import explained
from trimtab.data.fitted_rows import FITTED_ON, UNKNOWN, FittedRows
from trimtab.resources.database import Database
from trimtab.resources.descriptions import NOTE, asset_link, described
from trimtab.resources.direction_model import DIRECTION_FILE, MODEL_FILE, save_direction, save_model_file
from trimtab.resources.home import Home
from trimtab.resources.parameters import DataSet
from trimtab.stages.directions import Directions

APPROVED = "approved"

_HASH_TAGS = {DIRECTION_FILE: "file_sha256", MODEL_FILE: "mlmodel_sha256"}
"""The tag that holds the hash of each file of a version."""
_ABSENT = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")
"""MLflow's error codes for a model, version or alias that it does not have."""


def _metrics(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _metrics(value, f"{prefix}{name}_")
        elif isinstance(value, int | float):
            yield f"{prefix}{name}".removesuffix("_value"), float(value)


def parts_of(uri: str) -> list[str]:
    """The study and the version that `models:/STUDY/VERSION` names."""
    return uri.removeprefix("models:/").split("/")


@dataclass(frozen=True)
class ModelRegistry:
    """The MLflow of a home: its own database, or the server that its settings name."""

    home: Home

    @property
    def _database(self) -> Database:
        return Database(self.home.root / "mlflow")

    @property
    def uri(self) -> str:
        return self.home.settings.mlflow or self._database.uri

    @property
    def artifacts(self) -> Path:
        return self._database.artifacts

    @cached_property
    def client(self) -> Any:
        from mlflow import MlflowClient

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)  # It logs each error that it raises.
        with self._answering():
            if not self.home.settings.mlflow and not self._database.is_ready:
                with self.home.lock("mlflow"):  # A database that two processes create at once is broken for good.
                    self._database.prepare()
            return MlflowClient(self.uri, self.uri)

    @contextmanager
    def _answering(self) -> Iterator[None]:
        """Turn a failure of MLflow's database or server into a Problem."""
        from mlflow.exceptions import MlflowException

        try:
            with explained(self.home.root):
                yield
        except (MlflowException, sqlite3.Error) as error:
            if "mlflow db upgrade" in str(error):
                raise Problem(
                    f"The database of the MLflow server at {self.uri} is older than that server. Back it up, and run "
                    "`mlflow db upgrade URI` on the server, where URI is its --backend-store-uri."
                ) from error
            raise Problem(f"MLflow at {self.uri} failed: {str(error).strip().splitlines()[0]}") from error

    @contextmanager
    def _writing(self) -> Iterator[Any]:
        """The client, while no other process or machine of this home writes to MLflow."""
        client = self.client
        with self._answering(), self.home.exclusive("mlflow"):
            yield client

    def _found(self, study: str, version: str = "", *, alias: str = "") -> Any:
        """A version by its number or alias, or None if MLflow has no such version."""
        from mlflow.exceptions import MlflowException

        client = self.client
        with self._answering():
            try:
                if alias:
                    return client.get_model_version_by_alias(study, alias)
                return client.get_model_version(study, version)
            except MlflowException as error:
                if error.error_code not in _ABSENT:
                    raise
                return None

    def _link(self, study: str, asset: str) -> str:
        return asset_link(self.home.addresses, study, asset)

    def _experiment(self, study: str) -> str:
        found = self.client.get_experiment_by_name(study)
        if found:
            if found.lifecycle_stage == "deleted":
                self.client.restore_experiment(found.experiment_id)
            return found.experiment_id
        location = None if self.home.settings.mlflow else (self.artifacts / study).as_uri()
        return self.client.create_experiment(study, location, {"mlflow.experimentKind": "custom_model_development"})

    def _run(self, study: str, asset: str, key: str, page: str | None = None) -> Any:
        """The run that shows this page already, or else the one run for a key. An unfinished run is taken up again."""
        experiment = self._experiment(study)
        found = self.client.search_runs([experiment], f"tags.page = '{page}'", max_results=1) if page else []
        found = found or self.client.search_runs([experiment], f"tags.artifact = '{key}'", max_results=1)
        tags = {"artifact": key, "kind": asset, "format": str(FORMAT), NOTE: self._link(study, asset)}
        return found[0] if found else self.client.create_run(experiment, tags=tags, run_name=f"{asset} {key[:8]}")

    def _versions(self, study: str, asset: str) -> dict[str, Any]:
        """A study's versions, by the hash of what each holds. If the study has no registered model, it gets one."""
        if not self.client.search_registered_models(f"name = '{study}'"):
            self.client.create_registered_model(study, description=self._link(study, asset))
        return {version.tags.get("hash"): version for version in self._all_versions(study)}

    def _all_versions(self, study: str) -> Iterator[Any]:
        token = None
        while True:
            page = self.client.search_model_versions(f"name = '{study}'", page_token=token)
            yield from page
            token = page.token
            if not token:
                return

    def _all_runs(self, study: str) -> list[Any]:
        experiment = self.client.get_experiment_by_name(study)
        return self.client.search_runs([experiment.experiment_id], max_results=50_000) if experiment else []

    def _folder(self, address: str) -> Any:
        """The files at an address. The client's own methods remember a run's address, even after its home has moved."""
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        return get_artifact_repository(address, tracking_uri=self.uri)

    def _holds(self, address: str, name: str, sha: str | None) -> bool:
        from mlflow.exceptions import MlflowException

        with tempfile.TemporaryDirectory() as scratch:
            try:
                return file_digest(Path(self._folder(address).download_artifacts(name, scratch))) == sha
            except (MlflowException, OSError):
                return False

    def _altered_among(self, address: str, hashes: str) -> list[str]:
        """The files at an address that are not as a tag lists them. The tag is JSON, with the hash of each by name."""
        return [name for name, sha in json.loads(hashes).items() if not self._holds(address, name, sha)]

    def _damaged(self, version: Any) -> list[str]:
        """The files of a version that do not have the hash in its tags. The first releases wrote no `MLmodel`."""
        if "files" in version.tags:  # It is an adapter.
            return self._altered_among(version.source, version.tags["files"])
        expected = [name for name, tag in _HASH_TAGS.items() if name == DIRECTION_FILE or tag in version.tags]
        return [name for name in expected if not self._holds(version.source, name, version.tags.get(_HASH_TAGS[name]))]

    def register(
        self, study: str, asset: str, directions: Directions, origin: Mapping[str, str], fitted_on: FittedRows = UNKNOWN
    ) -> dict[str, str]:
        """Register the directions that are new, mend any whose files are damaged, and give each one's URI by name."""
        listed = directions.result.directions
        rows: dict[str, Any] = {FITTED_ON: fitted_on.to_json()}
        with self._writing() as client, tempfile.TemporaryDirectory() as scratch:
            versions = self._versions(study, asset)
            run = self._run(study, asset, directions.key).info
            for found in listed:
                held = versions.get(found.hash)
                if held and _HASH_TAGS[MODEL_FILE] in held.tags and not self._damaged(held):
                    continue
                tags = {
                    name: str(getattr(found, name)) for name in ("hash", "layer", "position", "site", "norm", "scale")
                }
                tags |= {"layers": json.dumps(found.layers)} if found.layers else {}
                tags |= {"format": str(FORMAT), "method": directions.result.method, **origin}
                save_direction(Path(scratch), directions.by_name[found.name].vector, tags | rows)
                save_model_file(Path(scratch))
                hashes = {tag: file_digest(Path(scratch, name)) for name, tag in _HASH_TAGS.items()}
                source = held.source if held else f"{run.artifact_uri}/{found.name.replace('@', '_')}"
                self._folder(source).log_artifacts(scratch)
                if held:
                    for tag, sha in hashes.items():
                        client.set_model_version_tag(study, held.version, tag, sha)
                else:
                    versions[found.hash] = client.create_model_version(
                        study, source, run.run_id, tags | hashes, description=self._link(study, asset)
                    )
            if run.status != "FINISHED":
                client.set_terminated(run.run_id)
        return {found.name: f"models:/{study}/{versions[found.hash].version}" for found in listed}

    def _version(self, uri: str) -> Any:
        name, _, alias = uri.removeprefix("models:/").partition("@")
        study, _, number = name.partition("/")
        found = self._found(study, number, alias=alias) if bool(alias) != bool(number) else None
        if found is None:
            raise BadInput(f"{uri} is not in MLflow. Give models:/STUDY/VERSION or models:/STUDY@ALIAS.")
        return found

    def resolved(self, uri: str) -> str:
        """`models:/STUDY/VERSION`, from that or from `models:/STUDY@ALIAS`."""
        found = self._version(uri)
        return f"models:/{found.name}/{found.version}"

    def tags_of(self, uri: str) -> dict[str, str]:
        """The tags of a version."""
        return dict(self._version(uri).tags)

    def _altered(self, run: Any) -> list[str]:
        return self._altered_among(run.info.artifact_uri, run.data.tags.get("files", "{}"))

    def faults(self, study: str, uris: Collection[str], pages: Collection[str]) -> list[str]:
        """Whether MLflow still holds the files of these versions, and those logged with them or with these reports."""
        faults = []
        for uri in uris:
            version = self._found(*parts_of(uri))
            if version is None:
                faults.append(f"{uri} is missing from MLflow.")
                continue
            for name in self._damaged(version):
                faults.append(f"{version.source}/{name}, the file of {uri} in MLflow, is missing or has changed.")
        with self._answering():
            for run in self._all_runs(study):
                if run.data.tags.get("page") in pages or run.data.tags.get("direction") in uris:
                    for name in self._altered(run):
                        faults.append(f"{run.info.artifact_uri}/{name}, in MLflow, is missing or has changed.")
        return faults

    def point(self, study: str, alias: str, uri: str | None) -> None:
        """Give the alias to a version. None takes it away."""
        held = self._found(study, alias=alias)
        if uri == (held and f"models:/{study}/{held.version}"):
            return
        with self._writing() as client:
            if uri:
                client.set_registered_model_alias(study, alias, parts_of(uri)[1])
            else:
                client.delete_registered_model_alias(study, alias)

    def tag(self, uri: str, **tags: str | None) -> None:
        """Set tags of a version. None removes a tag."""
        held = self.tags_of(uri)
        with self._answering():
            for name, value in tags.items():
                if value is None and name in held:
                    self.client.delete_model_version_tag(*parts_of(uri), name)
                elif value is not None and value != held.get(name):
                    self.client.set_model_version_tag(*parts_of(uri), name, value[:4000])

    def log(
        self,
        study: str,
        asset: str,
        key: str,
        *,
        page: str,
        files: Sequence[Path],
        values: Mapping[str, Any],
        report: str | None = None,
        parameters: Mapping[str, str] | None = None,
        data_sets: Sequence[DataSet] = (),
    ) -> str:
        """Record numbers as metrics and text as tags, keep the run's files current, and give the run's address.

        `page` is the key of the artifact that the files are of. `report` is the address of a report to link to.
        MLflow cannot change a parameter, so `key` must differ whenever the `parameters` do.
        """
        from mlflow.entities import Metric, Param, RunTag

        hashes = json.dumps({path.name: file_digest(path) for path in files})
        with self._writing() as client:
            run = self._run(study, asset, key, page)
            run_id = run.info.run_id
            is_current = run.data.tags.get("page") == page and run.data.tags.get("files") == hashes
            if not is_current or self._altered(run):
                for path in files:
                    self._folder(run.info.artifact_uri).log_artifact(str(path))
                now = int(time.time() * 1000)
                metrics = [Metric(name, one, now, 0) for name, one in _metrics(values) if name not in run.data.metrics]
                tags = [RunTag(name, value[:4000]) for name, value in values.items() if isinstance(value, str)]
                tags.append(RunTag("files", hashes))
                params = [Param(name, one) for name, one in (parameters or {}).items() if name not in run.data.params]
                client.log_batch(run_id, metrics, params, tags)
                if data_sets:
                    client.log_inputs(run_id, [data_set.as_input() for data_set in data_sets])
                client.set_terminated(run_id)
                client.set_tag(run_id, "page", page)
            self._link_run(study, run, report)
        return self.home.addresses.run(run.info.experiment_id, run_id)

    def _link_run(self, study: str, run: Any, report: str | None) -> None:
        held = run.data.tags.get(NOTE, "")
        current = described(held, self.home.addresses, study, report)
        if current != held:
            self.client.set_tag(run.info.run_id, NOTE, current)
