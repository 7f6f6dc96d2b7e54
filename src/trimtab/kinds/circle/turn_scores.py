"""Test whether the model's answers follow the turn, on held-out texts."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Int

from trimtab.core.edit import ORIGINAL, Edit
from trimtab.core.errors import BadInput
from trimtab.core.example import Prompt
from trimtab.core.result import Result
from trimtab.display.figures import interval
from trimtab.kinds.circle.labels import places_of, require_spans
from trimtab.kinds.circle.turn import Turn, asked
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.context_length import require_fit
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit, Split
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval, mean_interval, placebo_p
from trimtab.stats.verdict import Criterion, above_zero, at_most, beats

KL_PROMPTS, KL_TOKENS = 48, 16
OTHER_STEPS = 12
"""Turns of up to this many places are shown beside the study's own."""


class StepScore(Result):
    steps: int
    followed: Interval
    """The share of the answers that moved by exactly as many places."""
    unmoved: float


class TurnScores(Result):
    question: str
    examples: int
    answered: Interval
    """The share of the examples that the original model answers rightly. The edit is tested on those alone."""
    examples_answered: int
    groups_answered: int
    followed: Interval | None
    """It is None if the model answers no example rightly, and then there are no `by_steps` or `placebos`."""
    by_steps: list[StepScore]
    placebos: list[float]
    kl: Interval | None
    """It is None if the edit broke the model."""


def require_answerable(ctx: StageContext, model: Model, split: Split, order: Sequence[str], question: str) -> None:
    """Refuse a model or texts with which the question cannot be asked."""
    require_spans(split, "circle.turn")
    if not model.result.generates:
        raise BadInput("`circle.turn` has the model continue a text, and this one is an encoder. Remove `turn`.")
    longest = max(order, key=len)
    require_fit(ctx, model, "circle.turn.question", [(asked(example, question), longest) for example in split.examples])


def _answers(
    cached: CachedModel, prompts: Sequence[Prompt], order: Sequence[str], edits: Sequence[Edit]
) -> Int[np.ndarray, "edits prompts"]:
    """The place of the label that each edited model finds the likeliest continuation, or -1 if the model broke."""
    by_token = cached.logprobs([(prompt, label) for prompt in prompts for label in order], edits)
    logprobs = np.stack([tokens.sum(axis=1) for tokens in by_token], axis=1).reshape(len(edits), len(prompts), -1)
    return np.where(np.isnan(logprobs).any(axis=2), -1, logprobs.argmax(axis=2))


def _kl(cached: CachedModel, neutral: HeldoutSplit, edit: Edit) -> Interval | None:
    cases = neutral.cases(1, KL_PROMPTS)
    prompts = [case.prompt for case in cases]
    (replies,) = cached.replies(prompts, [ORIGINAL], KL_TOKENS)
    (kl,) = cached.kl(list(zip(prompts, replies, strict=True)), [edit])
    groups = [case.group for case, reply in zip(cases, replies, strict=True) for _ in reply.tokens]
    return mean_interval(kl, groups) if np.isfinite(kl).all() else None


@stage(role="evaluate", tests=lambda turn: [turn.as_tested()])
def turn_scores(
    ctx: StageContext,
    folder: Path,
    model: Model,
    turn: Turn,
    heldout: HeldoutSplit,
    neutral: HeldoutSplit,
    order: Sequence[str],
    question: str,
    offset: int,
    limit: int,
) -> TurnScores:
    cached, count = CachedModel(ctx, model), len(order)
    kept = np.sort(np.random.default_rng(0).permutation(len(heldout.examples))[:limit])
    examples = [heldout.examples[index] for index in kept]
    right = (places_of(heldout, order)[kept] + offset) % count
    (original,) = _answers(cached, [asked(example, question) for example in examples], order, [ORIGINAL])
    is_right = original == right
    answered = mean_interval(is_right.astype(float), [example.group for example in examples], bounds=(0, 1))

    tested = [examples[index] for index in np.flatnonzero(is_right)]
    groups = [example.group for example in tested]
    right = right[is_right]
    by_steps, placebos = [], []
    if tested:
        every_step = sorted({turn.result.steps, *range(1, count)[:OTHER_STEPS]})
        edits = [*map(turn.by, every_step), *turn.placebos]
        answers = _answers(cached, [asked(example, question) for example in tested], order, edits)
        for steps, own in zip(every_step, answers, strict=False):
            followed = mean_interval((own == (right + steps) % count).astype(float), groups, bounds=(0, 1))
            by_steps.append(StepScore(steps=steps, followed=followed, unmoved=float(np.mean(own == right))))
        placebos = (answers[len(every_step) :] == (right + turn.result.steps) % count).mean(axis=1).tolist()
    return TurnScores(
        question=question.strip(),
        examples=len(examples),
        answered=answered,
        examples_answered=len(tested),
        groups_answered=len(set(groups)),
        followed=next((one.followed for one in by_steps if one.steps == turn.result.steps), None),
        by_steps=by_steps,
        placebos=placebos,
        kl=_kl(cached, neutral, turn.edit),
    )


def _above_chance(name: str, share: Interval, choices: int, sentence: str) -> Criterion:
    chance = 1 / choices
    lead = Interval(share.value - chance, share.low - chance, share.high - chance)
    return Criterion(name, above_zero(lead), f"{sentence} Guessing gives {chance:.0%}.")


def turn_criteria(scores: TurnScores, labels: int, kl_budget: float) -> list[Criterion]:
    """An edit that only confuses the model spreads its answers over the other labels, which is the chance for Turn."""
    answers = f"The original model answers {interval(scores.answered, share=True)} of the questions rightly."
    criteria = [_above_chance("Question", scores.answered, labels, answers)]
    if scores.followed:
        follows = f"The edit moves {interval(scores.followed, share=True)} of those answers to the intended label."
        criteria.append(_above_chance("Turn", scores.followed, labels - 1, follows))
        p = placebo_p(scores.followed.value, scores.placebos)
        criteria.append(beats("Random planes", p, len(scores.placebos), "random planes"))
    damage = f"Its KL on neutral prompts is {interval(scores.kl)}, and the budget is {kl_budget:g}."
    return [*criteria, Criterion("Damage", at_most(scores.kl, kl_budget) if scores.kl else "failed", damage)]
