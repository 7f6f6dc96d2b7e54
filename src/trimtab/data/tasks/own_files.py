"""Read a task of the user's own: a table of texts, spans or pairs of spans, or an edge probing file of jiant."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from trimtab.core.errors import BadInput, listing
from trimtab.data.labels import read_classes
from trimtab.data.spans import read_places
from trimtab.data.spec import RowSource, Shares
from trimtab.data.tables import Table, read_table
from trimtab.data.tasks.example import Origin, Span, TaskExample, grouped_by, with_splits
from trimtab.data.tasks.spec import TaskSource

_SPAN_KEYS = ("span", "start", "end")
_TARGETS = "targets"
"""In jiant's files, the list of a text's labelled spans."""


def _as_row_source(source: TaskSource, **columns: str | None) -> RowSource:
    """The same file, as the readers of labels and spans take it. `columns` are those of one span."""
    keys = {key: getattr(source, key) for key in source.model_fields_set & RowSource.model_fields.keys()}
    return RowSource.model_validate(keys | columns)


def _spans(table: Table, source: TaskSource, text_column: str, prefix: str) -> list[Span] | None:
    """Each row's first span, or with the prefix `second_` its second, if the table has columns for it."""
    columns = {key: table.role(prefix + key) for key in _SPAN_KEYS}
    if not any(columns.values()):
        return None
    if not columns["span"]:
        columns |= {key: table.require(prefix + key) for key in ("start", "end")}
    quotes = columns["span"] if all(columns.values()) else None  # Only characters can place a word that stands twice.
    one_span = _as_row_source(source, **(columns | {"span": None} if quotes else columns))
    places = read_places(replace(table, source=one_span, taken={}), one_span, text_column)
    spans = [(start or 0, end or 0) for start, end, _ in places]
    if quotes:
        _require_quoted(table, spans, text_column, quotes, prefix)
    return spans


def _require_quoted(table: Table, spans: list[Span], text_column: str, quote_column: str, prefix: str) -> None:
    rows = zip(table.numbers, table.texts(text_column), spans, table.texts(quote_column), strict=True)
    if differing := [row for row, text, span, quote in rows if text[slice(*span)].strip() != quote.strip()]:
        raise BadInput(
            f"{table.source.name}, rows {listing(differing)}: the characters from `{prefix}start` to `{prefix}end` are "
            f"not what {quote_column!r} quotes. Correct them, or say `{prefix}start: null` to go by the quotes alone."
        )


def _origins(table: Table) -> list[Origin]:
    rows = zip(table.numbers, *table.groups_and_splits(), strict=True)
    return [Origin(table.source.name, *row) for row in rows]


def _table_examples(table: Table, source: TaskSource, text_column: str, origins: list[Origin]) -> list[TaskExample]:
    labels = read_classes(table, _as_row_source(source), table.require("label"))
    first = _spans(table, source, text_column, "")
    second = _spans(table, source, text_column, "second_")
    if second and not first:
        table.lacks("a first span to go with the second. Name its column with `span`, or with `start` and `end`")
    spans = [column for column in (first, second) if column]
    rows = zip(origins, table.texts(text_column), labels, *spans, strict=True)
    return [TaskExample(origin, text, label, tuple(own)) for origin, text, label, *own in rows]


def _is_range(span: Any, word_count: int) -> bool:
    is_pair = isinstance(span, list) and len(span) == 2 and all(type(end) is int for end in span)
    return is_pair and 0 <= span[0] < span[1] <= word_count


def _jiant_examples(origin: Origin, text: str, targets: Any) -> Iterator[TaskExample]:
    """A span is the index of its first word, and the index after its last."""
    where = f"{origin.source}, row {origin.row}"
    if not (isinstance(targets, list) and all(isinstance(target, dict) for target in targets)):
        raise BadInput(f"{where}: `{_TARGETS}` must be a list of objects, each with `span1` and `label`.")
    words = list(re.finditer(r"\S+", text))
    for target in targets:
        ranges = [target.get("span1"), *filter(None, [target.get("span2")])]
        if not all(_is_range(span, len(words)) for span in ranges):
            raise BadInput(f"{where}: {ranges} are not ranges of the text's {len(words)} words, such as [0, 2].")
        labels = target["label"] if isinstance(target.get("label"), list) else [target.get("label")]
        if len(labels) != 1 or not isinstance(labels[0], str | int) or not str(labels[0]).strip():
            raise BadInput(f"{where}: each target needs exactly one `label`, and one has {labels}.")
        spans = tuple((words[first].start(), words[stop - 1].end()) for first, stop in ranges)
        yield TaskExample(origin, text, str(labels[0]).strip(), spans)


def _refuse_inconsistent(examples: list[TaskExample], name: str) -> None:
    by_span_count = grouped_by(examples, lambda one: len(one.spans))
    if len(by_span_count) > 1:
        rows = sorted({one.origin.row for one in min(by_span_count, key=len)})
        raise BadInput(f"{name}, rows {listing(rows)}: a task's examples must all have one span, or all have two.")
    copies = grouped_by(examples, lambda one: (one.text, one.spans))
    disputed = [same for same in copies if len({one.label for one in same}) > 1]
    if disputed:
        rows = sorted({one.origin.row for same in disputed for one in same})
        raise BadInput(
            f"{name}, rows {listing(rows)}: the same example has several labels. Keep one, or name the rows under "
            "`skip_rows`. If the labels are about parts of the text, name their column with `span`."
        )


def read_own_task(source: TaskSource, shares: Shares) -> tuple[list[TaskExample], dict[str, str]]:
    """The examples of one file, each with its group and split, and the column that each role was read from."""
    table = read_table(source)
    text_column = table.require("text", "sentence", "statement")
    texts = table.texts(text_column)
    origins = with_splits(_origins(table), texts, shares, _as_row_source(source))
    if _TARGETS in table.columns and not table.role("label"):
        rows = zip(origins, texts, table.columns[_TARGETS], strict=True)
        examples = [example for row in rows for example in _jiant_examples(*row)]
    else:
        examples = _table_examples(table, source, text_column, origins)
    _refuse_inconsistent(examples, source.name)
    return examples, table.taken
