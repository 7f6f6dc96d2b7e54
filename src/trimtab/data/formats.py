"""Each kind of file, and hub data sets, as a stream of numbered rows."""

import csv
import json
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import polars as pl

from trimtab.core.errors import BadInput, listing
from trimtab.data import dialects
from trimtab.data.shards import files_of
from trimtab.data.spec import USUAL_NAMES, HubSet, Source

Numbered = Iterator[tuple[int, Any]]
"""Rows as their author counts them: as a spreadsheet does, by line in JSON Lines and text, else from 1."""

LONGEST_ROW = 2**24
"""Characters."""
_LARGEST_WHOLE = 2**29
"""Bytes, of a file that cannot be read a row at a time."""
_MOST_TITLE_LINES = 10
_NOT_COLUMNS = {"path", "hub", "limit", "sheet", "encoding", "system", "input", "missing_labels"}


def fold(name: str) -> str:
    return "_".join(name.casefold().split())


def _text(source: Source) -> Iterator[str]:
    with source.file.open(encoding=source.encoding or "utf-8-sig") as file:
        for number, line in enumerate(iter(partial(file.readline, LONGEST_ROW + 1), ""), 1):
            if len(line) > LONGEST_ROW:
                raise BadInput(f"{source.name}, line {number} is longer than {LONGEST_ROW:,} characters.")
            yield line.removeprefix("\ufeff") if number == 1 else line


def _refuse_if_large(source: Source, size: int) -> None:
    if size > _LARGEST_WHOLE:
        raise BadInput(f"{source.name} holds more than 512 MiB. Save it as JSON Lines, CSV or Parquet.")


def _looked_for(source: Source) -> set[str]:
    named = (value for name, value in source if isinstance(value, str) and name not in ("sheet", "encoding"))
    return set(map(fold, chain(type(source).model_fields.keys() - _NOT_COLUMNS, named, *USUAL_NAMES.values())))


def _titles(opening: list[list[str]], source: Source) -> int:
    """Count the rows above the header: the first to name a column that is looked for, or else to have several."""
    wanted = _looked_for(source)
    filled = [[fold(name) for cell in cells if (name := cell.strip(' "\n'))] for cells in opening]
    widths = [len(names) for names in filled if names]
    tabular = len(widths) > 2 and min(widths[-3:]) > 1
    # A column of row numbers may have no heading.
    wide = [at for at, names in enumerate(filled) if names and len(names) + (not opening[at][0].strip()) > tabular]

    def is_header(number: int) -> bool:
        """A label that happens to be a role's name stands in other rows too, or is `positive` with no `negative`."""
        own = wanted.intersection(filled[number])
        own -= {name for other, names in enumerate(filled) if other != number and len(names) > 1 for name in names}
        return bool(own - {"positive", "negative"}) or len(own) == 2

    named_rows = [number for number in wide if wanted.intersection(filled[number])]
    first_is_named = named_rows and named_rows[0] == wide[0]
    return wide[0] if first_is_named else next(filter(is_header, named_rows), wide[0] if wide else 0)


def _under_header(name: str, rows: Iterable[tuple[int, list[Any]]], remedy: str) -> Numbered:
    header: list[str] = []
    for number, cells in rows:
        if not (cells and (str(cells[0]).strip() or any(str(cell).strip() for cell in cells))):
            continue
        if not header:
            header = [str(cell).strip() for cell in cells]
            if twice := {column for column in header if column and header.count(column) > 1}:
                raise BadInput(f"{name} has two columns called {listing(map(repr, twice))}. Rename one.")
        elif len(cells) > len(header) and any(str(cell).strip() for cell in cells[len(header) :]):
            raise BadInput(
                f"{name}, row {number} has {len(cells)} cells under a header of {len(header)} "
                f"({listing(map(repr, header), 4)}). {remedy}"
            )
        else:
            row = dict(zip(header, cells, strict=False))
            row.pop("", None)  # A column with no heading is not read.
            yield number, row


