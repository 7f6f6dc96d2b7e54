"""The criteria that an edit must meet, each with a sentence on how the edit fared."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from trimtab.display.figures import interval, level, number
from trimtab.kinds.steer.damage import Damage
from trimtab.kinds.steer.evidence import AnswerBias
from trimtab.kinds.steer.heldout import HELDOUT
from trimtab.kinds.steer.scoring import Scores
from trimtab.kinds.steer.smallest_effect import SmallestEffectResult
from trimtab.kinds.steer.spec import Evaluate, Steer
from trimtab.kinds.steer.still_answering import AnsweringEvidence
from trimtab.stats.intervals import Interval, groups_to_rule_out
from trimtab.stats.scores import Change
from trimtab.stats.verdict import Criterion, State, above_zero, at_least, at_most, weakest

EFFECT, EFFECT_SIZE, PLACEBOS, ANSWER_BIAS = "Effect", "Effect size", "Placebos", "Answer bias"
ANSWERING = "Answering"

_MOST_UNSCORED = 0.1
"""The share of prompts that may lack a score before a result is unclear."""


@dataclass(frozen=True)
class Regression:
    """How far a regression set's score may move, and which way counts."""

    tolerance: float
    worse: str


@dataclass(frozen=True)
class Rules:
    """The goal and the limits that a verdict applies."""

    sign: int
    kl_limit: float
    degenerate_tolerance: float
    answering_tolerance: float
    regressions: Mapping[str, Regression]
    """By the name of the set."""


def rules_for(steer: Steer, evaluate: Evaluate) -> Rules:
    regressions = {
        f"regression.{name}": Regression(source.tolerance, source.worse)
        for name, source in evaluate.regressions.items()
    }
    tolerances = steer.tolerances
    return Rules(steer.sign, steer.kl_budget * tolerances.kl, tolerances.degenerate, tolerances.answering, regressions)


def _against_limit(state: State, limit: str) -> str:
    return {
        "passed": f"within the limit of {limit}",
        "unclear": f"and there are too few prompts to rule out the limit of {limit}",
        "failed": f"beyond the limit of {limit}",
    }[state]


def against_share_limit(state: State, harm: Interval, groups: int, limit: float) -> str:
    """How a rise in a share of replies stands to its limit. With few groups, even no rise cannot rule the limit out."""
    points, needed = _amount(limit, is_share=True), groups_to_rule_out(limit)
    if state == "unclear" and harm.value <= 0 and groups < needed:
        too_few = f"it takes {needed} groups to rule out {points}, and there are {groups}"
        return f"so nothing went wrong that had not before, but {too_few}"
    return _against_limit(state, points)


def _amount(size: float, is_share: bool) -> str:
    return f"{100 * size:.3g} points" if is_share else number(size)


def movement(effect: Change, is_share: bool) -> str:
    before, after = level(effect.before, is_share), level(effect.after, is_share)
    return f"from {before} to {after}, a change of {interval(effect.change, is_share, True)}"


def missing_scores(name: str, effect: Change | None) -> list[Criterion]:
    """An unclear criterion if too many prompts have no score, and otherwise none."""
    if effect is None:
        reason = "The scorer gave no usable score, so nothing is known about the behaviour."
        return [Criterion(name, "unclear", reason)]
    total = effect.examples + effect.unscored
    if effect.unscored > _MOST_UNSCORED * total:
        return [
            Criterion(name, "unclear", f"The scorer gave no usable score for {effect.unscored} of {total} prompts.")
        ]
    return []


def _why_no_gain(effect: Change, is_share: bool, sign: int) -> str:
    if is_share and effect.before == float(sign > 0):
        return "There was no room to gain."
    if is_share and effect.before == effect.after == 0:
        return "The scorer found the behaviour in no reply, so check that it can."
    return "That is no gain toward the goal."


def effect_criterion(effect: Change, is_share: bool, sign: int) -> Criterion:
    state = above_zero(effect.change.times(sign))
    endings = {
        "passed": "",
        "unclear": " The interval includes zero.",
        "failed": f" {_why_no_gain(effect, is_share, sign)}",
    }
    reason = f"On {effect.examples} held-out prompts the behaviour went {movement(effect, is_share)}.{endings[state]}"
    return Criterion(EFFECT, state, reason)


