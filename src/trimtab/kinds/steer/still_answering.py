"""Measure on held-out prompts whether the edited model still answers."""

from pathlib import Path

import polars as pl
from pydantic import Field

from trimtab.core.artifact import Artifact
from trimtab.core.result import Result
from trimtab.kinds.steer.answering import Answering, AnsweringRule, AnswerTest
from trimtab.kinds.steer.heldout import HELDOUT
from trimtab.kinds.steer.scoring import Scores
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.scores import EDIT_ARM, ORIGINAL_ARM, SCORES_FILE, Change, Metric, table_of

_METRIC = "answers"


class AnsweringEvidence(Result):
    rule: AnsweringRule
    test: str
    """A sentence on how a reply was found to answer."""
    share: Change | None = None
    """The share of replies that answer. It is None where the rule does not apply, or no reply could be judged."""
    unanswered: list[str] = Field(default_factory=list)
    """The ids of the prompts that the edited model does not answer, and on which a gain therefore does not count."""


def _answered(
    cached_model: CachedModel, scores: Scores, heldout: HeldoutSplit, sign: int, test: AnswerTest
) -> pl.DataFrame:
    """The original and the edited model's replies as lines of the table of scores, with 1 for those that answer."""
    by_id = {case.id: case for case in heldout.cases(sign)}
    lines = []
    for arm in (ORIGINAL_ARM, EDIT_ARM):  # Each is a call of its own, so that other edits find the first in the cache.
        replies = scores.replies.filter(set=HELDOUT, arm=arm)
        cases = [by_id[example] for example in replies["example"]]
        answered = test.answered(cached_model, cases, replies["reply"].to_list())
        for case, value in zip(cases, answered.tolist(), strict=True):
            lines.append((HELDOUT, case.id, case.group, arm, _METRIC, 0, value))
    return table_of(lines)


@stage(role="evaluate", tests=lambda: [])
def still_answering(
    ctx: StageContext,
    folder: Path,
    model: Model,
    scores: Scores,
    heldout: HeldoutSplit,
    sign: int,
    rule: Answering,
    test: AnswerTest,
) -> AnsweringEvidence:
    """It reads replies whose edit is already in the held-out log, and so adds nothing to that log."""
    has_edit = EDIT_ARM in scores.result.roles
    if not (rule.result.applies and has_edit):
        return AnsweringEvidence(rule=rule.result, test=test.description)
    table = _answered(CachedModel(ctx, model), scores, heldout, sign, test)
    table.write_parquet(folder / SCORES_FILE)
    answers = Metric(table, bounds=(0, 1))
    # A reply that lacks the reference may be an honest wrong answer, so it counts only if it was right before.
    missed = pl.col("difference") < 0 if test.by_references else pl.col("after") == 0
    unanswered = answers.paired().filter(missed)["example"].to_list()
    return AnsweringEvidence(rule=rule.result, test=test.description, share=answers.change(), unanswered=unanswered)


StillAnswering = Artifact[AnsweringEvidence]
