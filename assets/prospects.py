"""Whether a study has enough held-out groups to be supported, which is known before any weights are loaded."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import polars as pl

from trimtab.assets.study_run import StudyRun
from trimtab.core.errors import BadInput
from trimtab.core.result import Result
from trimtab.data.resharing import as_yaml, shares_with_enough
from trimtab.data.spec import Shares
from trimtab.graph.groups_needed import GroupsNeeded, TestedRows, heldout_rows
from trimtab.graph.runner import Unavailable
from trimtab.stats.verdict import FEWEST_GROUPS, GROUPS

_DATA = "data"
"""The one data set whose shares a study can set."""


class Need(Result):
    """The groups that one criterion needs, beside those that the study has for it."""

    section: str
    criterion: str
    data: str
    """The key of the study that names the data set."""
    needs: int
    has: int | None
    """None if the rows are written only when the study runs."""
    remedy: str | None = None
    """What would meet the need, if it is not met."""


def _applies(run: StudyRun, need: GroupsNeeded) -> bool:
    try:
        return need.only_if is None or run.early_value(need.only_if)
    except (Unavailable, BadInput):
        return False


def _declared(run: StudyRun) -> list[tuple[str, GroupsNeeded]]:
    """Each section's needs. One that does not say which groups its intervals rest on has them rest on all."""
    usual = GroupsNeeded(GROUPS, FEWEST_GROUPS, heldout_rows(run.graph.shared))
    found = []
    for kind, section in run.graph.sections.items():
        has_its_own = any(need.criterion == GROUPS for need in section.groups_needed)
        needs = section.groups_needed if has_its_own else [usual, *section.groups_needed]
        found += [(kind.key, need) for need in needs if _applies(run, need)]
    return found


def _more_rows(need: GroupsNeeded, has: int, rows: pl.DataFrame) -> str:
    """New rows are taken to be grouped, labelled and split as those so far are."""
    if not has:
        return f"Add rows to `{need.of.key}`: none of its held-out rows is of the sort that this is measured on."
    more = math.ceil(rows["id"].n_unique() * (need.groups / has - 1))
    return f"Add about {more:,} more {'row' if more == 1 else 'rows'} to `{need.of.key}`, in new groups."


class Prospects:
    """A study's needs of held-out groups, counted on its rows as they stand."""

    def __init__(self, run: StudyRun) -> None:
        self._run = run
        self._declared = _declared(run)
        self._counts: dict[TestedRows, int] = {}

    def _rows(self, tested: TestedRows) -> pl.DataFrame | None:
        try:
            return self._run.early_value(tested.rows)
        except (Unavailable, BadInput):  # They are yet to be written, or their own checks tell what is wrong.
            return None

    def _count(self, tested: TestedRows, rows: pl.DataFrame) -> int:
        if tested not in self._counts:
            self._counts[tested] = tested.count(rows)
        return self._counts[tested]

    @cached_property
    def shares(self) -> Shares | None:
        """Shares of `data` that meet all that is needed of it, if the present ones do not and others can."""
        needs = [need for _, need in self._declared if need.of.key == _DATA]
        rows = self._rows(needs[0].of) if needs else None
        if rows is None or all(self._count(need.of, rows) >= need.groups for need in needs):
            return None
        contrast_set, _ = self._run.data_sets
        if contrast_set is None or "split" in contrast_set.roles:  # The file itself says which rows are held out.
            return None
        return shares_with_enough(rows, lambda changed: all(need.of.count(changed) >= need.groups for need in needs))

    def _remedy(self, need: GroupsNeeded, has: int, rows: pl.DataFrame) -> str:
        tested, steps = need.of, []
        if tested.limit:
            unlimited = replace(tested, limit=None).count(rows)
            if unlimited > has or tested.limit.most < need.groups:
                used_per_group = tested.limit.most / has if unlimited > has else 1
                least = math.ceil(need.groups * used_per_group)
                steps.append(f"Raise `{tested.limit.key}` from {tested.limit.most} to {least} or more.")
            has = unlimited
        if has < need.groups:
            shares = self.shares if tested.key == _DATA else None
            steps.append(f"Set `data.shares: {as_yaml(shares)}`." if shares else _more_rows(need, has, rows))
        return " ".join(steps)

    def needs(self) -> list[Need]:
        found = []
        for section, need in self._declared:
            has, remedy = None, None
            if (rows := self._rows(need.of)) is not None:
                has = self._count(need.of, rows)
                remedy = self._remedy(need, has, rows) if has < need.groups else None
            named = {"section": section, "criterion": need.criterion, "data": need.of.key}
            found.append(Need(**named, needs=need.groups, has=has, remedy=remedy))
        return found


def shortfalls(needs: Sequence[Need]) -> list[str]:
    """A warning for each data set that has too few groups, about the criterion that is the furthest from its need."""
    unmet = [(need.has / need.needs, need) for need in needs if need.has is not None and need.remedy]
    worst: dict[str, Need] = {}
    for _, need in sorted(unmet, key=lambda pair: pair[0]):
        worst.setdefault(need.data, need)
    return [
        f"The best possible verdict is inconclusive, even if nothing goes wrong: the criterion {need.criterion} needs "
        f"{need.needs} held-out groups of `{need.data}`, and has {need.has}. {need.remedy}"
        for need in worst.values()
    ]
