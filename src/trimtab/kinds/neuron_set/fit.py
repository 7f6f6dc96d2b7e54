"""Find the fewest neurons that carry a persona prompt's effect on how a reply opens."""

from pathlib import Path

import numpy as np
from jaxtyping import Bool, Int
from pydantic import Field

from trimtab.core.artifact import Tested
from trimtab.core.edit import Direction
from trimtab.kinds.neuron_set.patching import PairedRuns, paired_runs
from trimtab.kinds.neuron_set.spec import NeuronSet
from trimtab.stages.arrays import keep
from trimtab.stages.directions import Directions, DirectionsResult, save_directions
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

Members = Bool[np.ndarray, "blocks neurons"]
Ranks = Int[np.ndarray, "blocks neurons"]

_METHOD = "a set of neurons"
_REFINING_SIZES = 8
_LARGEST_PRUNED = 24
"""Pruning costs a pass for each member, so a larger set is left as it is."""
_MOST_LISTED = 200


class SetResult(DirectionsResult):
    """The set that was chosen, or the `reason` that none was."""

    prompts: int
    """The number of select prompts that were used, which are those whose opening the persona changes."""
    prompts_tried: int = Field(alias="looked_at")
    aim: float = Field(alias="flips")
    """The share of those prompts that the set must flip."""
    curve: list[tuple[int, float]] = Field(default_factory=list)
    """Each number of best-ranked neurons that was tried, with the share of prompts that it flipped."""
    neurons: int | None = None
    """The number in the whole model."""
    size: int | None = None
    members: list[tuple[int, int]] = Field(default_factory=list)
    """The block and index of the best-ranked members."""
    by_block: list[int] = Field(default_factory=list)
    reason: str | None = None


class ChosenSet(Directions):
    """A set of neurons. Its one direction is the mean change that the persona makes to them."""

    result: SetResult

    @property
    def members(self) -> Members:
        return self["members"]

    def as_tested(self) -> Tested | None:
        if not self.result.directions:
            return None
        return Tested("neuron set", self.identity, layer=self.result.directions[0].layer)


def _ranks(runs: PairedRuns) -> Ranks:
    """Rank the neurons from 0 by their change times their slope, which estimates what copying each would do."""
    change = runs.persona.values - runs.plain.values
    summed_slopes = runs.plain.slopes + runs.persona.slopes
    estimated_effect = (change * summed_slopes / 2).mean(axis=0)
    best_first = np.argsort(-estimated_effect, axis=None, kind="stable")
    return np.argsort(best_first).reshape(estimated_effect.shape)


def _shares_flipped(runs: PairedRuns, ranks: Ranks, sizes: np.ndarray) -> dict[int, float]:
    """For each size, the share of prompts that flip when so many of the best-ranked neurons are copied."""
    sizes = np.unique(sizes)
    sets = ranks < sizes[:, None, None]
    shares = runs.flips_when_copied(sets).mean(axis=1)
    return dict(zip(sizes.tolist(), shares.tolist(), strict=True))


def _least_size(curve: dict[int, float], aim: float) -> int | None:
    return min((size for size, share in curve.items() if share >= aim), default=None)


def _flip_curve(runs: PairedRuns, ranks: Ranks, aim: float) -> dict[int, float]:
    """The share flipped at every power of two, and at finer steps below the first of those that reaches the aim."""
    powers_of_two = 2 ** np.arange(ranks.size.bit_length() + 1)
    curve = _shares_flipped(runs, ranks, powers_of_two.clip(max=ranks.size))
    if enough := _least_size(curve, aim):
        finer = np.linspace(enough / 2, enough, _REFINING_SIZES).round().astype(int)
        curve |= _shares_flipped(runs, ranks, finer.clip(min=1))
    return curve


def _pruned(runs: PairedRuns, ranks: Ranks, size: int, aim: float) -> Members:
    """The `size` best-ranked neurons, less any that the set can do without. The worst-ranked is tried first."""
    members = ranks < size
    if size > _LARGEST_PRUNED:
        return members
    for rank in reversed(range(size)):
        without = members & (ranks != rank)
        if runs.flips_when_copied(without[None]).mean() >= aim:
            members = without
    return members


@stage(ChosenSet, role="fit")
def neuron_set(ctx: StageContext, folder: Path, model: Model, select: SelectSplit, spec: NeuronSet) -> SetResult:
    """Take the fewest best-ranked neurons that flip enough select prompts, and prune them."""
    runs = paired_runs(ctx, model, spec, select.cases(1))
    counts = {"prompts": len(runs.cases), "prompts_tried": runs.prompts_tried, "aim": spec.flips}
    if len(runs.cases) < 2:
        reason = (
            f"The persona made {len(runs.cases)} of {runs.prompts_tried} select replies open with “{spec.opening}”."
        )
        saved = save_directions(folder, _METHOD, [])
        return SetResult(**dict(saved), **counts, reason=reason)

    ranks = _ranks(runs)
    curve = _flip_curve(runs, ranks, spec.flips)
    size = _least_size(curve, spec.flips)
    if size is None:
        best = max(curve.values())
        reason = f"No set of neurons flipped {spec.flips:.0%} of the prompts. The best flipped {best:.0%}."
        saved = save_directions(folder, _METHOD, [])
        return SetResult(**dict(saved), **counts, curve=sorted(curve.items()), neurons=ranks.size, reason=reason)

    members = _pruned(runs, ranks, size, spec.flips)
    keep(folder, members=members)
    by_rank = sorted(np.argwhere(members).tolist(), key=lambda member: ranks[tuple(member)])
    best_block, _ = by_rank[0]
    mean_change = (runs.persona.values - runs.plain.values).mean(axis=0)
    rows = (mean_change * members).astype(np.float32)
    direction = Direction(best_block, "neurons", rows, norm=1, site="neurons", layers=tuple(range(model.depth)))
    saved = save_directions(folder, _METHOD, [direction])
    return SetResult(
        **dict(saved),
        **counts,
        curve=sorted(curve.items()),
        neurons=ranks.size,
        size=len(by_rank),
        members=by_rank[:_MOST_LISTED],
        by_block=members.sum(axis=1).tolist(),
    )
