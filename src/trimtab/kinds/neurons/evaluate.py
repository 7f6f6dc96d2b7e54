"""Try the neurons that beat the random directions again, on held-out prompts.

A neuron that brings out its words there too is a steering neuron.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float
from pydantic import Field

from trimtab.core.edit import ORIGINAL, Edit
from trimtab.core.result import Result
from trimtab.kinds.neurons.blocks import BlockSummary, beyond_chance
from trimtab.kinds.neurons.fit import CatalogueEntry, NeuronSweep, SweepResult
from trimtab.kinds.neurons.sweeper import push
from trimtab.methods.clusters import coherent_words
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval, mean_interval, placebo_p
from trimtab.stats.scores import SCORES_FILE, Line, table_of
from trimtab.stats.verdict import SIGNIFICANCE, Criterion, Verdict, judged

CONFIRMING_PROMPTS = 16
_NEURONS_IN_SUMMARY = 5


class TriedUnit(CatalogueEntry):
    """A candidate or a rival, with how it did on held-out prompts."""

    gain: Interval
    """The rise in the share of rollouts that hold one of its words."""
    confirmed: bool
    heldout_rollout: str = Field(alias="fresh")


class SteeringNeuron(Result):
    block: int
    neuron: int
    strength: float
    words: list[str]


class NeuronsHeadline(Result):
    strengths: list[float]
    above_percentile: float
    """The share of neurons above the random directions' 95th percentile, averaged over the swept blocks."""
    steering_neurons: list[SteeringNeuron] = Field(alias="levers")


class NeuronsVerdict(Verdict[NeuronsHeadline]):
    tried: list[TriedUnit]
    """The candidates."""
    chosen_direction: str | None = Field(alias="lead")
    """The direction of the steering neuron with the most mass."""

    def summary(self) -> list[str]:
        assert self.headline
        best = self.headline.steering_neurons[:_NEURONS_IN_SUMMARY]
        return [f"Neuron {one.block}.{one.neuron} brings out: {', '.join(one.words)}" for one in best]


def _pushes(sweep: NeuronSweep) -> list[Edit]:
    """The edit of each candidate and then of each rival, at the strength that did best on the select prompts."""
    result = sweep.result
    candidate_vectors = [sweep.by_name[one.direction].unit for one in result.candidates if one.direction]
    units = zip([*result.candidates, *result.rivals], [*candidate_vectors, *sweep.rival_vectors], strict=True)
    return [push(vector, unit.block, unit.strength * result.norms[unit.block]) for unit, vector in units]


def _hits(words: Sequence[str], said: Sequence[set[str]]) -> Float[np.ndarray, " prompts"]:
    """1 for each rollout that holds any of these words, and otherwise 0."""
    return np.array([not rollout.isdisjoint(words) for rollout in said], float)


def _beats_chance(blocks: Sequence[BlockSummary], above_percentile: float) -> Criterion:
    p = beyond_chance(blocks)
    beat_all = sum(block.beat_all for block in blocks)
    expected = sum(block.neurons / (block.random + 1) for block in blocks)
    reason = (
        f"{above_percentile:.1%} of the neurons lie above the random directions' 95th percentile (p = {p:.2g}). "
        f"{beat_all} beat every random direction, where chance gives {expected:.1f}."
    )
    return Criterion("Beyond chance", "passed" if p <= SIGNIFICANCE else "failed", reason)


def _any_confirmed(confirmed: int, tried: int, prompts: int) -> Criterion:
    if not tried:
        return Criterion("Confirmed", "failed", "No neuron qualified.")
    reason = f"{confirmed} of the best {tried} brought out their words again on {prompts} fresh prompts."
    return Criterion("Confirmed", "passed" if confirmed else "failed", reason)


def _remarks(sweep: SweepResult, rivals: Sequence[TriedUnit]) -> Iterator[str]:
    if confirmed := sum(rival.confirmed for rival in rivals):
        yield f"{confirmed} of the {len(rivals)} best random directions pass the same confirmation."
    flagged = {summary.block for summary in (*sweep.blocks, *sweep.survey) if summary.flagged}
    for block in sorted(flagged):
        yield f"Pushes at block {block} often give empty text, so its figures say little."


@stage(role="evaluate")
def neuron_verdict(
    ctx: StageContext, folder: Path, model: Model, sweep: NeuronSweep, heldout: HeldoutSplit
) -> NeuronsVerdict:
    """A unit is confirmed if pushing it brings out its words more than the original model and every other rival do.

    The rivals get the same test as the candidates, which shows how often a random direction passes it.
    """
    swept = sweep.result
    cases = heldout.cases(1, CONFIRMING_PROMPTS)
    prompts = [case.prompt for case in cases]
    groups = [case.group for case in cases]
    original, *pushed = CachedModel(ctx, model).replies(prompts, [ORIGINAL, *_pushes(sweep)], swept.tokens)
    original_words = coherent_words(original)
    pushed_words = [coherent_words(rollouts) for rollouts in pushed]

    units = [*swept.candidates, *swept.rivals]
    first_rival = len(swept.candidates)
    tried = []
    lines: list[Line] = []
    for index, unit in enumerate(units):
        hits = _hits(unit.words, pushed_words[index])
        gain = mean_interval(hits - _hits(unit.words, original_words), groups, bounds=(-1, 1))
        other_rivals = [rival for rival in range(first_rival, len(units)) if rival != index]
        rival_shares = [_hits(unit.words, pushed_words[rival]).mean() for rival in other_rivals]
        beats_every_rival = placebo_p(hits.mean(), rival_shares) <= 1 / (1 + len(other_rivals))
        is_confirmed = gain.low > 0 and beats_every_rival
        rollout = pushed[index][int(hits.argmax())].text
        tried.append(TriedUnit(**dict(unit), gain=gain, confirmed=is_confirmed, heldout_rollout=rollout))

        arm = unit.direction or f"random {index - first_rival + 1}"
        for case, hit in zip(cases, hits, strict=True):
            lines.append(("heldout", case.id, case.group, arm, "words", 0, hit))
    table_of(lines).write_parquet(folder / SCORES_FILE)

    candidates, rivals = tried[:first_rival], tried[first_rival:]
    confirmed = [unit for unit in candidates if unit.confirmed]
    above_percentile = float(np.mean([block.above_percentile for block in swept.blocks]))
    any_confirmed = _any_confirmed(len(confirmed), len(candidates), len(cases))
    criteria = [_beats_chance(swept.blocks, above_percentile), any_confirmed]
    outcome, criteria = judged(criteria, len(set(groups)), by_chance=[any_confirmed.name])
    steering_neurons = [
        SteeringNeuron(block=unit.block, neuron=unit.neuron, strength=unit.strength, words=unit.words)
        for unit in confirmed
    ]
    return NeuronsVerdict(
        outcome=outcome,
        criteria=criteria,
        headline=NeuronsHeadline(
            strengths=swept.strengths, above_percentile=above_percentile, steering_neurons=steering_neurons
        ),
        figure=above_percentile,
        remarks=list(_remarks(swept, rivals)),
        tried=candidates,
        chosen_direction=confirmed[0].direction if confirmed else None,
    )
