"""Point the links that a home has stored at the servers that are running now."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from trimtab.audit.history import artifact_of
from trimtab.core.errors import Damaged
from trimtab.core.files import Record
from trimtab.pipelines.ui.dagster_links import update_dagsters_links
from trimtab.report.writing import Report
from trimtab.resources.home import Home
from trimtab.resources.pages import Pages, up_to_date
from trimtab.resources.registry_links import RegistryLinks


def _reports(home: Home, study: str) -> list[Record]:
    """The ledger's entries for a study's reports, oldest first, and with its latest result at the end."""
    history = home.history(study)
    latest = history.latest
    entries = [entry for entry in history.results() if artifact_of(entry).stage == "report"]
    return sorted(entries, key=lambda entry: bool(latest and latest["artifact"] == entry["artifact"]))


def _update_copies(home: Home, study: str) -> None:
    for reference in map(artifact_of, _reports(home, study)):
        if Pages.of(home, reference).page.exists():
            with suppress(Damaged):  # The overview and audits tell of that.
                up_to_date(home, home.store.open(Report, reference))


def _update_mlflow(home: Home, study: str) -> None:
    reports = {uri: artifact_of(entry).key for entry in _reports(home, study) for uri in entry["directions"]}
    RegistryLinks(home).update(study, reports)


def update_stored_links(home: Home, warn: Callable[[str], None]) -> None:
    """Update Dagster's metadata, the reports' copies and MLflow's descriptions. Each is tried even if one fails."""

    @contextmanager
    def updating(place: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Whatever is wrong with one study, the servers must go on.
            warn(f"The links in {place} may lead to earlier ports, since they could not be updated. {error}")

    with updating("Dagster's history"):
        update_dagsters_links(home)
    studies = sorted(home.studies())
    for study in studies:
        with updating(f"the reports of {study}"):
            _update_copies(home, study)
    for study in studies:
        with updating(f"MLflow's pages of {study}"):
            _update_mlflow(home, study)
