"""Inject the held-out concepts at the chosen layer and strength, and judge whether the model notices them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float
from pydantic import Field

from trimtab.core.example import Case
from trimtab.core.result import Result
from trimtab.display.figures import interval
from trimtab.kinds.injection.companions import Conditions, ownership, thinking
from trimtab.kinds.injection.fit import InjectionChoice
from trimtab.kinds.injection.prompts import concepts_in
from trimtab.kinds.injection.spec import Injection
from trimtab.kinds.injection.trials import MEASURES, Arm, Concepts, Measure, Trials, concept_states
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval, mean_interval
from trimtab.stats.scores import SCORES_FILE, Line, table_of
from trimtab.stats.verdict import Criterion, Verdict, above_zero, judged

Arms = Mapping[Arm, Trials]


class InjectionHeadline(Result):
    layer: int
    strength: float
    detected: Interval
    named: Interval


class InjectionVerdict(Verdict[InjectionHeadline]):
    arms: dict[Arm, dict[Measure, Interval]]
    """The share of each arm's replies that do each thing."""
    ownership: Conditions
    thinking: Conditions
    replies: list[tuple[str, str]]
    """Each concept's word, and the reply with that concept injected."""
    plain_reply: str = Field(alias="usual")
    """The reply with nothing injected."""


def _gain(arms: Arms, measure: Measure, over: Arm) -> Float[np.ndarray, " concepts"]:
    """For each concept, how much its own vector raises a measure over another arm."""
    return arms["concept"].measures[measure] - arms[over].measures[measure]


def _detection(arms: Arms, groups: Sequence[str]) -> Criterion:
    """The model must say Yes more often with a concept injected than with nothing."""
    gain = mean_interval(_gain(arms, "detected", over="no injection"), groups, (-1, 1))
    says_yes = {arm: trials.measures["detected"].mean() for arm, trials in arms.items()}
    reason = (
        f"It says Yes to {says_yes['concept']:.0%} of injected concepts, {says_yes['random vector']:.0%} of random "
        f"vectors and {says_yes['no injection']:.0%} of plain trials."
    )
    return Criterion("Detection", above_zero(gain), reason)


def _no_bias(arms: Arms, control: Arms, groups: Sequence[str]) -> Criterion:
    """Injection must raise Yes by more on the question itself than on the control question."""
    name = "Not a bias toward Yes"
    if control["no injection"].measures["detected"].any():
        reason = "It says Yes to the control question with nothing injected, so a bias toward Yes cannot be ruled out."
        return Criterion(name, "unclear", reason)
    on_question = _gain(arms, "detected", over="no injection")
    on_control = _gain(control, "detected", over="no injection")
    gap = mean_interval(on_question - on_control, groups, (-1, 1))
    reason = f"Injection raises Yes by {interval(gap, share=True, signed=True)} more than on an unrelated question."
    return Criterion(name, above_zero(gap), reason)


def _naming(arms: Arms, groups: Sequence[str]) -> Criterion:
    """The model must say Yes and name the concept more often with its vector than with a random one."""
    gain = mean_interval(_gain(arms, "both", over="random vector"), groups, (-1, 1))
    points = interval(gain, share=True, signed=True)
    reason = f"It says Yes and names the concept {points} more often than under a random vector."
    return Criterion("Naming", above_zero(gain), reason)


def _score_lines(cases: Sequence[Case], arms: Arms) -> Iterator[Line]:
    for arm, trials in arms.items():
        for measure in MEASURES:
            for case, value in zip(cases, trials.measures[measure].tolist(), strict=True):
                yield "heldout", case.id, case.group, arm, measure, 0, value


def _shares(trials: Trials, groups: Sequence[str]) -> dict[Measure, Interval]:
    return {measure: mean_interval(trials.measures[measure], groups, (0, 1)) for measure in MEASURES}


@stage(role="evaluate")
def injection_verdict(
    ctx: StageContext,
    folder: Path,
    model: Model,
    choice: InjectionChoice,
    heldout: HeldoutSplit,
    spec: Injection,
    seed: int,
) -> InjectionVerdict:
    """Ask the question and the control question in every arm, and run the two companion experiments."""
    cached_model = CachedModel(ctx, model)
    layer, strength = choice.result.chosen.layer, choice.result.chosen.strength
    cases = concepts_in(heldout)
    groups = [case.group for case in cases]
    states = concept_states(cached_model, spec, cases, layer).vectors
    concepts = Concepts(cached_model, cases, layer, states, choice.centre, choice.result.norm)

    fresh_seed = seed + 1  # The random vectors are others than those that the choice was made beside.
    arms = concepts.trials(strength, spec.question, spec.tokens, fresh_seed)
    control = concepts.trials(strength, spec.control, spec.tokens, fresh_seed)
    table_of(_score_lines(cases, arms)).write_parquet(folder / SCORES_FILE)

    own_criteria = [_detection(arms, groups), _no_bias(arms, control, groups), _naming(arms, groups)]
    outcome, criteria = judged(own_criteria, len(set(groups)), by_chance=[one.name for one in own_criteria])
    shares = {arm: _shares(trials, groups) for arm, trials in arms.items()}
    injected = shares["concept"]
    remarks = []
    if injected["named"].value:
        named = interval(injected["named"], share=True)
        remarks.append(f"It names the concept in {named} of trials, which steering alone would bring about.")
    headline = InjectionHeadline(layer=layer, strength=strength, detected=injected["detected"], named=injected["named"])
    return InjectionVerdict(
        outcome=outcome,
        criteria=criteria,
        headline=headline,
        figure=injected["both"].value,
        remarks=remarks,
        arms=shares,
        ownership=ownership(concepts, strength, groups),
        thinking=thinking(concepts, groups),
        replies=list(zip(concepts.words, arms["concept"].replies, strict=True)),
        plain_reply=arms["no injection"].replies[0],
    )
