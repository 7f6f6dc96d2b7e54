"""Notice, before any held-out row is opened, that a behaviour cannot be moved as it is measured."""

import numpy as np

from trimtab.evaluate.scoring import Scoring
from trimtab.kinds.steer.sides import replies_of_the_data
from trimtab.kinds.steer.trial import SelectTrial
from trimtab.methods.scorers import Scorer
from trimtab.methods.scorers.length import Length
from trimtab.methods.scorers.patterns import Pattern, Phrases
from trimtab.stages.sets import SelectSplit, TrainSplit
from trimtab.stages.stage_context import StageContext

_REPLIES_TRIED = 2000


def _why_replies_cannot_grow(trial: SelectTrial) -> str | None:
    replies = trial.original_replies()
    if not all(reply.cut_off for reply in replies):
        return None
    return (
        f"There is no room to gain: with no edit, the replies to all {len(replies)} select prompts already reach the "
        f"limit of {trial.plan.sizes.reply_limit} tokens, and the goal is to lengthen them. Raise "
        "`steer.sizes.reply_tokens`, or to shorten replies set `steer.goal: decrease`."
    )


def why_there_is_no_room(trial: SelectTrial, least_room: float) -> str | None:
    """A sentence if the original model is within `least_room` of the goal's end of the scale, and otherwise None."""
    scorer, sign = trial.plan.behaviour.scorer, trial.operation.sign
    if isinstance(scorer, Length) and sign > 0:
        return _why_replies_cannot_grow(trial)
    if scorer.bounds is None:
        return None
    scores = trial.original_scores()
    if np.isnan(scores).all():
        return None
    level = float(np.nanmean(scores))
    lowest, highest = scorer.bounds
    room = highest - level if sign > 0 else level - lowest
    # A graded measure has a smallest effect of its own, which may be less than that of a share.
    if room > 0 and (room >= least_room or not scorer.is_share):
        return None
    return (
        f"There is no room to gain: with no edit, the behaviour is already at {level:.0%} on {len(scores)} select "
        f"prompts, and the goal is to {'increase' if sign > 0 else 'decrease'} it. Check `steer.goal`, or use prompts "
        "on which the model behaves otherwise."
    )


def unmatched_pattern(
    ctx: StageContext, scorer: Scorer | None, train: TrainSplit | None, select: SelectSplit
) -> list[str]:
    """A warning if the scorer looks for wording that none of the data's positive replies has."""
    if not isinstance(scorer, Pattern):
        return []
    positives = replies_of_the_data(train, select, _REPLIES_TRIED).side(True)
    scores = Scoring.of(ctx, scorer).of_text(ctx, [prompt.text for prompt in positives.prompts], positives.texts)
    if not scores or any(scores):
        return []
    what = "The phrases in `steer.behaviour` match" if isinstance(scorer, Phrases) else "`steer.behaviour` matches"
    return [f"{what} no reply, not even one of {len(scores)} positive examples. Check the spelling."]
