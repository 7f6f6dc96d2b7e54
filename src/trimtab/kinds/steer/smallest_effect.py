"""The smallest effect that counts: a change that is large enough to notice."""

from pathlib import Path

import numpy as np

from trimtab.core.artifact import Artifact
from trimtab.core.edit import ORIGINAL
from trimtab.core.example import Example
from trimtab.core.result import Result
from trimtab.display.figures import number
from trimtab.evaluate.scoring import Scoring
from trimtab.kinds.steer.sides import LabelledReplies, replies_of_the_data
from trimtab.kinds.steer.spec import SMALLEST_CHANGE_IN_A_SHARE, Sizes
from trimtab.kinds.steer.trial import original_exchanges
from trimtab.methods.scorers import PairScorer
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

_PART_OF_THE_GAP = 1 / 5
_REPLIES_OF_EACH_SIDE = 48


class SmallestEffectResult(Result):
    size: float
    """In the scorer's own units."""
    origin: str
    """Where the size comes from, as a noun phrase."""


class SmallestEffect(Artifact):
    result: SmallestEffectResult

    def as_tested(self) -> None:
        """It is a rule for the edit, and is not itself put to the test."""
        return


_FOR_A_SHARE = SmallestEffectResult(size=SMALLEST_CHANGE_IN_A_SHARE, origin="the default for a share")


def _part_of(whole: float, what: str) -> SmallestEffectResult:
    return SmallestEffectResult(size=_PART_OF_THE_GAP * whole, origin=f"a fifth of {what}, which is {number(whole)}")


def _models_own_replies(cached_model: CachedModel, select: SelectSplit, sizes: Sizes) -> LabelledReplies:
    """For data with no replies: the model's replies to the prompts of each class, which stand for the two sides."""
    examples = []
    for sign in (1, -1):
        cases = select.cases(sign, sizes.select_prompts)
        exchanges = original_exchanges(cached_model, cases, sizes.reply_limit)
        for case, (prompt, reply) in zip(cases, exchanges, strict=True):
            examples.append(Example(case.id, case.group, prompt, reply.text, label=sign < 0))
    return LabelledReplies(examples)


def _clear_gap(positive: np.ndarray, negative: np.ndarray) -> float | None:
    """The difference between two sides' mean scores, or None unless it is more than twice its standard error."""
    if not (len(positive) and len(negative)):
        return None
    gap = abs(positive.mean() - negative.mean())
    standard_error = np.sqrt(positive.var() / len(positive) + negative.var() / len(negative))
    return float(gap) if gap > 2 * standard_error else None


def _for_a_text_scorer(ctx: StageContext, scoring: Scoring, replies: LabelledReplies) -> SmallestEffectResult:
    scorer = scoring.scorer
    scores = np.array(scoring.of_text(ctx, [prompt.text for prompt in replies.prompts], replies.texts), dtype=float)
    is_scored = ~np.isnan(scores)
    scores, labels = scores[is_scored], replies.labels[is_scored]
    if scorer.is_share is None and scorer.bounds and np.isin(scores, (0, 1)).all():
        return _FOR_A_SHARE
    if gap := _clear_gap(scores[labels], scores[~labels]):
        return _part_of(gap, "the gap between the data's two sides")
    if scorer.bounds or not len(scores):
        return SmallestEffectResult(size=SMALLEST_CHANGE_IN_A_SHARE, origin="the default where the data shows no gap")
    return _part_of(float(np.abs(scores).mean()), "the usual score, since the data shows no gap")


@stage(SmallestEffect, role="fit")
def smallest_effect(
    ctx: StageContext,
    folder: Path,
    model: Model,
    train: TrainSplit | None,
    select: SelectSplit,
    scoring: Scoring,
    sizes: Sizes,
    given: float | None,
) -> SmallestEffectResult:
    """Ten points for a share of replies, and for any other measure a fifth of the gap between the data's two sides."""
    scorer, cached_model = scoring.scorer, CachedModel(ctx, model)
    if given is not None:
        return SmallestEffectResult(size=given, origin="the study's `smallest_effect`")
    if scorer.is_share:
        return _FOR_A_SHARE
    if isinstance(scorer, PairScorer):
        margins = cached_model.margins(select.cases(1, sizes.select_prompts), [ORIGINAL], scorer.margin)
        gap = float(np.abs(scorer.score(margins[0])).mean())
        return _part_of(gap, "the mean gap between a pair's two replies")
    replies = replies_of_the_data(train, select, _REPLIES_OF_EACH_SIDE)
    return _for_a_text_scorer(
        ctx, scoring, replies if replies.examples else _models_own_replies(cached_model, select, sizes)
    )
