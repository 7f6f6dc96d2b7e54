"""Make the links current that Dagster has stored in the metadata of earlier runs.

Dagster has no way to change stored metadata, so this edits the SQLite files of the home's own history. It changes
only the URLs that lead to loopback. A history in Postgres keeps its links.
"""

import re
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

from trimtab.resources.addresses import HOST, Addresses, report_path
from trimtab.resources.home import Home

_WAIT_SECONDS = 30
_MATERIALIZATIONS = "dagster_event_type = 'ASSET_MATERIALIZATION'"

_LINK = re.compile(
    r'("UrlMetadataEntryData", "url": ")'
    rf'(http://{re.escape(HOST)}:\d+/[^"]*)'
    r'("}, "label": "(open_report|mlflow|overview)")'
)
"""A link as Dagster writes it. In a user's text these quotes would be escaped, so no such text matches."""
_REPORT_KEY = re.compile(r'"PathMetadataEntryData", "path": "[^"]*/([0-9a-f]{32})/report\.html"')


def _with_current_links(event: str, home: Home, addresses: Addresses) -> str:
    report = _REPORT_KEY.search(event)
    served = {"overview": addresses.served(""), "open_report": report and addresses.served(report_path(report[1]))}

    def current(link: re.Match[str]) -> str:
        start, address, end, label = link.groups()
        page_in_mlflow = urlsplit(address).fragment
        if page_in_mlflow and not home.settings.mlflow:  # Another MLflow would not have the same runs.
            address = f"{addresses.mlflow}/#{page_in_mlflow}"
        return f"{start}{served.get(label) or address}{end}"

    return _LINK.sub(current, event)


def _connected(path: Path, home: Home) -> closing[sqlite3.Connection]:
    """A connection in which the SQL function `with_current_links` gives an event as it should be stored."""
    addresses = home.addresses
    connection = sqlite3.connect(path, timeout=_WAIT_SECONDS, isolation_level=None)
    connection.create_function("with_current_links", 1, lambda event: _with_current_links(event, home, addresses))
    return closing(connection)


def _update(connection: sqlite3.Connection, table: str, column: str, among: str) -> None:
    current = f"with_current_links({column})"
    connection.execute(f"UPDATE {table} SET {column} = {current} WHERE {among} AND {column} != {current}")


def update_dagsters_links(home: Home) -> None:
    """Each run has a database of its own, and an index repeats its materializations and each asset's latest one."""
    folder = home.root / "dagster" / "history" / "runs"
    if not (folder / "index.db").exists():
        return
    with _connected(folder / "index.db", home) as index:
        outdated = f"{_MATERIALIZATIONS} AND event != with_current_links(event)"
        for (run_id,) in index.execute(f"SELECT DISTINCT run_id FROM event_logs WHERE {outdated}").fetchall():
            if (folder / f"{run_id}.db").exists():
                with _connected(folder / f"{run_id}.db", home) as run:
                    _update(run, "event_logs", "event", _MATERIALIZATIONS)
        # The index goes last, so that the next start finds the same runs if this one is cut short.
        _update(index, "asset_keys", "last_materialization", "last_materialization IS NOT NULL")
        _update(index, "event_logs", "event", _MATERIALIZATIONS)