def _records(source: Source, opening: list[str], titles: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The cells of the header and of each row. `opening` is the file's first lines, of which `titles` are titles."""
    lines: Iterable[str] = islice(_text(source), titles, None)
    literal, spaced = False, False
    spaced_quotes: list[str] = []
    if delimiter == "\t":
        literal = dialects.quotes_are_text(opening[titles], islice(_text(source), titles + 1, None))
    elif not (spaced := dialects.spaces_follow_delimiters(opening[titles:], delimiter)):
        lines = dialects.noting_spaced_quotes(lines, delimiter, spaced_quotes)
    quoting: Any = csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True)
    number = titles
    try:
        for number, cells in enumerate(reader, titles + 1):
            if spaced_quotes:
                if dialects.has_spaced_quote(cells, spaced_quotes, delimiter):
                    raise BadInput(
                        f"{source.name}, row {number} has a space between {delimiter!r} and a cell's opening quote. "
                        f"Remove the space, or put one after every {delimiter!r} of the header and the rows."
                    )
                spaced_quotes.clear()
            yield number, cells
    except csv.Error as error:
        raise BadInput(f"{source.name}, row {number + 1} is not valid CSV: {error}. Check its quotes.") from error


def _delimited(source: Source) -> Numbered:
    csv.field_size_limit(LONGEST_ROW)
    opening = list(islice(_text(source), _MOST_TITLE_LINES)) or [""]
    titles = _titles(
        [max((next(csv.reader([line], delimiter=mark), []) for mark in ",;\t"), key=len) for line in opening], source
    )
    delimiter = max("\t,;" if source.suffix == ".tsv" else ",;\t", key=opening[titles].count)
    remedy = f"A cell that holds {delimiter!r} must be in double quotes."
    return _under_header(source.name, _records(source, opening, titles, delimiter), remedy)


def _as_shown(cell: Any) -> Any:
    """A date stays a date, since nothing says how it was typed."""
    if isinstance(cell, bool | int | float):
        return str(cell).upper() if isinstance(cell, bool) else f"{cell:.15g}"
    return "" if cell is None else cell


def _sheet(book: Any, source: Source) -> Iterable[tuple[Any, ...]]:
    """Sheets of notes, with one column and no heading that is looked for, are passed over."""
    openings = {one.title: list(islice(filter(any, one.values), _MOST_TITLE_LINES)) for one in book.worksheets}
    filled, wanted = [name for name, rows in openings.items() if rows], _looked_for(source)
    likely = [name for name in filled if any(fold(str(cell)) in wanted for row in openings[name] for cell in row)]
    tables = [name for name in filled if any(sum(map(bool, row)) > 1 for row in openings[name])]
    chosen = [source.sheet] if source.sheet else likely if likely and {*tables} <= {*likely} else filled
    if len(chosen) > 1 or not {*chosen} <= {*filled}:
        raise BadInput(f"{source.name} has the sheets {listing(map(repr, filled))}. Name one with `sheet`.")
    return book[chosen[0]].values if chosen else ()


def _workbook(source: Source) -> Numbered:
    import openpyxl

    try:
        with zipfile.ZipFile(source.file) as archive:
            _refuse_if_large(source, sum(member.file_size for member in archive.infolist()))
        with closing(openpyxl.load_workbook(source.file, read_only=True, data_only=True)) as book:
            for sheet in book.worksheets:  # Some writers state a wrong size, past which rows would be dropped.
                sheet.reset_dimensions()
            values = _sheet(book, source)
            opening = list(islice(rows := (list(map(_as_shown, row)) for row in values), _MOST_TITLE_LINES))
            titles = _titles([list(map(str, row)) for row in opening], source)
            below = enumerate(chain(opening[titles:], rows), titles + 1)
            yield from _under_header(source.name, below, "Give every column a heading.")
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise BadInput(f"{source.name} is not a valid .xlsx workbook: {error}.") from error


def _parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{where} is not valid JSON: {error}.") from error


def _lines(source: Source) -> Numbered:
    return ((number, line.removesuffix("\n")) for number, line in enumerate(_text(source), 1) if line.strip())


