"""The part of each text that its label is about."""

from trimtab.core.errors import BadInput, listing
from trimtab.data.spec import RowSource
from trimtab.data.tables import Table, read_numbers

Place = tuple[int | None, int | None, int | None]
"""Start and end in characters, and in a treebank the number of the word's head, with 0 for the root."""


def _quoted(text: str, quote: str) -> tuple[int, int]:
    return (text.find(quote), text.find(quote) + len(quote)) if quote and text.count(quote) == 1 else (0, 0)


def read_places(table: Table, source: RowSource, column: str | None) -> list[Place]:
    treebank = source.suffix == ".conllu"
    if not (column and (source.span or source.start or source.end or treebank)):
        return [(None, None, None)] * len(table.numbers)
    texts = table.texts(column)
    if source.span:
        spans = list(map(_quoted, texts, table.texts(table.require("span"))))
    else:
        starts, ends = (map(int, read_numbers(table, table.require(role))) for role in ("start", "end"))
        spans = list(zip(starts, ends, strict=True))
    rows = zip(table.numbers, texts, spans, strict=True)
    if bad := [
        row for row, text, (start, end) in rows if not (0 <= start < end <= len(text) and text[start:end].strip())
    ]:
        raise BadInput(
            f"{source.name}, rows {listing(bad)}: the span is not one part of the text. "
            "A quoted `span` must stand in it exactly once; otherwise give `start` and `end`."
        )
    heads = table.columns["head"] if treebank else [None] * len(texts)
    return [(*span, head) for span, head in zip(spans, heads, strict=True)]
