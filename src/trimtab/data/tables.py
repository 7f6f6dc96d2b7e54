"""The one reader of users' files and hub data sets. It never retypes or trims a cell."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date, time, timedelta
from itertools import islice
from typing import Any

import polars as pl

from trimtab.core.errors import BadInput, listing
from trimtab.data.formats import LONGEST_ROW, fold, numbered_rows
from trimtab.data.messages import is_message
from trimtab.data.spec import Source

LINE = "line"
"""The only column of a text file, or of a JSON array of strings."""

_MOST_COLUMNS = 20_000
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Table:
    source: Source
    numbers: list[int]
    columns: dict[str, list[Any]]
    taken: dict[str, str] = field(default_factory=dict)
    """The column that was found for each role."""

    def find(self, *names: str) -> str | None:
        """The first of these columns that exists, in any case or spacing."""
        for name in names:
            matches = [name] if name in self.columns else [c for c in self.columns if fold(c) == fold(name)]
            if len(matches) > 1:
                raise BadInput(f"{self.source.name} has the columns {listing(map(repr, matches))}. Name one exactly.")
            if matches:
                return matches[0]
        return None

    def role(self, role: str, *usual: str) -> str | None:
        """The column that the study names for a role, else one with the role's own or a usual name."""
        column: str | None
        if (named := getattr(self.source, role, None)) is not None:
            column = self.find(named) or self.lacks(f"the column {named!r}, which the study names as `{role}`")
        else:
            column = None if self.ignores(role) else self.find(role, *usual)
        self.taken.update({role: column} if column else {})
        return column

    def ignores(self, role: str) -> bool:
        """Whether the study gives `null` for a role."""
        return role in self.source.model_fields_set and getattr(self.source, role) is None

    def require(self, role: str, *usual: str) -> str:
        return self.role(role, *usual) or self.lacks(f"a `{role}` column. Name one in the study with `{role}: COLUMN`")

    def lacks(self, what: str) -> str:
        raise BadInput(f"{self.source.name} lacks {what}. Its columns are {listing(map(repr, self.columns), 20)}.")

    def text(self, value: Any, number: int, column: str) -> str:
        if isinstance(value, list | dict | bytes):
            raise BadInput(f"{self.source.name}, row {number}: {column!r} holds a {type(value).__name__}, not text.")
        if isinstance(value, date | time | timedelta) and self.source.suffix == ".xlsx":
            raise BadInput(f"{self.source.name}, row {number}: {column!r} holds a date. Format the column as text.")
        text = "" if value is None else value if isinstance(value, str) else str(value)
        if len(text) > LONGEST_ROW:
            raise BadInput(f"{self.source.name}, row {number}: {column!r} is longer than {LONGEST_ROW:,} characters.")
        if not text.isascii() and _SURROGATE.search(text):
            raise BadInput(f"{self.source.name}, row {number}: {column!r} holds half of a Unicode surrogate pair.")
        return text

    def texts(self, column: str) -> list[str]:
        return [
            cell
            if type(cell) is str and cell.isascii() and len(cell) <= LONGEST_ROW
            else self.text(cell, number, column)
            for number, cell in zip(self.numbers, self.columns[column], strict=True)
        ]

    def groups_and_splits(self) -> tuple[Sequence[str | None], Sequence[str | None]]:
        """Each row's own group and split, or None where the table has no such column."""
        groups, splits = (
            [cell.strip() for cell in self.texts(column)] if (column := self.role(role)) else [None] * len(self.numbers)
            for role in ("group", "split")
        )
        return groups, [split and split.casefold() for split in splits]


def _flat(row: Any, prefix: str = "") -> Iterable[tuple[str, Any]]:
    """Nested objects become dotted columns, such as `positive.prompt`. A message is also kept whole."""
    if not isinstance(row, dict):
        return [(prefix.removesuffix(".") or LINE, row)]
    if not prefix and dict not in map(type, row.values()):
        return row.items()
    cells = [cell for name, value in row.items() for cell in _flat(value, f"{prefix}{name}.")]
    return [(prefix.removesuffix("."), row), *cells] if prefix and is_message(row) else cells


def _instances(row: dict[str, Any]) -> list[dict[str, Any]]:
    """Self-Instruct lists each instruction's inputs and outputs under `instances`. Each of them is a row."""
    instances = row["instances"]
    if not (instances and isinstance(instances, list) and all(isinstance(one, dict) for one in instances)):
        return [row]
    shared = {name: value for name, value in row.items() if name != "instances"}
    return [shared | instance for instance in instances]


def _kept(source: Source) -> Iterator[tuple[int, Any]]:
    waiting, found = set(source.skip_rows), False
    for number, row in numbered_rows(source):
        if number in waiting:
            waiting.remove(number)
            continue
        found = True
        if type(row) is dict and "instances" in row and "instruction" in row:
            yield from ((number, instance) for instance in _instances(row))
        else:
            yield number, row
    if waiting:
        raise BadInput(f"{source.name} has no row {listing(sorted(waiting))}, which `skip_rows` names.")
    if not found:
        raise BadInput(f"{source.name} has no rows.")


def table_of(source: Source, rows: Iterable[tuple[int, Any]]) -> Table:
    numbers: list[int] = []
    columns: dict[str, list[Any]] = {}
    for index, (number, row) in enumerate(rows):
        numbers.append(number)
        for name, value in _flat(row):
            if (cells := columns.get(name)) is None:
                if len(columns) == _MOST_COLUMNS:
                    raise BadInput(f"{source.name} has more than {_MOST_COLUMNS:,} columns.")
                cells = columns[name] = []
            if len(cells) != index:
                cells[index:] = [None] * (index - len(cells))
            cells.append(value)
    for cells in columns.values():
        cells += [None] * (len(numbers) - len(cells))
    return Table(source, numbers, columns)


def read_table(source: Source) -> Table:
    return table_of(source, _kept(source))


def read_tables(source: Source, size: int) -> Iterator[Table]:
    """A few rows at a time, for files that need not fit in memory."""
    rows = _kept(source)
    while (table := table_of(source, islice(rows, size))).numbers:
        yield table


def read_numbers(table: Table, column: str) -> list[float]:
    numbers = pl.Series(table.texts(column)).str.strip_chars().cast(pl.Float64, strict=False).to_list()
    if bad := [row for row, n in zip(table.numbers, numbers, strict=True) if n is None or not math.isfinite(n)]:
        raise BadInput(f"{table.source.name}: {column!r} is not a number such as -12.5 in rows {listing(bad)}.")
    return numbers
