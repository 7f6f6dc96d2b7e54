"""The one reader of users' files and hub data sets. It never retypes or trims a cell."""

import csv
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import polars as pl

from trimtab.core.errors import BadInput, listing
from trimtab.data.spec import HubSet, Source

Numbered = Iterator[tuple[int, Any]]

LINE = "line"
"""The only column of a text file, or of a JSON array of strings."""

_LONGEST_CELL = 2**24
_MOST_TITLE_LINES = 10
_USUAL_COLUMNS = ("question", "instruction", "statement", "sentence", "query")


def _fold(name: str) -> str:
    return "_".join(name.casefold().split())


@dataclass(frozen=True)
class Table:
    source: Source
    numbers: list[int]
    """Rows as their author counts them: as a spreadsheet does in CSV, by line in JSON Lines and text, else from 1."""
    columns: dict[str, list[Any]]

    def find(self, *names: str) -> str | None:
        """The first of these columns that exists, in any case or spacing."""
        for name in names:
            matches = [name] if name in self.columns else [c for c in self.columns if _fold(c) == _fold(name)]
            if len(matches) > 1:
                raise BadInput(f"{self.source.name} has the columns {listing(map(repr, matches))}. Name one exactly.")
            if matches:
                return matches[0]
        return None

    def role(self, role: str, *usual: str) -> str | None:
        """The column that the study names for a role, else one with the role's own or a usual name."""
        if (named := getattr(self.source, role, None)) is not None:
            return self.find(named) or self.lacks(f"the column {named!r}, which the study names as `{role}`")
        return None if role in self.source.model_fields_set else self.find(role, *usual)

    def require(self, role: str, *usual: str) -> str:
        return self.role(role, *usual) or self.lacks(f"a `{role}` column. Name one in the study with `{role}: COLUMN`")

    def lacks(self, what: str) -> str:
        raise BadInput(f"{self.source.name} lacks {what}. Its columns are {listing(map(repr, self.columns), 20)}.")

    def text(self, value: Any, number: int, column: str) -> str:
        if isinstance(value, list | dict | bytes):
            raise BadInput(f"{self.source.name}, row {number}: {column!r} holds a {type(value).__name__}, not text.")
        text = "" if value is None else value if isinstance(value, str) else str(value)
        if not text.isascii() and any("\ud800" <= character <= "\udfff" for character in text):
            raise BadInput(f"{self.source.name}, row {number}: {column!r} holds half of a Unicode surrogate pair.")
        return text

    def texts(self, column: str) -> list[str]:
        return [self.text(v, number, column) for number, v in zip(self.numbers, self.columns[column], strict=True)]


def _header_line(lines: list[str], columns: set[str]) -> int:
    """The first that names a column which is looked for. What stands above it is a title."""
    for number, line in enumerate(lines):
        if columns.intersection(_fold(cell.strip(' "')) for cell in re.split("[,;\t\n]", line)):
            return number
    return next((number for number, line in enumerate(lines) if line.strip(" \t\n,;")), 0)


def _delimited(path: Path, columns: set[str]) -> Numbered:
    csv.field_size_limit(_LONGEST_CELL)
    with path.open(encoding="utf-8-sig") as file:
        titles = _header_line(opening := [file.readline(_LONGEST_CELL) for _ in range(_MOST_TITLE_LINES)], columns)
        delimiter = max("\t,;" if path.suffix.lower() == ".tsv" else ",;\t", key=opening[titles].count)
        file.seek(0)
        header: list[str] = []
        number = 0
        try:
            for number, cells in enumerate(
                csv.reader(islice(file, titles, None), delimiter=delimiter, strict=True), titles + 1
            ):
                if not any(cell.strip() for cell in cells):
                    continue
                if not header:
                    header = [cell.strip() for cell in cells]
                    if twice := {name for name in header if name and header.count(name) > 1}:
                        raise BadInput(f"{path.name} has two columns called {listing(map(repr, twice))}. Rename one.")
                elif any(cell.strip() for cell in cells[len(header) :]):
                    raise BadInput(
                        f"{path.name}, row {number} has {len(cells)} cells under a header of {len(header)} "
                        f"({listing(map(repr, header), 4)}). A cell that holds "
                        f"{delimiter!r} must be in double quotes."
                    )
                else:
                    yield number, {name: cell for name, cell in zip(header, cells, strict=False) if name}
        except csv.Error as error:
            raise BadInput(f"{path.name}, row {number + 1} is not valid CSV: {error}. Check its quotes.") from error


def _parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{where} is not valid JSON: {error}.") from error


def _lines(path: Path) -> Numbered:
    with path.open(encoding="utf-8-sig") as file:
        yield from ((number, line.removesuffix("\n")) for number, line in enumerate(file, 1) if line.strip())


def _json_lines(path: Path) -> Numbered:
    return ((number, _parse_json(line, f"{path.name}, line {number}")) for number, line in _lines(path))


def _json(path: Path) -> Numbered:
    rows = _parse_json(path.read_text(encoding="utf-8-sig"), path.name)
    if not isinstance(rows, list):
        raise BadInput(f"{path.name} must hold one JSON array of rows.")
    return enumerate(rows, 1)


def _parquet(path: Path) -> Numbered:
    try:
        return enumerate(pl.read_parquet(path, glob=False).iter_rows(named=True), 1)
    except pl.exceptions.PolarsError as error:
        raise BadInput(f"{path.name} is not valid Parquet: {error}.") from error