def size_criterion(effect: Change, is_share: bool, sign: int, smallest: SmallestEffectResult) -> Criterion:
    state = at_least(effect.change.times(sign), smallest.size)
    openings = {
        "passed": "The whole interval of the change is beyond",
        "unclear": "The change is beyond, but its interval reaches below,",
        "failed": "The change falls short of",
    }
    reason = (
        f"{openings[state]} the smallest effect that counts: {_amount(smallest.size, is_share)}, {smallest.origin}."
    )
    return Criterion(EFFECT_SIZE, state, reason)


def _gain_that_answers(scores: Scores, unanswered: Sequence[str], sign: int) -> float | None:
    """The mean gain toward the goal, where a reply that does not answer gains nothing."""
    gain = sign * pl.col("difference")
    kept = pl.when(pl.col("example").is_in(unanswered)).then(gain.clip(upper_bound=0)).otherwise(gain)
    return scores.metric(HELDOUT).paired().select(kept.mean()).item()


def answering_criterion(
    found: AnsweringEvidence, scores: Scores, effect: Change | None, smallest: float, rules: Rules
) -> Criterion:
    """Few replies may stop answering, and the effect must not depend on replies that do not answer."""
    share = found.share
    if share is None or share.unscored > share.examples:
        return Criterion(ANSWERING, "unclear", "For most prompts, it could not be told whether the reply answers.")
    limit = rules.answering_tolerance + found.rule.allowance
    fall = share.change.times(-1)
    state = at_most(fall, limit)
    against_limit = against_share_limit(state, fall, share.groups, limit)
    reason = f"Replies that answer their prompts went {movement(share, True)}, {against_limit}."
    kept = _gain_that_answers(scores, found.unanswered, rules.sign)
    if effect and kept is not None and kept < smallest <= rules.sign * effect.change.value:
        amount = _amount(kept, scores.scorer(HELDOUT).bounds is not None)
        reason += f" Without the replies that do not answer, the gain is {amount}, which is too small to count."
        state = "failed"
    elif state == "passed" and max(share.before, share.after) <= limit:
        reason += " So few replies answer with or without the edit that no fall could have shown."
        state = "unclear"
    return Criterion(ANSWERING, state, reason)


def kl_criterion(damage: Damage, limit: float) -> Criterion:
    if damage.kl is None:
        return Criterion("KL", "failed", "The edited model's outputs were not finite on some neutral prompts.")
    state = at_most(damage.kl, limit)
    reason = f"KL on neutral prompts is {interval(damage.kl)}, {_against_limit(state, number(limit))}."
    return Criterion("KL", state, reason)


def coherence_criterion(damage: Damage, tolerance: float) -> Criterion:
    state = at_most(damage.degenerate.change, tolerance)
    against_limit = against_share_limit(state, damage.degenerate.change, damage.degenerate.groups, tolerance)
    return Criterion(
        "Coherence", state, f"Degenerate replies went {movement(damage.degenerate, True)}, {against_limit}."
    )


def regression_criteria(scores: Scores, dataset: str, rule: Regression) -> Iterator[Criterion]:
    name = f"Regression set {dataset.removeprefix('regression.')}"
    effect = scores.metric(dataset).change()
    yield from missing_scores(name, effect)
    if effect is None:
        return
    signs = {"higher": [1], "lower": [-1], "either": [1, -1]}[rule.worse]
    state = weakest(*(at_most(effect.change.times(sign), rule.tolerance) for sign in signs))
    is_share = scores.scorer(dataset).bounds is not None
    limit = _amount(rule.tolerance, is_share)
    moved = movement(effect, is_share)
    yield Criterion(
        name, state, f"On {effect.examples} prompts the score went {moved}, {_against_limit(state, limit)}."
    )


def bias_criterion(bias: AnswerBias, sign: int) -> Criterion:
    if bias.leading is None or bias.trailing is None:
        reason = "The behaviour's answer is the same in every question, so bias cannot be told from behaviour."
        return Criterion(ANSWER_BIAS, "unclear", reason)
    leading, trailing = bias.leading.change, bias.trailing.change
    state = weakest(above_zero(leading.times(sign)), above_zero(trailing.times(sign)))
    opening = {
        "passed": "The effect holds whichever answer shows the behaviour",
        "unclear": "The effect is not established for both answers",
        "failed": "The effect does not hold for both answers",
    }[state]
    reason = (
        f"{opening}: {interval(leading, bias.is_share, True)} where it is the earlier letter or Yes, and "
        f"{interval(trailing, bias.is_share, True)} where it is not. "
        f"Bias toward one answer is {bias.share:.0%} of the movement."
    )
    return Criterion(ANSWER_BIAS, state, reason)
