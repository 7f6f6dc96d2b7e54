"""Data sets and their splits, as artifacts. The splits are distinct types, and each knows whether it is held out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import polars as pl

from trimtab.core.artifact import Artifact
from trimtab.core.errors import BadInput
from trimtab.core.example import Case, Example
from trimtab.core.result import Result
from trimtab.data.choices import are_answers
from trimtab.data.examples import cases_of, examples_of, first_cases, take
from trimtab.data.rows import Rows, fingerprint, subject_of
from trimtab.data.splitting import SPLITS
from trimtab.stages.stage import LoggedRows, stage
from trimtab.stages.stage_context import StageContext

SHIFTED = "shifted."
"""Starts the name of a side set whose labelled rows come from another distribution than the study's data."""

ROWS = "rows.parquet"


class DataLayout(Result):
    """What sort of rows a data set has, which decides how it can be read and scored."""

    spans: bool
    """Whether labels are about spans of a text."""
    replies: bool
    """Whether every row has a prompt and a reply."""
    paired: bool
    """Whether every prompt has a positive and a negative reply."""
    answers: bool
    """Whether those replies are letters, or Yes and No."""


class RowSetResult(DataLayout):
    fingerprint: str
    rows: dict[str, int]
    groups: dict[str, int]
    near_copies: int | None = None
    """How many rows have a near copy. It is None for the first releases, which did not look for any."""
    kept_out_of_heldout: int = 0
    """How many rows went to the select split, because an imported direction was fitted on their group."""


class SplitResult(DataLayout):
    split: str
    rows: int
    groups: int


class SideSetsResult(Result):
    names: list[str]
    rows: dict[str, int]


class Tabular(Artifact):
    """An artifact that holds one table."""

    @cached_property
    def rows(self) -> pl.DataFrame:
        return pl.read_parquet(self.folder / ROWS, glob=False)


class RowSet(Tabular):
    """Every row of a file, with its split. See `trimtab.data.rows` for the columns."""

    result: RowSetResult
    holds_heldout_rows = True

    roles: Mapping[str, str] = {}
    """The column that each role was read from. It is not stored, since the same rows may come from other columns."""


class Split(Tabular):
    result: SplitResult

    @cached_property
    def examples(self) -> list[Example]:
        return examples_of(self.rows)

    @cached_property
    def subjects(self) -> set[str]:
        return subjects(self.rows)

    def cases(self, sign: int, limit: int | None = None) -> list[Case]:
        """The distinct prompts on which a behaviour can be raised, or with a negative sign, lowered."""
        return cases_of(self.rows, label=sign < 0)[:limit]


class TrainSplit(Split):
    leaves_out_heldout_rows = True


class SelectSplit(Split):
    leaves_out_heldout_rows = True


class HeldoutSplit(Split, LoggedRows):
    pass


@dataclass(frozen=True)
class SideTable:
    """A further table that a section is tested on."""

    read: Callable[[], Rows]
    must_be_unseen: bool = False
    """Whether its prompts must not be among those that were fitted or chosen on."""
    needs_an_interval: bool = False
    """Whether it must have enough groups for an interval."""


class SideSets(Artifact):
    """Tables by name, such as `prose` or `regression.over_refusal`. They are for testing, so they count as held out."""

    result: SideSetsResult
    holds_heldout_rows = True

    @property
    def names(self) -> list[str]:
        return self.result.names

    def table(self, name: str) -> pl.DataFrame:
        return pl.read_parquet(self.folder / f"{self.names.index(name)}.parquet", glob=False)


def subjects(split: pl.DataFrame) -> set[str]:
    """The rows' prompts or statements, each in the form by which copies of it are recognised."""
    return set(map(subject_of, split["prompt"].fill_null(split["reply"])))


def layout(rows: pl.DataFrame) -> DataLayout:
    replies = bool(rows["prompt"].is_not_null().all() and rows["reply"].is_not_null().all())
    has_both_labels = pl.col("label").n_unique().over("id") == 2
    paired = replies and rows.select(has_both_labels.all()).item()
    spans = bool(rows["start"].is_not_null().any())
    return DataLayout(spans=spans, replies=replies, paired=paired, answers=paired and are_answers(rows["reply"]))


def _rows_marked(frame: pl.DataFrame, column: str) -> int:
    """How many rows have a value in a column that only some tables have."""
    return frame["id"].filter(frame[column].is_not_null()).n_unique() if column in frame.columns else 0


@stage(RowSet, role="prepare")
def row_set(ctx: StageContext, folder: Path, rows: Rows) -> RowSetResult:
    frame = rows.frame
    frame.write_parquet(folder / ROWS)
    parts = {split: frame.select("id", "group", "split").filter(split=split) for split in SPLITS}
    return RowSetResult(
        near_copies=_rows_marked(frame, "copy_of"),
        kept_out_of_heldout=_rows_marked(frame, "kept_out"),
        fingerprint=fingerprint(frame),
        rows={split: part["id"].n_unique() for split, part in parts.items()},
        groups={split: part["group"].n_unique() for split, part in parts.items()},
        **layout(frame).model_dump(),
    )


def stored_rows(ctx: StageContext, rows: Rows) -> RowSet:
    """Store rows that have just been read, and remember which columns they came from."""
    stored = row_set(ctx, rows)
    stored.roles = rows.roles
    stored.rows = rows.frame  # It need not be read back from the file.
    return stored


def _split(folder: Path, rows: RowSet, name: str, balance: bool, both_classes: bool = False) -> SplitResult:
    frame = take(rows.rows, name, balance=balance)
    if both_classes and not (first_cases(frame, label=False) and first_cases(frame, label=True)):
        raise BadInput(
            f"{rows.rows['source'][0]} leaves no prompts of its own to judge an edit on in the {name} split: its texts "
            "begin as those of other splits do. Name a file of prompts under `prompts`."
        )
    frame.write_parquet(folder / ROWS)
    whole = rows.result
    own_layout = whole.model_dump(include=set(DataLayout.model_fields))
    return SplitResult(split=name, rows=whole.rows[name], groups=whole.groups[name], **own_layout)


@stage(TrainSplit, role="prepare")
def train_split(ctx: StageContext, folder: Path, rows: RowSet, balance: bool = False) -> SplitResult:
    return _split(folder, rows, "train", balance)


@stage(SelectSplit, role="prepare")
def select_split(
    ctx: StageContext, folder: Path, rows: RowSet, balance: bool = False, both_classes: bool = False
) -> SplitResult:
    return _split(folder, rows, "select", balance, both_classes)


@stage(HeldoutSplit, role="prepare")
def heldout_split(
    ctx: StageContext, folder: Path, rows: RowSet, balance: bool = False, both_classes: bool = False
) -> SplitResult:
    return _split(folder, rows, "heldout", balance, both_classes)


@stage(SideSets, role="prepare")
def side_sets(ctx: StageContext, folder: Path, tables: Mapping[str, Rows]) -> SideSetsResult:
    names = sorted(tables)
    for index, name in enumerate(names):
        tables[name].frame.write_parquet(folder / f"{index}.parquet")
    return SideSetsResult(names=names, rows={name: tables[name].frame["row"].n_unique() for name in names})
