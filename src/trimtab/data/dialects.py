"""Tell how a delimited file uses quotes and spaces, which neither CSV nor TSV declares."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence

_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
_QUOTED_PART = re.compile(r'"[^"]*(?:"|\Z)')


def _is_valid_csv(lines: Iterable[str]) -> bool:
    try:
        for _ in csv.reader(lines, delimiter="\t", strict=True):
            pass
    except csv.Error:
        return False
    return True


def quotes_are_text(header: str, lines: Iterable[str]) -> bool:
    """Whether the quotes of a tab-separated file belong to its texts, and were not put around them by a CSV writer.

    They do if every line that has a quote is a whole row, and some quote stands where no writer would put one. A
    writer's cell with a tab or a line break in it leaves a line with too many or too few cells.
    """
    headings = header.rstrip("\n").split("\t")
    if any(map(_QUOTED_CELL.fullmatch, headings)):
        return False
    if len(headings) == 1:
        return not _is_valid_csv(lines)
    unclosed = inside_plain_cell = doubled = False
    for line in lines:
        if '"' not in line:
            continue
        cells = line.rstrip("\n").split("\t")
        if len(cells) < len(headings) or any(cells[len(headings) :]):
            return False
        for cell in cells:
            if not cell.startswith('"'):
                inside_plain_cell |= '"' in cell
            elif _QUOTED_CELL.fullmatch(cell):
                doubled |= '""' in cell[1:-1]
            else:
                unclosed = True
    return unclosed or (inside_plain_cell and not doubled)


def _is_spaced(cells: Sequence[str]) -> bool:
    return len(cells) > 1 and all(cell.startswith(" ") or not cell for cell in cells[1:])


def spaces_follow_delimiters(opening: Sequence[str], delimiter: str) -> bool:
    """Whether the header and most of the first rows have a space after every delimiter, as people type them.

    The header must agree, because a reply such as ` (A)` often begins with a space of its own.
    """
    unquoted = _QUOTED_PART.sub("x", "".join(opening))
    header, *rows = [line.split(delimiter) for line in unquoted.split("\n") if line.strip()] or [[]]
    return _is_spaced(header) and any(header[1:]) and 2 * sum(map(_is_spaced, rows)) >= len(rows)


def noting_spaced_quotes(lines: Iterable[str], delimiter: str, noted: list[str]) -> Iterator[str]:
    """Pass the lines on, and add to `noted` those in which a space and a quote follow a delimiter."""
    mark = f'{delimiter} "'
    for line in lines:
        if mark in line:
            noted.append(line)
        yield line


def has_spaced_quote(cells: Sequence[str], lines: Sequence[str], delimiter: str) -> bool:
    """Whether a space stands before a cell's opening quote, so that the quote was read as text.

    A cell that really begins with a space and a quote is written otherwise, with that quote doubled.
    """
    return any(delimiter + cell in line for cell in cells[1:] if cell.startswith(' "') for line in lines)
