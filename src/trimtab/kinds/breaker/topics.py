"""A breaker's prompts as one table. The label marks the target, and the column `target` names each prompt's file."""

from dataclasses import dataclass, replace

import polars as pl

from trimtab.core.example import Case
from trimtab.data.examples import cases_of
from trimtab.data.rows import assigned, lines_of
from trimtab.data.spec import RowSource
from trimtab.data.tables import read_table
from trimtab.kinds.breaker.spec import Breaker
from trimtab.stages.sets import RowSet, Split, stored_rows
from trimtab.stages.stage_context import StageContext


def read_topics(ctx: StageContext, spec: Breaker) -> RowSet:
    sources: list[RowSource] = [spec.target, *spec.keep]
    names = [source.name for source in sources]
    parts = []
    for index, source in enumerate(sources):
        name = source.name if names.count(source.name) == 1 else f"{source.name} ({index + 1})"
        rows = lines_of(read_table(source), source, "none")
        marked = rows.frame.with_columns(label=pl.lit(index == 0), target=pl.lit(name))
        parts.append(replace(rows, frame=marked))
    return stored_rows(ctx, assigned(parts, spec.shares, sources))


@dataclass(frozen=True)
class Topic:
    """The prompts that one file has in one split."""

    name: str
    is_target: bool
    cases: list[Case]


def topics_of(split: Split, most: int | None = None) -> list[Topic]:
    """The target first, and then the topics to keep by their names."""
    files = split.rows.sort("label", "target", descending=[True, False], maintain_order=True)
    return [
        Topic(name, is_target, cases_of(rows)[:most])
        for (is_target, name), rows in files.group_by("label", "target", maintain_order=True)
    ]
