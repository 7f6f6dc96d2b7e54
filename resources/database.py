"""The SQLite database of the embedded MLflow: creating it, migrating it, and following a home that has moved."""

import re
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from trimtab.core.errors import Problem
from trimtab.core.files import drafted

_WAIT_SECONDS = 20
_ADDRESS_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
"""Where MLflow keeps the absolute address of a folder of files."""


@cache
def _installed_schema() -> str:
    """MLflow has no public way to ask. Opening a database to find out could migrate it with no backup."""
    from mlflow.store.db.utils import _get_latest_schema_revision

    return _get_latest_schema_revision()


def _uri_of(path: Path) -> str:
    return f"sqlite:///{path}"


@dataclass(frozen=True)
class Database:
    folder: Path

    @property
    def path(self) -> Path:
        return self.folder / "mlflow.db"

    @property
    def uri(self) -> str:
        return _uri_of(self.path)

    @property
    def artifacts(self) -> Path:
        return self.folder / "artifacts"

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        """A connection whose changes are committed together, or not at all."""
        with closing(sqlite3.connect(self.path, timeout=_WAIT_SECONDS)) as connection, connection:
            yield connection

    @property
    def _schema(self) -> str:
        with self._connected() as connection:
            return connection.execute("SELECT version_num FROM alembic_version").fetchone()[0]

    @property
    def is_ready(self) -> bool:
        return self.path.exists() and self._schema == _installed_schema() and not self._earlier_locations()

    def prepare(self) -> None:
        """Make it ready for the installed MLflow, in the place where it is now. Call it under the home's lock."""
        if not self.path.exists():
            self._create()
        if self._schema != _installed_schema():
            self._migrate()
        self._relocate()

    def _create(self) -> None:
        """Create it under another name first, since a database whose creation is cut short never opens."""
        from mlflow import MlflowClient

        self.folder.mkdir(exist_ok=True)
        draft = self.folder / f".{uuid.uuid4().hex}.db"
        MlflowClient(_uri_of(draft), _uri_of(draft)).search_registered_models(max_results=1)
        draft.rename(self.path)

    def _migrate(self) -> None:
        """Bring the schema up to the installed MLflow's, and keep the database as it was beside it.

        MLflow's migrations are not transactions, so they run on a copy, which then replaces the database's content.
        """
        from mlflow.db import upgrade

        schema = self._schema
        with self._connected() as live:
            backup = self.folder / f"mlflow.{schema}.backup.db"
            with drafted(backup) as draft, closing(sqlite3.connect(draft)) as copy:
                live.backup(copy)
            migrated = self.folder / f".{uuid.uuid4().hex}.db"
            try:
                with closing(sqlite3.connect(migrated)) as copy:
                    live.backup(copy)
                    upgrade.callback(_uri_of(migrated))
                    copy.backup(live)
            except Exception as error:
                raise Problem(
                    f"MLflow's database {self.path} has the schema {schema}, which the installed MLflow could not "
                    f"migrate ({str(error).splitlines()[0]}). It is unchanged. If a newer MLflow wrote it, upgrade "
                    f"MLflow. Otherwise `mlflow db upgrade {self.uri}` shows the whole error."
                ) from error
            finally:
                migrated.unlink(missing_ok=True)

    def _earlier_locations(self) -> set[str]:
        """The addresses that the artifacts' folder had before the home was moved or copied."""
        with self._connected() as connection:
            locations = [location for (location,) in connection.execute("SELECT artifact_location FROM experiments")]
        matches = (re.fullmatch(r"(file://.*/mlflow/artifacts)/[^/]+", location or "") for location in locations)
        return {match[1] for match in matches if match} - {self.artifacts.as_uri()}

    def _relocate(self) -> None:
        """Point every stored address into this home, so that nothing is read from or written to its earlier place."""
        earlier_locations = self._earlier_locations()
        with self._connected() as connection:
            for earlier in earlier_locations:
                prefixes = {"old": f"{earlier}/", "new": f"{self.artifacts.as_uri()}/"}
                for table, column in _ADDRESS_COLUMNS:
                    connection.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                        f"WHERE substr({column}, 1, length(:old)) = :old",
                        prefixes,
                    )
