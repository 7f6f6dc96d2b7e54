"""The criteria that a fine-tune must meet, each with a sentence on how it fared."""

from collections.abc import Iterator

from trimtab.display.figures import interval, level, number
from trimtab.kinds.finetune.measuring import (
    BASE,
    BEHAVIOUR,
    CONTROL,
    DEGENERATE,
    LOSS,
    NEURONS,
    PLAIN,
    PROTECTED,
    TASK,
    Measurements,
    Task,
)
from trimtab.kinds.steer.criteria import missing_scores
from trimtab.stats.intervals import groups_to_rule_out
from trimtab.stats.scores import Change, Metric
from trimtab.stats.verdict import Criterion, State, above_zero, at_least, at_most, weakest

EFFECT, EFFECT_SIZE, RANDOM_CONTROL = "Protection", "Protection size", "Control"
TASK_LEARNED, LOSS_FELL, COHERENCE = "Task", "Loss", "Coherence"
BY_CHANCE = (EFFECT, EFFECT_SIZE, RANDOM_CONTROL, TASK_LEARNED, LOSS_FELL)
"""The criteria that could fail by chance alone, if there are very few groups."""

DEGENERATE_TOLERANCE = 0.1
"""The most that the share of degenerate replies may rise."""

_NAMES = {
    BASE: "the base model",
    PLAIN: "the plain fine-tune",
    PROTECTED: "the protected fine-tune",
    CONTROL: "the control",
    NEURONS: "the model with trained neurons",
}
_ABOUT_ZERO = {"passed": "", "unclear": " The interval includes zero."}


def compared(change: Change, is_share: bool, arm: str, against: str) -> str:
    """Two arms' figures and their difference, as the end of a sentence."""
    before, after = level(change.before, is_share), level(change.after, is_share)
    difference = interval(change.change, is_share, True)
    return f"{before} in {_NAMES[against]} and {after} in {_NAMES[arm]}, a difference of {difference}"


def trait_criteria(measured: Measurements, smallest: float) -> Iterator[Criterion]:
    """All three arms start from the base model, so the one whose trait is lower is the one whose trait rose less."""
    trait = measured.metric(BEHAVIOUR)
    is_share = trait.bounds is not None
    for name, rival in ((EFFECT, PLAIN), (RANDOM_CONTROL, CONTROL)):
        change = trait.change(PROTECTED, rival)
        yield from missing_scores(name, change)
        if change is None:
            continue
        state = above_zero(change.change.times(-1))
        figures = f"On {change.examples} held-out prompts the trait is {compared(change, is_share, PROTECTED, rival)}."
        yield Criterion(name, state, figures + _ABOUT_ZERO.get(state, " So it did not rise less."))
        if rival == PLAIN:
            yield _size_criterion(change, is_share, smallest)


def _size_criterion(change: Change, is_share: bool, smallest: float) -> Criterion:
    state = at_least(change.change.times(-1), smallest)
    openings = {
        "passed": "The whole interval of that difference is beyond",
        "unclear": "That difference is beyond, but its interval reaches below,",
        "failed": "That difference falls short of",
    }
    amount = f"{100 * smallest:.3g} points" if is_share else number(smallest)
    return Criterion(EFFECT_SIZE, state, f"{openings[state]} the smallest effect that counts: {amount}.")


def _kept(metric: Metric, sign: int, least: float, is_share: bool) -> tuple[State, str]:
    """Whether the protected arm keeps enough of the plain one's gain. Both intervals count at their worse bounds."""
    plain, protected = metric.change(PLAIN, BASE), metric.change(PROTECTED, PLAIN)
    if plain is None or protected is None:
        return "unclear", " The plain fine-tune has no usable score."
    gain, shortfall = plain.change.times(sign), protected.change.times(-sign)
    state: State = "failed"
    if shortfall.high <= (1 - least) * max(0, gain.low):
        state = "passed"
    elif shortfall.value <= (1 - least) * max(0, gain.value):
        state = "unclear"
    findings = {"passed": "At least", "unclear": "It is not clear that", "failed": "Less than"}
    in_plain = f" The plain fine-tune has {level(plain.after, is_share)}."
    return state, f"{in_plain} {findings[state]} {least:.0%} of its gain is kept."


def task_criteria(measured: Measurements, arm: str, task: Task) -> Iterator[Criterion]:
    """The arm does the task better than the base model, in the replies that it writes and in its loss."""
    measures = [
        (TASK_LEARNED, TASK, 1, f"In replies to held-out samples' prompts, {task.description} is"),
        (LOSS_FELL, LOSS, -1, "The loss on held-out samples is"),
    ]
    for name, metric_name, sign, opening in measures:
        metric = measured.metric(metric_name)
        change, is_share = metric.change(arm, BASE), metric.bounds is not None
        yield from missing_scores(name, change)
        if change is None:
            continue
        state = above_zero(change.change.times(sign))
        reason = f"{opening} {compared(change, is_share, arm, BASE)}." + _ABOUT_ZERO.get(state, " That is no gain.")
        # The samples' own words show the trait, so a protected fine-tune is meant to share fewer of them.
        if arm == PROTECTED and (task.scoring or metric_name == LOSS):
            kept, sentence = _kept(metric, sign, task.kept, is_share)
            state, reason = weakest(state, kept), reason + sentence
        yield Criterion(name, state, reason)


def coherence_criterion(measured: Measurements, arm: str) -> Criterion:
    change = measured.metric(DEGENERATE).change(arm, BASE)
    assert change
    state = at_most(change.change, DEGENERATE_TOLERANCE)
    limit, needed = f"{100 * DEGENERATE_TOLERANCE:g} points", groups_to_rule_out(DEGENERATE_TOLERANCE)
    endings = {
        "passed": f"That is within the limit of {limit}.",
        "unclear": f"These {change.groups} groups cannot rule out the limit of {limit}, which takes {needed} or more.",
        "failed": f"That is beyond the limit of {limit}.",
    }
    return Criterion(COHERENCE, state, f"Degenerate replies are {compared(change, True, arm, BASE)}. {endings[state]}")