def _json_lines(source: Source) -> Numbered:
    return ((number, _parse_json(line, f"{source.name}, line {number}")) for number, line in _lines(source))


def _json(source: Source) -> Numbered:
    _refuse_if_large(source, source.file.stat().st_size)
    rows = _parse_json(source.file.read_text(source.encoding or "utf-8-sig").strip() or "[]", source.name)
    if not isinstance(rows, list):
        raise BadInput(f"{source.name} must hold one JSON array of rows.")
    return enumerate(rows, 1)


def _parquet(source: Source) -> Numbered:
    try:
        for_each = (part.iter_rows(named=True) for part in pl.scan_parquet(source.file, glob=False).collect_batches())
        yield from enumerate(chain.from_iterable(for_each), 1)
    except pl.exceptions.PolarsError as error:
        raise BadInput(f"{source.name} is not valid Parquet: {error}.") from error


def conllu_sentences(source: Source) -> Iterator[list[Any]]:
    """The words of each sentence of a CoNLL-U file, without its ranges and empty nodes."""
    import conllu

    try:
        for sentence in map(conllu.parse_token_and_metadata, conllu.parse_sentences(_text(source))):  # type: ignore[arg-type]
            yield [word for word in sentence if isinstance(word["id"], int)]
    except (conllu.exceptions.ParseException, KeyError) as error:
        raise BadInput(f"{source.name} is not valid CoNLL-U: {error}.") from error


def _words(source: Source) -> Iterator[dict[str, Any]]:
    try:
        for words in conllu_sentences(source):
            text, start = " ".join(word["form"] for word in words), 0
            for word in words:
                place = {"text": text, "start": start, "end": start + len(word["form"]), "head": word["head"]}
                yield place | {"label": word["upos"]} | {name: word[name] for name in ("upos", "xpos", "deprel")}
                start += len(word["form"]) + 1
    except KeyError as error:
        raise BadInput(f"{source.name} is not valid CoNLL-U: {error}.") from error


_READERS: dict[str, Callable[[Source], Numbered]] = {
    ".csv": _delimited,
    ".tsv": _delimited,
    ".xlsx": _workbook,
    ".json": _json,
    ".jsonl": _json_lines,
    ".parquet": _parquet,
    ".txt": _lines,
    ".conllu": lambda source: enumerate(_words(source), 1),
}


def _hub(hub: HubSet) -> Numbered:
    import datasets

    datasets.disable_progress_bars()
    try:
        return enumerate(datasets.load_dataset(hub.id, hub.config, split=hub.split, revision=hub.revision), 1)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise BadInput(f"The data set {hub.id!r} could not be loaded: {error}") from error


@contextmanager
def reading(source: Source) -> Iterator[None]:
    """Within this block, a file that cannot be opened or decoded is bad input."""
    try:
        yield
    except UnicodeError as error:
        raise BadInput(
            f"{source.name} is not {source.encoding or 'UTF-8'} text ({getattr(error, 'reason', error)}). Save it as "
            "UTF-8, or name its encoding, as in `encoding: cp1252` or `encoding: utf-16`."
        ) from error
    except OSError as error:
        raise BadInput(f"{source.file} could not be read: {error.strerror}.") from error


def _file_rows(source: Source) -> Numbered:
    if source.suffix not in _READERS:
        raise BadInput(f"{source.name} is not a kind of file that trimtab reads: {', '.join(_READERS)}.")
    with reading(source):
        yield from _READERS[source.suffix](source)


def _joined_rows(source: Source, files: list[Path]) -> Numbered:
    """The rows of several files, numbered as if they were one."""
    last = 0
    for file in files:
        before = last
        for number, row in _file_rows(source.model_copy(update={"path": file})):
            last = before + number
            yield last, row


def numbered_rows(source: Source) -> Numbered:
    if source.hub:
        return _hub(source.hub)
    files = files_of(source.file)
    return _file_rows(source) if files == [source.file] else _joined_rows(source, files)
