"""One task's rows in one split, and the spans that they are about."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl
from jaxtyping import Int

from trimtab.core.example import Example, Prompt


class TextSpan(NamedTuple):
    """Some characters of a text."""

    text: str
    start: int
    end: int

    @property
    def quoted(self) -> str:
        return self.text[self.start : self.end]

    @property
    def cuts_a_word(self) -> bool:
        """Whether it starts or ends between two letters or digits. A text with no spaces has no words to cut."""
        around_ends = (self.text[end - 1 : end + 1] for end in (self.start, self.end) if 0 < end < len(self.text))
        return " " in self.text and any(pair.isalnum() for pair in around_ends)

    @property
    def example(self) -> Example:
        """The span as the shared stages read it. It has no name or label, so every task can use its activations."""
        return Example("", "", Prompt("", chat=False), self.text, False, (self.start, self.end))


def _spans(rows: pl.DataFrame, start: str, end: str) -> list[TextSpan]:
    return [TextSpan(*row) for row in rows.select("reply", start, end).drop_nulls().iter_rows()]


def spans_by_place(rows: pl.DataFrame) -> list[list[TextSpan]]:
    """The rows' first spans, and their second spans if they have any."""
    places = (_spans(rows, "start", "end"), _spans(rows, "second_start", "second_end"))
    return [spans for spans in places if spans]


def distinct_spans(rows: pl.DataFrame) -> list[TextSpan]:
    """Every span of every task, once. A text's spans stand together, to share its pass through the model."""
    return sorted({span for spans in spans_by_place(rows) for span in spans})


def task_names(rows: pl.DataFrame) -> list[str]:
    return rows["task"].unique().sort().to_list()


def classes_of(rows: pl.DataFrame, task: str) -> list[str]:
    return rows.filter(task=task)["target"].unique().sort().to_list()


@dataclass(frozen=True)
class TaskRows:
    rows: pl.DataFrame
    classes: Sequence[str]

    @classmethod
    def of(cls, split: pl.DataFrame, task: str, classes: Sequence[str]) -> "TaskRows":
        return cls(split.filter(task=task), classes)

    @cached_property
    def spans(self) -> list[list[TextSpan]]:
        """The first span of each row, and for pairs, the second span of each."""
        return spans_by_place(self.rows)

    @property
    def is_about_whole_texts(self) -> bool:
        return all(span.quoted == span.text for spans in self.spans for span in spans)

    @cached_property
    def targets(self) -> Int[np.ndarray, " rows"]:
        """The index of each row's class. It is -1 for a class that the train split lacks, which no probe predicts."""
        index_of = {name: index for index, name in enumerate(self.classes)}
        return np.array([index_of.get(name, -1) for name in self.rows["target"]], np.int64)

    @property
    def groups(self) -> list[str]:
        return self.rows["group"].to_list()
