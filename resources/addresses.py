"""Where the overview, Dagster's UI and MLflow's UI are, and the address of each page in them."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from trimtab.core.files import read_record, write_record
from trimtab.evaluate.stored_report import PAGE
from trimtab.resources.settings import Settings

HOST = "127.0.0.1"

PORT_VARIABLES = {"overview": "TRIMTAB_OVERVIEW_PORT", "dagster": "TRIMTAB_PORT", "mlflow": "TRIMTAB_MLFLOW_PORT"}
_PORTS_FILE = "ports.json"


@dataclass(frozen=True)
class Ports:
    """The ports of the three servers that `trimtab ui` starts."""

    overview: int = 7300
    dagster: int = 3000
    mlflow: int = 5000

    @classmethod
    def last_used(cls, home: Path) -> Self:
        """The ports on which this home was last served, or else the defaults."""
        try:
            record = read_record(home / _PORTS_FILE)
            return cls(**{server: int(record[server]) for server in PORT_VARIABLES})
        except (OSError, ValueError, KeyError, TypeError, AttributeError):  # `trimtab ui` writes the file anew.
            return cls()

    @classmethod
    def current(cls, home: Path) -> Self:
        """The ports that the environment names, and for the others those that were last used."""
        given = {server: os.environ.get(variable, "") for server, variable in PORT_VARIABLES.items()}
        numbers = {server: int(port) for server, port in given.items() if port.isdecimal()}
        return cls(**asdict(cls.last_used(home)) | numbers)

    def remember(self, home: Path) -> None:
        write_record(home / _PORTS_FILE, asdict(self))

    @property
    def environment(self) -> dict[str, str]:
        return {PORT_VARIABLES[server]: str(port) for server, port in asdict(self).items()}


def on_loopback(port: int) -> str:
    return f"http://{HOST}:{port}"


def report_path(key: str) -> str:
    """Where the overview's server has the report with this key."""
    return f"reports/{key}/{PAGE}"


def report_in(mlflow_run: str) -> str:
    """The address of a report among the files of its run. MLflow shows it in a pane."""
    return f"{mlflow_run}/artifacts/{PAGE}"


@dataclass(frozen=True)
class Addresses:
    overview: str | None
    """None if the people who follow these links cannot reach an overview."""
    dagster: str
    mlflow: str

    @classmethod
    def of(cls, settings: Settings, ports: Ports) -> Self:
        """The servers that the settings name, and otherwise those on loopback.

        The overview runs beside Dagster. So where Dagster is elsewhere, there is one only if the settings name it.
        """
        overview = settings.overview_ui or (None if settings.dagster_ui else on_loopback(ports.overview))
        dagster = settings.dagster_ui or on_loopback(ports.dagster)
        mlflow = settings.mlflow or on_loopback(ports.mlflow)
        return cls(overview and overview.rstrip("/"), dagster.rstrip("/"), mlflow.rstrip("/"))

    def served(self, path: str) -> str | None:
        """A page of the overview's server, if there is one."""
        return self.overview and f"{self.overview}/{path}"

    def assets_of(self, study: str) -> str:
        """Dagster's graph of one study. It is a search, so it does not depend on the name of the code location."""
        return f"{self.dagster}/asset-groups~group:%22{study}%22"

    def asset(self, study: str, asset: str) -> str:
        return f"{self.dagster}/assets/{study}/{asset}"

    def model(self, study: str) -> str:
        return f"{self.mlflow}/#/models/{study}"

    def version(self, uri: str) -> str:
        """MLflow's page of `models:/STUDY/VERSION`."""
        study, _, number = uri.removeprefix("models:/").partition("/")
        return f"{self.model(study)}/versions/{number}"

    def run(self, experiment_id: str, run_id: str) -> str:
        return f"{self.mlflow}/#/experiments/{experiment_id}/runs/{run_id}"

    def links_of_report(self, study: str, version: str | None) -> dict[str, str]:
        """The links at the top of a report, by name. `version` is the URI of its adapter or direction."""
        links = {
            "Overview": self.served(""),
            "Dagster": self.assets_of(study),
            "MLflow": version and self.version(version),
        }
        return {name: address for name, address in links.items() if address}
