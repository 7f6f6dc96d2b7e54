"""Adapters in MLflow: each has a run and a logged model, and one that can be approved is also a version."""

import json
import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from trimtab.core.files import FORMAT
from trimtab.core.hashing import digest
from trimtab.resources.registry import ModelRegistry
from trimtab.train.fit import Adapter

_ADAPTER = "LoRA adapter"


class AdapterRegistry(ModelRegistry):
    def _logged_adapters(self, experiment: str, condition: str | None = None) -> Iterator[Any]:
        token = None
        while True:
            page = self.client.search_logged_models([experiment], condition, page_token=token)
            yield from (model for model in page if model.model_type == _ADAPTER)
            token = page.token
            if not token:
                return

    def _altered_in_model(self, logged: Any) -> list[str]:
        return self._altered_among(logged.artifact_location, logged.tags["files"])

    def log_adapter(self, study: str, asset: str, adapter: Adapter) -> Any:
        """Give an adapter a run that has its curves by step, and a logged model that has its files.

        What is there already is kept, and damaged files are mended. The result is the logged model.
        """
        from mlflow.entities import Metric, Param

        arguments = adapter.record["arguments"]
        given = arguments.get("training", {}) | ({"seed": arguments["seed"]} if "seed" in arguments else {})
        settings = {name: json.dumps(value) for name, value in given.items()}
        with self._writing() as client:
            # Training again under the same key, as after `trimtab gc`, may give other bytes on another machine.
            run = self._run(study, asset, digest([adapter.key, adapter.identity])[:32]).info
            logged = next(self._logged_adapters(run.experiment_id, f"source_run_id = '{run.run_id}'"), None)
            if logged is None:
                tags = {"artifact": adapter.key, "content": adapter.identity, "format": str(FORMAT)}
                tags["files"] = json.dumps(adapter.peft_files)
                logged = client.create_logged_model(run.experiment_id, asset, run.run_id, tags, settings, _ADAPTER)
            for name in self._altered_in_model(logged):
                self._folder(logged.artifact_location).log_artifact(str(adapter.folder / name))
            if run.status != "FINISHED":
                now = int(time.time() * 1000)
                points = adapter.curve.unpivot(index="step").iter_rows()
                metrics = [Metric(name, value, now, step) for step, name, value in points]
                client.log_batch(run.run_id, metrics, [Param(*setting) for setting in settings.items()])
                client.finalize_logged_model(logged.model_id, "READY")
                client.set_terminated(run.run_id)
        return logged

    def register_adapter(self, study: str, asset: str, adapter: Adapter, origin: Mapping[str, str]) -> str:
        """Make a logged adapter a version of the study's registered model, so that it can be approved. Give its URI."""
        logged = self.log_adapter(study, asset, adapter)
        with self._writing() as client:
            version = self._versions(study, asset).get(adapter.identity)
            if version is None:
                tags = {"hash": adapter.identity, "files": logged.tags["files"], "format": str(FORMAT), **origin}
                version = client.create_model_version(
                    study, logged.artifact_location, logged.source_run_id, tags, description=self._link(study, asset)
                )
        return f"models:/{study}/{version.version}"

    def adapter_faults(self, study: str, contents: Collection[str]) -> list[str]:
        """Whether MLflow still holds the files of the logged adapters among the artifacts with these contents."""
        client = self.client
        with self._answering():
            experiment = client.get_experiment_by_name(study)
            return [
                f"{logged.artifact_location}/{name}, in MLflow, is missing or has changed."
                for logged in (self._logged_adapters(experiment.experiment_id) if experiment else ())
                if logged.tags.get("content") in contents
                for name in self._altered_in_model(logged)
            ]
