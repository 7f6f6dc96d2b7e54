"""How many groups each of an edit's criteria needs."""

from collections.abc import Iterator
from functools import partial

import polars as pl

from trimtab.data.examples import cases_of
from trimtab.graph.call import call
from trimtab.graph.groups_needed import GroupsNeeded, Limit, TestedRows, heldout_rows, rows_of_side_set
from trimtab.graph.shared import SharedAssets
from trimtab.kinds.steer.settings import SteeringStudy
from trimtab.methods.scorers import TextScorer
from trimtab.stages.sets import RowSet
from trimtab.stats.intervals import groups_to_rule_out
from trimtab.stats.verdict import FEWEST_GROUPS, GROUPS


def _groups_of_prompts(rows: pl.DataFrame, label: bool | None = None) -> list[str]:
    return [case.group for case in cases_of(rows, label=label)]


def _gets_a_fitted_scorer(judged: RowSet) -> bool:
    return not judged.result.answers


def _of_regression_sets(study: SteeringStudy, shared: SharedAssets) -> Iterator[GroupsNeeded]:
    """Only scores of 0 or 1 have such a need. Graded scores show their own spread, which is not known beforehand."""
    steer = study.steering
    for name, source in study.evaluate.regressions.items():
        scorer = source.scorer or steer.final_judge or steer.behaviour
        is_left_to_the_data = scorer is None and not study.persona
        if is_left_to_the_data or (isinstance(scorer, TextScorer) and scorer.is_share):
            key = f"evaluate.regressions.{name}"
            prompts = TestedRows(
                key,
                rows_of_side_set(shared, f"regression.{name}"),
                split=None,
                balance=source.balance,
                groups_of=_groups_of_prompts,
                limit=Limit(f"{key}.limit", source.limit) if source.limit else None,
            )
            only_if = call(_gets_a_fitted_scorer, shared.judged_set) if is_left_to_the_data else None
            yield GroupsNeeded(f"Regression set {name}", groups_to_rule_out(source.tolerance), prompts, only_if)


def groups_needed(study: SteeringStudy, shared: SharedAssets) -> list[GroupsNeeded]:
    """Of prompts with no pair of replies, only those of the class that the edit is to move are used."""
    steer = study.steering
    limit = Limit("steer.sizes.heldout_prompts", steer.sizes.heldout_prompts)
    prompts = heldout_rows(shared, partial(_groups_of_prompts, label=steer.sign < 0), limit)
    for_coherence = groups_to_rule_out(steer.tolerances.degenerate)
    needs = [GroupsNeeded(GROUPS, FEWEST_GROUPS, prompts), GroupsNeeded("Coherence", for_coherence, prompts)]
    for_answering = groups_to_rule_out(steer.tolerances.answering)
    # By default it takes the model to tell whether that criterion applies, so it must not be the one that falls short.
    if steer.answering or (steer.answering is None and for_answering <= for_coherence):
        needs.append(GroupsNeeded("Answering", for_answering, prompts))
    return [*needs, *_of_regression_sets(study, shared)]
