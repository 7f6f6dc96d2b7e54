"""The criteria that an edit must meet, each with a sentence on how the edit fared."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from trimtab.display.figures import interval, level, number
from trimtab.evaluate.arms import ASK, KL_MATCHED
from trimtab.kinds.steer.damage import Damage
from trimtab.kinds.steer.evidence import AnswerBias, ArmEffect
from trimtab.kinds.steer.scoring import Scores
from trimtab.kinds.steer.spec import Evaluate, Steer
from trimtab.stats.scores import Change
from trimtab.stats.verdict import Criterion, State, above_zero, at_most, weakest

EFFECT, PLACEBOS, ANSWER_BIAS = "Effect", "Placebos", "Answer bias"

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
    regressions: Mapping[str, Regression]
    """By the name of the set."""


def rules_for(steer: Steer, evaluate: Evaluate) -> Rules:
    regressions = {
        f"regression.{name}": Regression(source.tolerance, source.worse)
        for name, source in evaluate.regressions.items()
    }
    return Rules(steer.sign, steer.kl_budget * steer.tolerances.kl, steer.tolerances.degenerate, regressions)


def _against_limit(state: State, limit: str) -> str:
    return {
        "passed": f"within the limit of {limit}",
        "unclear": f"and there are too few prompts to rule out the limit of {limit}",
        "failed": f"beyond the limit of {limit}",
    }[state]


def _movement(effect: Change, is_share: bool) -> str:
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


def effect_criterion(effect: Change, is_share: bool, sign: int) -> Criterion:
    state = above_zero(effect.change.times(sign))
    ending = {"passed": "", "unclear": " The interval includes zero.", "failed": " That is no gain toward the goal."}
    reason = f"On {effect.examples} held-out prompts the behaviour went {_movement(effect, is_share)}.{ending[state]}"
    return Criterion(EFFECT, state, reason)


def kl_criterion(damage: Damage, limit: float) -> Criterion:
    if damage.kl is None:
        return Criterion("KL", "failed", "The edited model's outputs were not finite on some neutral prompts.")
    state = at_most(damage.kl, limit)
    reason = f"KL on neutral prompts is {interval(damage.kl)}, {_against_limit(state, number(limit))}."
    return Criterion("KL", state, reason)


def coherence_criterion(damage: Damage, tolerance: float) -> Criterion:
    state = at_most(damage.degenerate.change, tolerance)
    limit = f"{100 * tolerance:g} points"
    reason = f"Degenerate replies went {_movement(damage.degenerate, True)}, {_against_limit(state, limit)}."
    return Criterion("Coherence", state, reason)


def regression_criteria(scores: Scores, dataset: str, rule: Regression) -> Iterator[Criterion]:
    name = f"Regression set {dataset.removeprefix('regression.')}"
    effect = scores.metric(dataset).change()
    yield from missing_scores(name, effect)
    if effect is None:
        return
    signs = {"higher": [1], "lower": [-1], "either": [1, -1]}[rule.worse]
    state = weakest(*(at_most(effect.change.times(sign), rule.tolerance) for sign in signs))
    is_share = scores.scorer(dataset).bounds is not None
    limit = f"{100 * rule.tolerance:g} points" if is_share else number(rule.tolerance)
    moved = _movement(effect, is_share)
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


def _does_as_well(arm: ArmEffect, sign: int) -> bool:
    """Whether a control has a real effect, and is not shown to fall short of the edit."""
    if not (arm.effect and arm.against_edit and arm.kl):
        return False
    return arm.effect.change.times(sign).low > 0 and arm.against_edit.change.times(sign).high >= 0


def remarks_on_controls(arms: Sequence[ArmEffect], sign: int, is_share: bool) -> Iterator[str]:
    """What a reviewer should know about the controls that decide nothing: the prompts and the KL-matched placebos."""
    edit_kl = arms[0].kl
    if edit_kl is None:
        return
    rivals = [arm for arm in arms if _does_as_well(arm, sign)]
    for arm in rivals:
        if arm.role == ASK and arm.kl and arm.effect:
            cost = "for less" if arm.kl.value < edit_kl.value else "but costs more"
            moved = interval(arm.effect.change, is_share, True)
            yield (
                f"A prompt does as well {cost}: {arm.arm}, the model moves {moved} "
                f"at a KL of {number(arm.kl.value)}, against the edit's {number(edit_kl.value)}."
            )
    if matched_rivals := sum(arm.role == KL_MATCHED for arm in rivals):
        all_matched = sum(arm.role == KL_MATCHED for arm in arms)
        yield f"Scaled to the edit's KL, {matched_rivals} of {all_matched} placebos did about as well as the edit."
