"""Dagster's SQLite event log, without the cost of setting up the database again for every event."""

import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import sqlalchemy
from dagster._core.storage.event_log import SqliteEventLogStorage

_WAIT_SECONDS = 30
_INDEX = "index"
"""The name of the database that Dagster keeps for all runs together. Each run also has its own, named by its id."""


class OpenEventLog(SqliteEventLogStorage):
    """An event log that keeps its databases open until it is disposed of. Its files are the same as Dagster's own.

    Dagster makes a new SQLAlchemy engine for each of a run's hundreds of queries. Each engine compiles its SQL anew,
    each connection reads the schema anew, and SQLite merges and deletes its write-ahead log whenever the last
    connection closes. Between transactions, an open connection blocks no other reader or writer.
    """

    def __init__(self, base_dir: str, inst_data: Any = None) -> None:
        self._engines: dict[str, sqlalchemy.Engine] = {}
        self._cursors: list[sqlite3.Cursor] = []
        self._known_parts: set[tuple[str, str]] = set()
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

    def has_table(self, table_name: str) -> bool:
        """Whether the database of all runs has this table."""
        return self._has_part(super().has_table, table_name)

    def has_asset_key_col(self, column_name: str) -> bool:
        """Whether the table of assets has this column."""
        return self._has_part(super().has_asset_key_col, column_name)

    def has_secondary_index(self, name: str) -> bool:
        """Whether this index has been built."""
        return self._has_part(super().has_secondary_index, name)

    def dispose(self) -> None:
        """Close the databases."""
        super().dispose()
        with self._one_query_at_a_time:
            for engine in self._engines.values():
                engine.dispose()
            self._engines.clear()

    def _has_part(self, look_up: Callable[[str], bool], name: str) -> bool:
        """Dagster asks about its schema at every event. A migration may add a part, so only a yes is remembered."""
        part = (look_up.__name__, name)
        if part not in self._known_parts and look_up(name):
            self._known_parts.add(part)
        return part in self._known_parts

    @contextmanager
    def _transaction(self, name: str) -> Iterator[sqlalchemy.Connection]:
        with self._one_query_at_a_time:
            if name not in self._engines:
                self._engines[name] = self._open(name)
            with self._engines[name].begin() as connection:
                try:
                    yield connection
                finally:
                    # A query that is only partly read would hide from its connection all that others write later.
                    while self._cursors:
                        self._cursors.pop().close()

    def _open(self, name: str) -> sqlalchemy.Engine:
        with super().run_connection(name):  # Dagster creates the tables when it first connects.
            pass
        engine = sqlalchemy.create_engine(
            self.conn_string_for_shard(name),
            poolclass=sqlalchemy.StaticPool,
            connect_args={"timeout": _WAIT_SECONDS, "check_same_thread": False},
        )
        sqlalchemy.event.listen(engine, "after_cursor_execute", self._keep_cursor)
        return engine

    def _keep_cursor(self, _connection: sqlalchemy.Connection, cursor: sqlite3.Cursor, *_: Any) -> None:
        self._cursors.append(cursor)
