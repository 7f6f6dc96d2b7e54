"""The criteria that healing must meet, each with a sentence on how it fared."""

from collections.abc import Iterator
from dataclasses import dataclass

from trimtab.display.figures import interval, level, number
from trimtab.kinds.heal.damage import CONTROL, HEALED, Recovery
from trimtab.kinds.steer.criteria import against_share_limit, missing_scores, movement
from trimtab.kinds.steer.spec import Tolerances
from trimtab.stats.scores import EDIT_ARM, Change, Metric
from trimtab.stats.verdict import Criterion, State, above_zero, at_least, at_most, weakest

RECOVERY, EFFECT_KEPT, BESIDE_CONTROL = "Recovery", "Effect kept", "Control"
BY_CHANCE = (RECOVERY, EFFECT_KEPT, BESIDE_CONTROL)
"""The criteria that could fail by chance alone, if there are very few groups."""


@dataclass(frozen=True)
class Limits:
    recovered: float
    effect_kept: float
    tolerances: Tolerances


def recovery_criterion(found: Recovery, what: str, least: float) -> Criterion:
    """`what` names the damage, at the start of a sentence."""
    if found.before is None or found.after is None:
        return Criterion(RECOVERY, "failed", "A model's outputs were not finite, so healing recovered nothing.")
    figures = f"{what} is {interval(found.before)} with the ablation, and {interval(found.after)} after healing."
    if found.share is None:
        return Criterion(RECOVERY, "unclear", f"{figures} So there was no clear damage to recover.")
    state = at_least(found.share, least)
    findings = {
        "passed": f"Healing recovered at least {least:.0%} of the damage",
        "unclear": f"It is not clear that healing recovered {least:.0%} of the damage",
        "failed": f"Healing did not recover {least:.0%} of the damage",
    }
    return Criterion(RECOVERY, state, f"{findings[state]}: it recovered {interval(found.share, True)}. {figures}")


def _kept_criterion(ablation: Change, healing: Change, is_share: bool, sign: int, least: float) -> Criterion:
    """The ablation's effect and the part of it that was lost both count at their worse bounds."""
    gain, lost = ablation.change.times(sign), healing.change.times(-sign)
    if gain.value <= 0:
        return Criterion(EFFECT_KEPT, "failed", "The ablation has no effect on the held-out prompts to keep.")
    state: State = "failed"
    if gain.low > 0 and lost.high <= (1 - least) * gain.low:
        state = "passed"
    elif lost.value <= (1 - least) * gain.value:
        state = "unclear"
    findings = {
        "passed": f"At least {least:.0%} of the ablation's effect is kept.",
        "unclear": f"It is not clear that {least:.0%} of the ablation's effect is kept.",
        "failed": f"Healing brought the behaviour back: less than {least:.0%} of the ablation's effect is kept.",
    }
    figures = (
        f"On {healing.examples} held-out prompts the behaviour is {level(ablation.before, is_share)} in the original "
        f"model. With healing, it went {movement(healing, is_share)}."
    )
    return Criterion(EFFECT_KEPT, state, f"{findings[state]} {figures}")


def _control_criterion(change: Change, is_share: bool, sign: int, smallest: float) -> Criterion:
    """If the training alone moves the behaviour as far, the ablation is not what keeps it away."""
    gain = change.change.times(sign)
    state = weakest(above_zero(gain), at_least(gain, smallest))
    amount = f"{100 * smallest:.3g} points" if is_share else number(smallest)
    findings = {"passed": "That is", "unclear": "It is not clear that this is", "failed": "That is not"}
    reason = (
        f"The unedited model with the same training has {level(change.before, is_share)} of the behaviour, and the "
        f"healed one differs from it by {interval(change.change, is_share, True)}. {findings[state]} a gain beyond "
        f"the smallest effect that counts: {amount}."
    )
    return Criterion(BESIDE_CONTROL, state, reason)


def behaviour_criteria(behaviour: Metric, sign: int, effect_kept: float, smallest: float) -> Iterator[Criterion]:
    is_share = behaviour.bounds is not None
    ablation, healing = behaviour.change(EDIT_ARM), behaviour.change(HEALED, EDIT_ARM)
    yield from missing_scores(EFFECT_KEPT, ablation and healing)
    if ablation and healing:
        yield _kept_criterion(ablation, healing, is_share, sign, effect_kept)
    beside_control = behaviour.change(HEALED, CONTROL)
    yield from missing_scores(BESIDE_CONTROL, beside_control)
    if beside_control:
        yield _control_criterion(beside_control, is_share, sign, smallest)


def share_criterion(name: str, what: str, change: Change | None, worse: int, limit: float) -> Criterion:
    """A share of the healed model's replies may be only so much worse than the original's. `worse` is 1 or -1."""
    if change is None or change.unscored > change.examples:
        return Criterion(name, "unclear", "For most prompts, this could not be told.")
    harm = change.change.times(worse)
    state = at_most(harm, limit)
    against_limit = against_share_limit(state, harm, change.groups, limit)
    reason = f"From the original model to the healed one, {what} went {movement(change, True)}, {against_limit}."
    if state == "passed" and worse < 0 and max(change.before, change.after) <= limit:
        return Criterion(name, "unclear", f"{reason} There are so few in either that no fall could have shown.")
    return Criterion(name, state, reason)
