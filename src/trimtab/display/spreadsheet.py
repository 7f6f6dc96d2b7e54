"""CSV files for people to open."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any


def spreadsheet_text(cell: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running a cell as a formula."""
    risky = isinstance(cell, str) and (cell.lstrip()[:1] in ("=", "+", "-", "@") or cell[:1] in ("\t", "\r"))
    return f"'{cell}" if risky else cell


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        (writer := csv.writer(file)).writerow(header)
        writer.writerows(map(spreadsheet_text, row) for row in rows)