def _words(path: Path) -> Iterator[dict[str, Any]]:
    import conllu

    with path.open(encoding="utf-8-sig") as file:
        try:
            for sentence in conllu.parse_incr(file):
                words = [word for word in sentence if isinstance(word["id"], int)]  # Not ranges or empty nodes.
                text, start = " ".join(word["form"] for word in words), 0
                for word in words:
                    place = {"text": text, "start": start, "end": start + len(word["form"]), "head": word["head"]}
                    yield place | {"label": word["upos"]} | {name: word[name] for name in ("upos", "xpos", "deprel")}
                    start += len(word["form"]) + 1
        except (conllu.exceptions.ParseException, KeyError) as error:
            raise BadInput(f"{path.name} is not valid CoNLL-U: {error}.") from error


_READERS: dict[str, Callable[[Path], Numbered]] = {
    ".conllu": lambda path: enumerate(_words(path), 1),
    ".json": _json,
    ".jsonl": _json_lines,
    ".parquet": _parquet,
    ".txt": _lines,
}


def _hub(hub: HubSet) -> Numbered:
    import datasets

    datasets.disable_progress_bars()
    try:
        return enumerate(datasets.load_dataset(hub.id, hub.config, split=hub.split, revision=hub.revision), 1)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise BadInput(f"The data set {hub.id!r} could not be loaded: {error}") from error


def _flat(row: Any, prefix: str = "") -> Iterable[tuple[str, Any]]:
    """Nested objects become dotted columns, such as `positive.prompt`."""
    if not isinstance(row, dict):
        return [(prefix.removesuffix(".") or LINE, row)]
    return [cell for name, value in row.items() for cell in _flat(value, f"{prefix}{name}.")]


def _rows(source: Source) -> list[tuple[int, Any]]:
    if source.hub:
        return list(_hub(source.hub))
    assert source.path
    if not source.path.is_file():
        raise BadInput(f"The data file {source.path} does not exist. Paths are relative to the study file.")
    named = (value for _, value in source if isinstance(value, str))
    columns = set(map(_fold, chain(type(source).model_fields, named, _USUAL_COLUMNS))) - {"path", "hub", "limit"}
    readers = dict.fromkeys((".csv", ".tsv"), lambda path: _delimited(path, columns)) | _READERS
    if (reader := readers.get(source.path.suffix.lower())) is None:
        raise BadInput(f"{source.name} is not a kind of file that trimtab reads: {', '.join(readers)}.")
    try:
        return list(reader(source.path))
    except UnicodeDecodeError as error:
        raise BadInput(f"{source.name} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except OSError as error:
        raise BadInput(f"{source.path} could not be read: {error.strerror}.") from error


def read_table(source: Source) -> Table:
    rows, skipped = _rows(source), set(source.skip_rows)
    if absent := skipped.difference(number for number, _ in rows):
        raise BadInput(f"{source.name} has no row {listing(sorted(absent))}, which `skip_rows` names.")
    if not (rows := [row for row in rows if row[0] not in skipped]):
        raise BadInput(f"{source.name} has no rows.")
    columns: dict[str, list[Any]] = {}
    for index, (_, row) in enumerate(rows):
        for name, value in _flat(row):
            if name not in columns:
                columns[name] = [None] * len(rows)
            columns[name][index] = value
    return Table(source, [number for number, _ in rows], columns)


_TRUTH = {"1": True, "1.0": True, "true": True, "yes": True, "positive": True}
_TRUTH |= {"0": False, "0.0": False, "false": False, "no": False, "negative": False}


def read_classes(table: Table, column: str) -> list[str]:
    labels = [label.strip() for label in table.texts(column)]
    if blank := [number for number, label in zip(table.numbers, labels, strict=True) if not label]:
        raise BadInput(f"{table.source.name}: {column!r} is empty in rows {listing(blank)}. Label or remove them.")
    return labels


def are_truth_values(labels: list[str]) -> bool:
    return {label.casefold() for label in labels} <= set(_TRUTH)


def read_numbers(table: Table, column: str) -> list[float]:
    numbers = pl.Series(table.texts(column)).str.strip_chars().cast(pl.Float64, strict=False).to_list()
    if bad := [row for row, n in zip(table.numbers, numbers, strict=True) if n is None or not math.isfinite(n)]:
        raise BadInput(f"{table.source.name}: {column!r} is not a number such as -12.5 in rows {listing(bad)}.")
    return numbers


def read_labels(table: Table, column: str, positive: tuple[str, ...] | None) -> list[bool]:
    labels = [label.casefold() for label in read_classes(table, column)]
    if positive is not None:
        wanted = {label.strip().casefold() for label in positive}
        if absent := wanted - set(labels):
            raise BadInput(
                f"{table.source.name}: no row has the `positive_label` {listing(map(repr, sorted(absent)))}. "
                f"{column!r} holds {listing(map(repr, sorted(set(labels))))}."
            )
        return [label in wanted for label in labels]
    if unknown := sorted(set(labels) - set(_TRUTH)):
        raise BadInput(
            f"{table.source.name}: {column!r} holds {listing(map(repr, unknown))} (first in row "
            f"{min(table.numbers[labels.index(label)] for label in unknown[:12])}). "
            "Say which labels mark the concept with `positive_label`."
        )
    return [_TRUTH[label] for label in labels]
