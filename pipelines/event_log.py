"""Dagster's SQLite event log, without the cost of setting up the database again for every event."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Self

import sqlalchemy
from dagster._core.storage.event_log import SqliteEventLogStorage

_WAIT_SECONDS = 30
_INDEX = "index"
"""The name of the database that Dagster keeps for all runs together. Each run also has its own, named by its id."""


class OpenEventLog(SqliteEventLogStorage):
    """An event log that keeps its databases open until it is disposed of. Its files are the same as Dagster's own.

    Dagster makes a new SQLAlchemy engine for each of a run's hundreds of queries. Each engine compiles its SQL anew,
    and SQLite merges and deletes its write-ahead log whenever the last connection closes.
    """

    def __init__(self, base_dir: str, inst_data: Any = None) -> None:
        self._engines: dict[str, sqlalchemy.Engine] = {}
        self._idle_connections = ExitStack()
        self._one_query_at_a_time = threading.Lock()
        super().__init__(base_dir, inst_data)

    @classmethod
    def from_config_value(cls, inst_data: Any, config_value: Any) -> Self:
        """Build the event log from its settings. Dagster's own method would not build a subclass."""
        return cls(config_value["base_dir"], inst_data)

    def run_connection(self, run_id: str | None = None) -> Any:
        """A transaction on the database of one run."""
        assert run_id is not None  # It is empty for events that belong to no run.
        return self._transaction(run_id)

    def index_connection(self) -> Any:
        """A transaction on the database of all runs."""
        return self._transaction(_INDEX)

    def dispose(self) -> None:
        """Close the databases."""
        super().dispose()
        self._idle_connections.close()
        self._engines.clear()

    @contextmanager
    def _transaction(self, name: str) -> Iterator[sqlalchemy.Connection]:
        with self._one_query_at_a_time:
            if name not in self._engines:
                self._engines[name] = self._open(name)
            with self._engines[name].begin() as connection:
                yield connection

    def _open(self, name: str) -> sqlalchemy.Engine:
        with super().run_connection(name):  # Dagster creates the tables when it first connects.
            pass
        # A connection that has read once keeps the write-ahead log in place, and blocks no other reader or writer.
        idle = sqlite3.connect(self.path_for_shard(name), timeout=_WAIT_SECONDS, check_same_thread=False)
        self._idle_connections.enter_context(closing(idle))
        idle.execute("SELECT count(*) FROM sqlite_master").fetchall()
        return sqlalchemy.create_engine(
            self.conn_string_for_shard(name), poolclass=sqlalchemy.NullPool, connect_args={"timeout": _WAIT_SECONDS}
        )
