"""Put a report where people find it: in the study's history, at its fixed path, and in MLflow."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import dagster as dg

from trimtab.assets.registering import sources_of
from trimtab.assets.study_run import StudyRun
from trimtab.core.artifact import Artifact
from trimtab.core.hashing import digest
from trimtab.report.writing import Report
from trimtab.resources.addresses import Addresses, report_in, report_path
from trimtab.resources.home import Home
from trimtab.resources.pages import up_to_date
from trimtab.resources.parameters import data_sets_of, parameters_of
from trimtab.resources.registry_links import RegistryLinks
from trimtab.resources.run_resources import RunResources


class Published(NamedTuple):
    """Where a report's up-to-date copies are."""

    page: Path
    address: str
    """Where a browser opens it: on the overview's server, or else among the files of its MLflow run."""
    mlflow_run: str
    overview: str | None

    @property
    def links(self) -> dict[str, Any]:
        addresses = {"open_report": self.address, "mlflow": self.mlflow_run, "overview": self.overview}
        urls = {name: dg.MetadataValue.url(address) for name, address in addresses.items() if address}
        return {"report": dg.MetadataValue.path(self.page), **urls}


def addresses_of_this_run(home: Home) -> Addresses:
    """Where the current step's links lead. A Dagster project of someone's own has no overview running beside it."""
    instance = dg.AssetExecutionContext.get().instance
    is_in_the_home = Path(instance.root_directory).resolve() == (home.root / "dagster").resolve()
    return home.addresses if is_in_the_home or home.settings.overview_ui else replace(home.addresses, overview=None)


def _section_files(resources: RunResources, report: Report) -> list[Path]:
    """The files that the report's sections want logged beside it."""
    wanted = {asset: name for section in report.sections.values() for asset, name in section.mlflow_files.items()}
    artifacts = {name: report.asset(resources.home.store, Artifact, asset) for asset, name in wanted.items()}
    return [artifact.folder / name for name, artifact in artifacts.items() if name in artifact.files]


def _values(resources: RunResources, report: Report) -> dict[str, Any]:
    """The figures and words that the report's MLflow run gets as metrics and tags."""
    result = report.result
    values: dict[str, Any] = {"verdict": result.outcome, "data_fingerprint": result.data.fingerprint}
    for key, section in report.sections.items():
        values |= {f"{section.metric_prefix}{name}": value for name, value in result.headlines[key].items()}
    night = resources.home.history(result.study).latest_night(report)
    if night:
        values["latest_night"] = "passed" if night["passed"] else "failed"
    return values


def publish(resources: RunResources, report: Report) -> Published:
    """Bring a report's copies up to date with its nightly runs: the one on disk, and the one in its MLflow run."""
    addresses = addresses_of_this_run(resources.home)
    pages = up_to_date(resources.home, report, addresses)
    served = addresses.served(report_path(report.key))
    verdicts = [report.reference_to(section.verdict_asset) for section in report.sections.values()]
    parameters = parameters_of(report)
    data_sets = data_sets_of(report, resources.home.store.storage)
    # Reports share an MLflow run if they show the same evaluation of the same settings and data.
    contents = [verdict.content for verdict in verdicts if verdict]
    evaluation = digest([contents, parameters, [data_set.fingerprint for data_set in data_sets]])[:32]
    with tempfile.TemporaryDirectory() as scratch:
        # Another process may give the copy other links meanwhile, and MLflow must get the bytes that were hashed.
        files = [Path(shutil.copy(pages.folder / path.name, scratch)) for path in report.pages]
        mlflow_run = resources.registry.log(
            report.result.study,
            "report",
            evaluation,
            page=report.key,
            files=files + _section_files(resources, report),
            values=_values(resources, report),
            report=served,
            parameters=parameters,
            data_sets=data_sets,
        )
    address = served or report_in(mlflow_run)
    for uri in report.versions:
        RegistryLinks(resources.home).link_to_report(uri, address)
    return Published(pages.page, address, mlflow_run, addresses.served(""))


def _with_whole_paths(run: StudyRun, report: Report) -> dict[str, Any]:
    """A report's result. It is stored with places in the store, and not with paths, since a home may move."""
    result = dict(report.facts)
    for kind, section in run.graph.sections.items():
        headline = result[kind.key]
        paths = {key: str(run.ctx.store.root / headline[key]) for key in section.folders if headline.get(key)}
        result[kind.key] = headline | paths
    return result


def publish_result(run: StudyRun, report: Report) -> dict[str, Any]:
    """Make a report the study's latest result. What this returns is metadata for Dagster."""
    history = run.resources.home.history(run.file.name)
    history.add_result(report, report.versions, sources_of(run))
    history.set_latest(report, run.files_digest)
    published = publish(run.resources, report)
    result = _with_whole_paths(run, report) | {"report": str(published.page)}
    if run.graph.retest:
        compared = run.graph.retest.compared
        result[compared.name] = run.verified(compared).facts
    return {"verdict": report.result.outcome, **published.links, "result": result}
