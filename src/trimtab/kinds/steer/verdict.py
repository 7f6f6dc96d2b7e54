"""Hold the evidence against the rules, and say why in plain sentences."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from trimtab.core.artifact import Artifact
from trimtab.core.files import Record
from trimtab.display.figures import interval, level, number
from trimtab.kinds.steer import evidence
from trimtab.kinds.steer.controls import KL_MATCHED, PLACEBO
from trimtab.kinds.steer.heldout import HELDOUT
from trimtab.kinds.steer.scoring import Scores
from trimtab.kinds.steer.selection import Choice
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import placebo_p
from trimtab.stats.scores import Change
from trimtab.stats.verdict import Criterion, State, above_zero, at_most, beats, judged, nothing_qualifies, weakest

_MOST_UNSCORED = 0.1


class Verdict(Artifact):
    @property
    def outcome(self) -> str:
        return self.facts["verdict"]


@dataclass(frozen=True)
class Regression:
    tolerance: float
    worse: str


@dataclass(frozen=True)
class Rules:
    sign: int
    kl_limit: float
    degenerate_tolerance: float
    regressions: Mapping[str, Regression]
    """By the name of the set."""


def _within(state: State, limit: str) -> str:
    return {
        "passed": f"within the limit of {limit}",
        "unclear": f"and there are too few prompts to rule out the limit of {limit}",
        "failed": f"beyond the limit of {limit}",
    }[state]


def _moved(effect: Change, share: bool) -> str:
    before, after = level(effect.before, share), level(effect.after, share)
    return f"from {before} to {after}, a change of {interval(effect.change, share, True)}"


def _scored(name: str, effect: Change | None) -> Iterator[Criterion]:
    if effect is None:
        yield Criterion(name, "unclear", "The scorer gave no usable score, so nothing is known about the behaviour.")
    elif effect.unscored > _MOST_UNSCORED * (total := effect.examples + effect.unscored):
        yield Criterion(name, "unclear", f"The scorer gave no usable score for {effect.unscored} of {total} prompts.")


def _effect_gates(effect: Change, share: bool, sign: int, p: float, placebos: int) -> Iterator[Criterion]:
    state = above_zero(effect.change.times(sign))
    ending = {"passed": "", "unclear": " The interval includes zero.", "failed": " That is no gain toward the goal."}
    yield Criterion(
        "Effect",
        state,
        f"On {effect.examples} held-out prompts the behaviour went {_moved(effect, share)}.{ending[state]}",
    )
    yield beats("Placebos", p, placebos, "searched placebos")


def _damage_gates(damage: Record, rules: Rules) -> Iterator[Criterion]:
    if (kl := damage["kl"]) is None:
        yield Criterion("KL", "failed", "The edited model's outputs were not finite on some neutral prompts.")
    else:
        state = at_most(kl, rules.kl_limit)
        yield Criterion(
            "KL", state, f"KL on neutral prompts is {interval(kl)}, {_within(state, number(rules.kl_limit))}."
        )
    rise = damage["degenerate"]
    state = at_most(rise.change, rules.degenerate_tolerance)
    limit = f"{100 * rules.degenerate_tolerance:g} points"
    yield Criterion("Coherence", state, f"Degenerate replies went {_moved(rise, True)}, {_within(state, limit)}.")


def _regression_gates(scores: Scores, dataset: str, rule: Regression) -> Iterator[Criterion]:
    name, effect = f"Regression set {dataset.partition('.')[2]}", scores.metric(dataset).change()
    yield from _scored(name, effect)
    if effect:
        signs = {"higher": [1], "lower": [-1], "either": [1, -1]}[rule.worse]
        state = weakest(*(at_most(effect.change.times(sign), rule.tolerance) for sign in signs))
        share = bool(scores.scorer(dataset)["bounds"])
        limit = f"{100 * rule.tolerance:g} points" if share else number(rule.tolerance)
        yield Criterion(
            name,
            state,
            f"On {effect.examples} prompts the score went {_moved(effect, share)}, {_within(state, limit)}.",
        )


def _bias_gate(bias: Record, sign: int) -> Criterion:
    if bias["bias"] is None:
        reason = "The behaviour's answer is the same in every question, so bias cannot be told from behaviour."
        return Criterion("Answer bias", "unclear", reason)
    leading, trailing = bias["leading"].change, bias["trailing"].change
    state = weakest(above_zero(leading.times(sign)), above_zero(trailing.times(sign)))
    opening = {
        "passed": "The effect holds whichever answer shows the behaviour",
        "unclear": "The effect is not established for both answers",
        "failed": "The effect does not hold for both answers",
    }[state]
    return Criterion(
        "Answer bias",
        state,
        f"{opening}: {interval(leading, bias['is_share'], True)} where it is the earlier letter or Yes, and "
        f"{interval(trailing, bias['is_share'], True)} where it is not. "
        f"Bias toward one answer is {bias['share']:.0%} of the movement.",
    )


def _remarks(arms: list[Record], sign: int, share: bool) -> Iterator[str]:
    """What a reviewer should know about the controls that are not gates."""
    edit = arms[0]
    # As good: it has a real effect, and its shortfall against the edit is not established.
    rivals = [
        arm
        for arm in arms
        if all((arm["against_edit"], arm["effect"], arm["kl"], edit["kl"]))
        and arm["effect"].change.times(sign).low > 0
        and arm["against_edit"].change.times(sign).high >= 0
    ]
    for arm in (arm for arm in rivals if arm["kind"] == "ask"):
        cost = "for less" if arm["kl"].value < edit["kl"].value else "but costs more"
        moved = interval(arm["effect"].change, share, True)
        yield (
            f"A prompt does as well {cost}: {arm['arm']}, the model moves {moved} "
            f"at a KL of {number(arm['kl'].value)}, against the edit's {number(edit['kl'].value)}."
        )
    if matched := sum(arm["kind"] == KL_MATCHED for arm in rivals):
        total = sum(arm["kind"] == KL_MATCHED for arm in arms)
        yield f"Scaled to the edit's KL, {matched} of {total} placebos did about as well as the edit."


# TODO(redesign) @stage(Verdict, version=0)
def verdict(ctx: StageContext, folder: Path, choice: Choice, scores: Scores, rules: Rules) -> Record:
    if choice.chosen is None:
        return nothing_qualifies(choice.facts["reason"]) | {"agreement": evidence.agreements(scores)}
    arms, damage, bias = evidence.arms(scores), evidence.damage(scores), evidence.answer_bias(scores)
    effect, share = scores.metric(HELDOUT).change(), bool(scores.scorer(HELDOUT)["bounds"])
    gates, p = list(_scored("Scores", effect)), None
    if effect:
        placebos = [arm["effect"] for arm in arms if arm["kind"] == PLACEBO]
        gains = [rules.sign * placebo.change.value if placebo else float("nan") for placebo in placebos]
        p = placebo_p(rules.sign * effect.change.value, gains)
        gates += _effect_gates(effect, share, rules.sign, p, len(placebos))
    gates += _damage_gates(damage, rules)
    gates += [_bias_gate(bias, rules.sign)] if bias else []
    gates += [gate for name, rule in rules.regressions.items() for gate in _regression_gates(scores, name, rule)]
    return {
        **judged(gates, damage["degenerate"].groups, ("Effect", "Placebos", "Answer bias")),
        "remarks": list(_remarks(arms, rules.sign, share)),
        "scorer": scores.scorer(HELDOUT),
        "effect": effect,
        "placebo_p": p,
        "arms": arms,
        "damage": damage,
        "measures": evidence.measures(scores),
        "per_example": evidence.per_example(scores, rules.sign),
        "answer_bias": bias,
        "dose": evidence.dose(scores, rules.degenerate_tolerance),
        "triples": evidence.triples(scores),
        "agreement": evidence.agreements(scores),
    }
