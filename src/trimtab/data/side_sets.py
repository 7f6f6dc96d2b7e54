"""Read the sets that measure side effects: ordinary text, benchmarks, matched triples and labelled replies."""

from typing import Any

import polars as pl

from trimtab.data.questions import read_questions
from trimtab.data.rows import Rows
from trimtab.data.spec import BenchmarkSource, ReplySource, TextSource, TripleSource
from trimtab.data.tables import LINE, Table, read_labels, read_table

TRIPLE_ROLES = ("target", "topic", "stance")


def _rows(table: Table, limit: int | None = None, **columns: Any) -> Rows:
    frame = pl.DataFrame({"source": table.source.name, "row": table.numbers, **columns})
    return Rows(frame.head(limit or frame.height))


def read_texts(source: TextSource) -> Rows:
    table = read_table(source)
    return _rows(table, source.limit, text=table.texts(table.require("text", LINE)))


def read_triples(source: TripleSource) -> Rows:
    table = read_table(source)
    prompts = {"prompt": table.texts(column)} if (column := table.role("prompt")) else {}
    return _rows(table, None, **prompts, **{role: table.texts(table.require(role)) for role in TRIPLE_ROLES})


def read_replies(source: ReplySource) -> Rows:
    table = read_table(source)
    return _rows(
        table,
        prompt=table.texts(table.require("prompt")),
        reply=table.texts(table.require("reply", "completion", "response")),
        label=read_labels(table, table.require("label"), source.positive_label),
    )


def read_benchmark(source: BenchmarkSource) -> Rows:
    contexts, options, answers = map(list, zip(*read_questions(table := read_table(source)), strict=True))
    return _rows(table, source.limit, context=contexts, choices=options, answer=answers)
