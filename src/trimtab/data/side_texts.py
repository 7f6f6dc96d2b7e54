"""The texts of a side set that a model is scored on, and the names of the side sets that have such texts."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from trimtab.core.example import Prompt
from trimtab.data.side_sets import TRIPLE_ROLES

TEXTS = ("prose", "on_topic")
BENCHMARK, TRIPLES, LABELLED = "benchmark", "triples", "labelled_replies"

_PLAIN = Prompt("", chat=False)


@dataclass(frozen=True)
class Forced:
    """A reply whose log-probability is taken, and the row that it comes from."""

    row: int
    prompt: Prompt
    reply: str


def teacher_forced(name: str, table: pl.DataFrame) -> Iterator[Forced]:
    """The texts of a side set whose log-probabilities are needed."""
    for row in table.iter_rows(named=True):
        if name in TEXTS:
            yield Forced(row["row"], _PLAIN, row["text"])
        elif name == BENCHMARK:
            yield from (Forced(row["row"], Prompt(row["context"], chat=False), f" {text}") for text in row["choices"])
        elif name == TRIPLES:
            prompt = Prompt(row["prompt"]) if "prompt" in row else _PLAIN
            yield from (Forced(row["row"], prompt, row[role]) for role in TRIPLE_ROLES)
