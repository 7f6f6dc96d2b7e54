"""How many groups each of a monitor's criteria needs."""

import polars as pl

from trimtab.graph.asset import Asset
from trimtab.graph.groups_needed import GroupsNeeded, Limit, TestedRows, heldout_rows, rows_of
from trimtab.graph.shared import SharedAssets
from trimtab.kinds.monitor.spec import Monitoring
from trimtab.stages.sets import RowSet
from trimtab.stats.intervals import groups_to_rule_out
from trimtab.stats.verdict import FEWEST_GROUPS, GROUPS


def _groups_of_positives(rows: pl.DataFrame) -> list[str]:
    return rows.filter(pl.col("label"))["group"].to_list()


def _groups_of_negatives(rows: pl.DataFrame) -> list[str]:
    return rows.filter(~pl.col("label"))["group"].to_list()


def groups_needed(spec: Monitoring, ordinary: Asset[RowSet], shared: SharedAssets) -> list[GroupsNeeded]:
    chat = TestedRows("monitor.ordinary", rows_of(ordinary), limit=Limit("monitor.examples", spec.examples))
    positives = heldout_rows(shared, _groups_of_positives)
    negatives = heldout_rows(shared, _groups_of_negatives)
    return [
        GroupsNeeded(GROUPS, FEWEST_GROUPS, positives),
        GroupsNeeded("Own negatives", groups_to_rule_out(spec.negatives_limit), negatives),
        GroupsNeeded("False alarms", groups_to_rule_out(spec.false_alarms * spec.tolerance), chat),
    ]
