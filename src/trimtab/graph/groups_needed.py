"""How many held-out groups a criterion needs before any result can meet it."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

import polars as pl

from trimtab.data.examples import take
from trimtab.graph.asset import Asset
from trimtab.graph.call import Call, call
from trimtab.graph.shared import SharedAssets
from trimtab.stages.sets import RowSet, SideSets

GroupsOf = Callable[[pl.DataFrame], Sequence[str]]
"""Given held-out rows, the group of each prompt or example that a criterion is measured on, in the order of use."""

_FIRST_LINES = 4096


def groups_of_every_example(rows: pl.DataFrame) -> Sequence[str]:
    return rows["group"].to_list()


@dataclass(frozen=True)
class Limit:
    """A setting that caps how many prompts or examples are used."""

    key: str
    most: int


@dataclass(frozen=True)
class TestedRows:
    """The rows of one data set that a criterion is measured on."""

    key: str
    """The key of the study that names the data set."""
    rows: Call[pl.DataFrame]
    """Gives the whole data set, with each row's split."""
    _: KW_ONLY
    split: str | None = "heldout"
    """None where every row is used."""
    balance: bool = False
    groups_of: GroupsOf = groups_of_every_example
    limit: Limit | None = None

    def count(self, rows: pl.DataFrame) -> int:
        """The number of groups that are really used."""
        heldout = take(rows, self.split, balance=self.balance)
        if self.limit is None:
            return len(set(self.groups_of(heldout)))
        # Only the start of a large split is looked at, as far as it takes to pass the limit.
        lines = _FIRST_LINES
        while len(groups := self.groups_of(heldout.head(lines))) <= self.limit.most and lines < heldout.height:
            lines *= 4
        return len(set(groups[: self.limit.most]))


@dataclass(frozen=True)
class GroupsNeeded:
    """With fewer groups than this, the criterion is unclear even if nothing goes wrong on any of them."""

    criterion: str
    groups: int
    of: TestedRows
    only_if: Call[bool] | None = None
    """For a need that depends on the data: whether the study has it."""


def _table_of(rows: RowSet) -> pl.DataFrame:
    return rows.rows


def rows_of(asset: Asset[RowSet]) -> Call[pl.DataFrame]:
    return call(_table_of, asset)


def rows_of_side_set(shared: SharedAssets, name: str) -> Call[pl.DataFrame]:
    return call(SideSets.table, shared.side_sets, name)


def heldout_rows(
    shared: SharedAssets, groups_of: GroupsOf = groups_of_every_example, limit: Limit | None = None
) -> TestedRows:
    """The study's own held-out split, or the part of it that `groups_of` and `limit` leave."""
    study = shared.study
    source = study.prompts or study.data
    key = "prompts" if study.prompts else "data" if study.data else "persona"
    balance = bool(source and source.balance)
    return TestedRows(key, rows_of(shared.judged_set), balance=balance, groups_of=groups_of, limit=limit)
