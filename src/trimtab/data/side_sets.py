"""Read the sets that measure side effects: ordinary text, benchmarks, matched triples and labelled replies."""

import hashlib
import heapq
from typing import Any

import polars as pl

from trimtab.data.conversations import prompt_texts
from trimtab.data.labels import read_classes, truths_of
from trimtab.data.questions import read_questions
from trimtab.data.rows import Rows
from trimtab.data.spec import BenchmarkSource, ReplySource, TextSource, TripleSource
from trimtab.data.tables import LINE, Table, read_table

TRIPLE_ROLES = ("target", "topic", "stance")


def _sample(contents: list[str], limit: int | None) -> list[int]:
    """The positions of the `limit` rows with the least hashes, so that a file's order plays no part in the choice."""
    if limit is None or limit >= len(contents):
        return list(range(len(contents)))
    hashes = [hashlib.sha256(content.encode(errors="surrogatepass")).digest() for content in contents]
    return sorted(heapq.nsmallest(limit, range(len(hashes)), key=hashes.__getitem__))


def _rows(table: Table, kept: list[int] | None = None, **columns: Any) -> Rows:
    frame = pl.DataFrame({"source": table.source.name, "row": table.numbers, **columns})
    return Rows(frame if kept is None else frame[kept].rechunk())


def read_texts(source: TextSource) -> Rows:
    table = read_table(source)
    texts = table.texts(table.require("text", LINE))
    return _rows(table, _sample(texts, source.limit), text=texts)


def read_triples(source: TripleSource) -> Rows:
    table = read_table(source)
    prompts = {"prompt": prompt_texts(table, column)} if (column := table.role("prompt")) else {}
    return _rows(table, None, **prompts, **{role: table.texts(table.require(role)) for role in TRIPLE_ROLES})


def read_replies(source: ReplySource) -> Rows:
    table = read_table(source)
    prompts = prompt_texts(table, table.require("prompt"))
    replies = table.texts(table.require("reply", "completion", "response"))
    column = table.require("label")
    labels = truths_of(table, source, column, read_classes(table, source, column))
    return _rows(table, prompt=prompts, reply=replies, label=labels)


def read_benchmark(source: BenchmarkSource) -> Rows:
    contexts, options, answers = map(list, zip(*read_questions(table := read_table(source)), strict=True))
    questions = ["\n".join([context, *choices]) for context, choices in zip(contexts, options, strict=True)]
    return _rows(table, _sample(questions, source.limit), context=contexts, choices=options, answer=answers)
