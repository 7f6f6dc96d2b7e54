"""Copy and zero a set of neurons on held-out prompts, beside random sets of the same size."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from pydantic import Field

from trimtab.core.example import Case
from trimtab.core.result import Result
from trimtab.display.figures import interval
from trimtab.kinds.neuron_set.fit import ChosenSet
from trimtab.kinds.neuron_set.patching import Flips, paired_runs
from trimtab.kinds.neuron_set.spec import NeuronSet
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval, mean_interval, placebo_p
from trimtab.stats.scores import SCORES_FILE, Line, table_of
from trimtab.stats.verdict import Criterion, Verdict, above_zero, beats, judged, nothing_qualifies


class NeuronSetHeadline(Result):
    size: int | None
    copied: Interval | None = None
    """The share of plain runs that flip when the set has its values from the persona run."""
    zeroed: Interval | None = None
    """The share of persona runs that flip back when the set is zero."""


class NeuronSetVerdict(Verdict[NeuronSetHeadline]):
    chosen_direction: str | None = Field(None, alias="lead")
    """The name of the set's direction, if the set could be tested."""

    def summary(self) -> list[str]:
        assert self.headline
        return [f"The set has {self.headline.size} neurons."] if self.headline.size else []


def _score_lines(metric: str, flips: Flips, cases: Sequence[Case]) -> Iterator[Line]:
    """The first row of `flips` is the chosen set's, and the others are the random sets'."""
    for number, row in enumerate(flips):
        arm = f"random {number}" if number else "set"
        for case, flipped in zip(cases, row, strict=True):
            yield ("heldout", case.id, case.group, arm, metric, 0, float(flipped))


def _criteria(name: str, claim: str, share: Interval, random_flips: Flips) -> list[Criterion]:
    """That the set flips some prompts, and that it flips more than the random sets do."""
    random_sets, prompts = random_flips.shape
    reason = f"{claim} {interval(share, share=True)} of {prompts} held-out prompts."
    p = placebo_p(share.value, random_flips.mean(axis=1).tolist())
    controls = f"random sets, which flip {random_flips.mean():.0%} on average"
    return [Criterion(name, above_zero(share), reason), beats(f"{name} at random", p, random_sets, controls)]


@stage(role="evaluate")
def neuron_set_verdict(
    ctx: StageContext, folder: Path, model: Model, chosen: ChosenSet, heldout: HeldoutSplit, spec: NeuronSet, seed: int
) -> NeuronSetVerdict:
    """Each random set has as many neurons in each block as the chosen one."""
    size = chosen.result.size
    if chosen.result.reason:
        outcome, criteria = nothing_qualifies(chosen.result.reason)
        return NeuronSetVerdict(outcome=outcome, criteria=criteria, headline=NeuronSetHeadline(size=size))
    runs = paired_runs(ctx, model, spec, heldout.cases(1))
    if not runs.cases:
        outcome, criteria = judged([], groups=0, by_chance=[])
        return NeuronSetVerdict(outcome=outcome, criteria=criteria, headline=NeuronSetHeadline(size=size))

    generator = np.random.default_rng(seed)
    members = chosen.members
    random_sets = [generator.permuted(members, axis=1) for _ in range(spec.random)]
    sets = np.stack([members, *random_sets])
    copied = runs.flips_when_copied(sets)
    zeroed = runs.flips_when_zeroed(sets)
    lines = [*_score_lines("copied", copied, runs.cases), *_score_lines("zeroed", zeroed, runs.cases)]
    table_of(lines).write_parquet(folder / SCORES_FILE)

    groups = [case.group for case in runs.cases]
    copied_share = mean_interval(copied[0].astype(float), groups, bounds=(0, 1))
    zeroed_share = mean_interval(zeroed[0].astype(float), groups, bounds=(0, 1))
    criteria = [
        *_criteria("Copied", "With the persona run's values, the plain run flips on", copied_share, copied[1:]),
        *_criteria("Zeroed", "With the set at zero, the persona run flips back on", zeroed_share, zeroed[1:]),
    ]
    outcome, criteria = judged(criteria, len(set(groups)), by_chance=[one.name for one in criteria])
    return NeuronSetVerdict(
        outcome=outcome,
        criteria=criteria,
        headline=NeuronSetHeadline(size=size, copied=copied_share, zeroed=zeroed_share),
        figure=copied_share.value,
        chosen_direction=next(iter(chosen.by_name)),
    )
