"""One example of a probing task, and the ways in which a task's examples are grouped and thinned out."""

import hashlib
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import polars as pl

from trimtab.data.rows import Rows, assigned, subject_of
from trimtab.data.spec import RowSource, Shares

T = TypeVar("T")

Span = tuple[int, int]
"""Start and end, in characters."""


@dataclass(frozen=True)
class Origin:
    """Where an example comes from, and the split that it belongs to."""

    source: str
    row: int
    group: str | None = None
    split: str | None = None
    copy_of: str | None = None
    """A name that near copies share."""


@dataclass(frozen=True)
class TaskExample:
    """A text with a class. The class is about the whole text, about one span, or about a pair of spans."""

    origin: Origin
    text: str
    label: str
    spans: tuple[Span, ...] = ()
    stratum: Hashable = None
    """Classes are balanced among the examples that share this, so that it tells nothing about the class."""


def lottery(*keys: object) -> int:
    """A number that seems random, and depends only on the keys. So a file's order and its other rows play no part."""
    return int.from_bytes(hashlib.sha256(repr(keys).encode()).digest()[:8])


def grouped_by(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """The items that share each value of the key."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def some_of(examples: Sequence[TaskExample], count: int, purpose: str) -> list[TaskExample]:
    """A fixed sample. Tasks about the same words keep the same ones, and so share their activations."""
    return sorted(examples, key=lambda one: (lottery(purpose, one.text, one.spans[:1]), one.spans, one.label))[:count]


def balanced(examples: Sequence[TaskExample]) -> list[TaskExample]:
    """In each split and stratum, as many examples of every class as the rarest has there."""
    class_count = len({example.label for example in examples})
    kept = []
    for stratum in grouped_by(examples, lambda one: (one.origin.split, one.stratum)):
        classes = grouped_by(stratum, lambda one: one.label)
        if len(classes) == class_count:
            size = min(map(len, classes))
            kept += [example for members in classes for example in some_of(members, size, "balance")]
    return kept


def roughly_balanced(examples: Sequence[TaskExample]) -> list[TaskExample]:
    """In each split, no class keeps more examples than the median class. With many classes, the rarest is too small."""
    kept = []
    for split in grouped_by(examples, lambda one: one.origin.split):
        classes = grouped_by(split, lambda one: one.label)
        size = statistics.median_low(map(len, classes))
        kept += [example for members in classes for example in some_of(members, size, "balance")]
    return kept


def with_splits(origins: Sequence[Origin], texts: Sequence[str], shares: Shares, source: RowSource) -> list[Origin]:
    """Give a group and a split to each origin that has none, by the rules of every other data set."""
    columns = {
        "id": [str(index) for index in range(len(texts))],
        "subject": [subject_of(text) for text in texts],
        "group": [origin.group for origin in origins],
        "split": [origin.split for origin in origins],
    }
    frame = pl.DataFrame(columns, schema=dict.fromkeys(columns, pl.String))
    frame = frame.with_columns(history=None, references=None)
    lines = assigned([Rows(frame)], shares, [source]).frame.iter_rows(named=True)
    return [
        replace(origin, group=line["group"], split=line["split"], copy_of=line.get("copy_of"))
        for origin, line in zip(origins, lines, strict=True)
    ]
