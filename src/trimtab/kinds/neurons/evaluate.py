"""Try the neurons that beat the random directions again, on held-out prompts.

A steering neuron brings out its words there too, and more of them than the best random directions do of theirs.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float
from pydantic import Field

from trimtab.core.edit import ORIGINAL, Edit
from trimtab.core.example import Case
from trimtab.core.result import Result
from trimtab.kinds.neurons.blocks import BlockSummary, beyond_chance
from trimtab.kinds.neurons.confirming import WordCounts, against_rivals
from trimtab.kinds.neurons.fit import CatalogueEntry, NeuronSweep, SweepResult
from trimtab.kinds.neurons.sweeper import push
from trimtab.methods.clusters import coherent_words
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval, mean_interval
from trimtab.stats.scores import SCORES_FILE, Line, table_of
from trimtab.stats.verdict import SIGNIFICANCE, Criterion, Verdict, judged

CONFIRMING_PROMPTS = 16
_NEURONS_IN_SUMMARY = 5


class TriedUnit(CatalogueEntry):
    """A candidate, with how it did on held-out prompts."""

    gain: Interval
    """The rise in the share of rollouts that hold one of its words."""
    words_return: bool | None = None
    """Whether its words came up more than in the original model, and more than under any rival."""
    lead: Interval | None = None
    """Its words per rollout, less the best rival's own."""
    p: float | None = None
    """That it does no better than some rival, adjusted for the number of candidates."""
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
    best_rival_words: float | None = None
    """The most of its own words per held-out rollout that a random direction brought out."""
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


def _word_counts(words: Sequence[str], said: Sequence[set[str]]) -> Float[np.ndarray, " prompts"]:
    """How many of these words each rollout holds."""
    return np.array([len(rollout.intersection(words)) for rollout in said], float)


def _words_return(candidates: Sequence[TriedUnit], prompts: int) -> Criterion:
    if not candidates:
        return Criterion("Confirmed", "failed", "No neuron qualified.")
    returned = sum(1 for unit in candidates if unit.words_return)
    reason = (
        f"{returned} of the best {len(candidates)} brought out their words again on {prompts} fresh prompts. "
        "That is the first of two tests, and strong random directions pass it too."
    )
    return Criterion("Confirmed", "passed" if returned else "failed", reason)


def _any_beats_random(candidates: Sequence[TriedUnit], rivals: int) -> Criterion:
    """A neuron that leads every rival, but by no more than chance could explain, leaves the criterion unclear."""
    name = "Beats random"
    if not candidates:
        return Criterion(name, "failed", "No neuron qualified.")
    confirmed = sum(unit.confirmed for unit in candidates)
    reason = (
        f"{confirmed} of the best {len(candidates)} brought out significantly more of their words than each of the "
        f"{rivals} best random directions did of its own."
    )
    if confirmed:
        return Criterion(name, "passed", reason)
    ahead = sum(unit.lead.value > 0 for unit in candidates if unit.lead and unit.words_return)
    if ahead:
        return Criterion(name, "unclear", f"{reason} {ahead} led them all, by no more than chance could explain.")
    return Criterion(name, "failed", reason)


def _remarks(sweep: SweepResult) -> Iterator[str]:
    flagged = {summary.block for summary in (*sweep.blocks, *sweep.survey) if summary.flagged}
    for block in sorted(flagged):
        yield f"Pushes at block {block} often give empty text, so its figures say little."


def _score_lines(arms: Sequence[str], cases: Sequence[Case], counts: np.ndarray, rises: WordCounts) -> Iterator[Line]:
    """For each rollout, whether it holds any of its unit's words, and how many more than the original model's does."""
    for arm, own_counts, own_rises in zip(arms, counts.tolist(), rises.tolist(), strict=True):
        for case, count, rise in zip(cases, own_counts, own_rises, strict=True):
            yield "heldout", case.id, case.group, arm, "words", 0, float(count > 0)
            yield "heldout", case.id, case.group, arm, "word_rise", 0, rise


@stage(role="evaluate")
def neuron_verdict(
    ctx: StageContext, folder: Path, model: Model, sweep: NeuronSweep, heldout: HeldoutSplit
) -> NeuronsVerdict:
    """Push the candidates and their rivals again, each with the words and the strength that the sweep gave it."""
    swept = sweep.result
    cases = heldout.cases(1, CONFIRMING_PROMPTS)
    prompts = [case.prompt for case in cases]
    groups = [case.group for case in cases]
    original, *pushed = CachedModel(ctx, model).replies(prompts, [ORIGINAL, *_pushes(sweep)], swept.tokens)
    original_words = coherent_words(original)
    pushed_words = [coherent_words(rollouts) for rollouts in pushed]

    units = [*swept.candidates, *swept.rivals]
    first_rival = len(swept.candidates)
    counts = np.array([_word_counts(unit.words, said) for unit, said in zip(units, pushed_words, strict=True)])
    counts_before = np.array([_word_counts(unit.words, original_words) for unit in units])
    rises = counts - counts_before
    comparisons = against_rivals(rises[:first_rival], rises[first_rival:], groups)

    candidates = []
    for index, (unit, comparison) in enumerate(zip(swept.candidates, comparisons, strict=True)):
        hits = _hits(unit.words, pushed_words[index])
        gain = mean_interval(hits - _hits(unit.words, original_words), groups, bounds=(-1, 1))
        rival_shares = [_hits(unit.words, said).mean() for said in pushed_words[first_rival:]]
        words_return = gain.low > 0 and bool(hits.mean() > max(rival_shares))
        candidates.append(
            TriedUnit(
                **dict(unit),
                gain=gain,
                words_return=words_return,
                lead=comparison.lead,
                p=comparison.p,
                confirmed=words_return and comparison.p <= SIGNIFICANCE,
                heldout_rollout=pushed[index][int(counts[index].argmax())].text,
            )
        )

    arms = [unit.direction or f"random {index - first_rival + 1}" for index, unit in enumerate(units)]
    table_of(_score_lines(arms, cases, counts, rises)).write_parquet(folder / SCORES_FILE)

    confirmed = [unit for unit in candidates if unit.confirmed]
    above_percentile = float(np.mean([block.above_percentile for block in swept.blocks]))
    on_heldout = [_words_return(candidates, len(cases)), _any_beats_random(candidates, len(swept.rivals))]
    by_chance = [criterion.name for criterion in on_heldout]
    outcome, criteria = judged(
        [_beats_chance(swept.blocks, above_percentile), *on_heldout], len(set(groups)), by_chance
    )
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
        remarks=list(_remarks(swept)),
        tried=candidates,
        best_rival_words=float(rises[first_rival:].mean(axis=1).max()),
        chosen_direction=confirmed[0].direction if confirmed else None,
    )
