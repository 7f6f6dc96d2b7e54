"""Keep the links in MLflow's descriptions current: those of a study's runs, its versions and its registered model."""

from collections.abc import Mapping
from typing import Any

from trimtab.resources.addresses import report_in, report_path
from trimtab.resources.comparisons import COMPARISON, comparison_path
from trimtab.resources.descriptions import described
from trimtab.resources.registry import ModelRegistry, parts_of


class RegistryLinks(ModelRegistry):
    def _link_version(self, version: Any, report: str | None) -> None:
        held = version.description or ""
        current = described(held, self.home.addresses, version.name, report)
        if current != held:
            self.client.update_model_version(version.name, version.version, current)

    def link_to_report(self, uri: str, report: str) -> None:
        """Put a report's address in the description of a version."""
        version = self._found(*parts_of(uri))
        if version:
            with self._answering():
                self._link_version(version, report)

    def _report_addresses(self, runs: list[Any], keys: list[str]) -> dict[str, str]:
        """By key, where to open these reports and those of these runs. With no overview, that is in their runs."""
        addresses = self.home.addresses
        in_mlflow = {
            run.data.tags["page"]: report_in(addresses.run(run.info.experiment_id, run.info.run_id))
            for run in runs
            if run.data.tags.get("kind") == "report" and "page" in run.data.tags
        }
        served = {key: addresses.served(report_path(key)) for key in (*keys, *in_mlflow)}
        return in_mlflow | {key: address for key, address in served.items() if address}

    def update(self, study: str, reports: Mapping[str, str]) -> None:
        """Make all of a study's links current. `reports` gives the key of each version's report, by its URI."""
        addresses = self.home.addresses
        with self._writing() as client:
            # A run that someone else has logged to the study's experiment has no `kind`.
            runs = [run for run in self._all_runs(study) if "kind" in run.data.tags]
            of_nights = [run.data.tags["report"] for run in runs if "report" in run.data.tags]
            by_key = self._report_addresses(runs, [*reports.values(), *of_nights])
            for run in runs:
                tags = run.data.tags
                if tags["kind"] == COMPARISON and "page" in tags:
                    self._link_run(study, run, addresses.served(comparison_path(tags["page"])))
                else:
                    self._link_run(study, run, by_key.get(tags.get("report") or tags.get("page")))
            for version in self._all_versions(study):
                self._link_version(version, by_key.get(reports.get(f"models:/{study}/{version.version}", "")))
            for model in client.search_registered_models(f"name = '{study}'"):
                current = described(model.description or "", addresses, study)
                if current != model.description:
                    client.update_registered_model(study, current)
