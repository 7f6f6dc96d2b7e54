"""Data as artifacts. The splits are distinct types, so held-out rows cannot be passed to a fit or a choice."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import polars as pl

from trimtab.core.artifact import Artifact
from trimtab.core.errors import BadInput
from trimtab.core.example import Case, Example
from trimtab.data.choices import are_answers
from trimtab.data.examples import cases_of, examples_of, take
from trimtab.data.rows import Rows, fingerprint, subject_of
from trimtab.data.splitting import SPLITS
from trimtab.stages.stage_context import Facts, StageContext, stage

ROWS = "rows.parquet"
SHIFTED, MENTIONS, SAMPLES = "shifted.", "mentions", "samples"
"""Names of side sets, or how they start."""


class Tabular(Artifact):
    @cached_property
    def rows(self) -> pl.DataFrame:
        return pl.read_parquet(self.folder / ROWS, glob=False)


class RowSet(Tabular):
    """Every row of a file, with its split. See `trimtab.data.rows` for the columns."""


class Split(Tabular):
    @cached_property
    def examples(self) -> list[Example]:
        return examples_of(self.rows)


class TrainSplit(Split):
    pass


class _Prompts(Split):
    def cases(self, sign: int, limit: int | None = None) -> list[Case]:
        return cases_of(self.rows, label=sign < 0)[:limit]


class SelectSplit(_Prompts):
    pass


class HeldoutSplit(_Prompts):
    pass


class SideSets(Artifact):
    """Tables by name, such as `prose` or `regression.over_refusal`."""

    @property
    def names(self) -> list[str]:
        return self.facts["names"]

    def table(self, name: str) -> pl.DataFrame:
        return pl.read_parquet(self.folder / f"{self.names.index(name)}.parquet", glob=False)


def subjects(split: pl.DataFrame) -> set[str]:
    return set(map(subject_of, split["prompt"].fill_null(split["reply"])))


def layout(rows: pl.DataFrame) -> Facts:
    """What kind of data this is, which decides how it can be read and scored."""
    replies = bool(rows["prompt"].is_not_null().all() and rows["reply"].is_not_null().all())
    paired = replies and rows.select((pl.col("label").n_unique().over("id") == 2).all()).item()
    return {
        "spans": bool(rows["start"].is_not_null().any()),
        "replies": replies,
        "paired": paired,
        "answers": paired and are_answers(rows["reply"]),
    }


@stage(RowSet, version=1)
def row_set(ctx: StageContext, folder: Path, rows: Rows) -> Facts:
    frame = rows.frame
    frame.write_parquet(folder / ROWS)
    parts = {split: frame.select("id", "group", "split").filter(split=split) for split in SPLITS}
    return {
        "fingerprint": fingerprint(frame),
        "rows": {split: part["id"].n_unique() for split, part in parts.items()},
        "groups": {split: part["group"].n_unique() for split, part in parts.items()},
        **layout(frame),
    }


def _has_cases(frame: pl.DataFrame, label: bool) -> bool:
    """One is enough, so a large table is not read to its end."""
    return any(cases_of(part, label=label) for part in frame.iter_slices(1000))


def _split(folder: Path, rows: RowSet, name: str, balance: bool, steered: bool = False) -> Facts:
    frame = take(rows.rows, name, balance=balance)
    if steered and not (_has_cases(frame, label=False) and _has_cases(frame, label=True)):
        raise BadInput(
            f"{rows.rows['source'][0]} leaves no prompts of its own to judge an edit on in the {name} split: its texts "
            "begin as those of other splits do. Name a file of prompts under `prompts`."
        )
    frame.write_parquet(folder / ROWS)
    own = {"split": name, "rows": rows.facts["rows"][name], "groups": rows.facts["groups"][name]}
    return own | {key: rows.facts[key] for key in ("spans", "replies", "paired", "answers")}


@stage(TrainSplit, version=1)
def train_split(ctx: StageContext, folder: Path, rows: RowSet, balance: bool) -> Facts:
    return _split(folder, rows, "train", balance)


@stage(SelectSplit, version=1)
def select_split(ctx: StageContext, folder: Path, rows: RowSet, balance: bool, steered: bool = False) -> Facts:
    return _split(folder, rows, "select", balance, steered)


@stage(HeldoutSplit, version=1)
def heldout_split(ctx: StageContext, folder: Path, rows: RowSet, balance: bool, steered: bool = False) -> Facts:
    return _split(folder, rows, "heldout", balance, steered)


@stage(SideSets, version=1)
def side_sets(ctx: StageContext, folder: Path, tables: Mapping[str, Rows]) -> Facts:
    names = sorted(tables)
    for index, name in enumerate(names):
        tables[name].frame.write_parquet(folder / f"{index}.parquet")
    return {"names": names, "rows": {name: tables[name].frame["row"].n_unique() for name in names}}
