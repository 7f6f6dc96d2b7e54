"""Search layers and strengths on the select split, and record each candidate's effect and KL."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from trimtab.core.errors import BadInput, listing
from trimtab.core.files import finite
from trimtab.core.result import Result
from trimtab.kinds.steer.plan import Plan, layers_for
from trimtab.kinds.steer.spec import Steer
from trimtab.kinds.steer.trial import SelectTrial
from trimtab.methods.search import SEARCHES, Point, Space
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.directions import Directions, DirectionsResult, save_directions
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.pareto import pareto_front

_DIRECTIONS_AT_ONCE = 7


class MeasuredCandidate(Result):
    """A search's Point as it is stored. The direction goes by its name, and a figure that is not finite is None."""

    direction: str
    layer: int
    strength: float
    effect: float | None
    kl: float | None
    first_token_kl: float | None
    full: bool
    shortfall: float | None = None


def stored_form(point: Point) -> MeasuredCandidate:
    return MeasuredCandidate(
        direction=point.direction.name,
        layer=point.direction.layer,
        strength=point.strength,
        effect=finite(point.effect),
        kl=finite(point.kl),
        first_token_kl=finite(point.first_token_kl),
        full=point.full,
        shortfall=point.shortfall,
    )


class SweepPoint(MeasuredCandidate):
    on_front: bool
    """Whether no other candidate has both a larger effect and a smaller KL."""


class SweepSummary(Result):
    """All that a sweep found, apart from its directions."""

    search: str
    score: str
    """The score that ranked the candidates, in words."""
    budget: float
    finalists: int
    strengths_are_fixed: bool
    directions_tried: int
    prompts: int
    points: list[SweepPoint]


class SweepResult(SweepSummary, DirectionsResult):
    why_empty: str | None = None
    """Why it has no points, if that is not because every direction is zero."""


def _or_nan(figure: float | None) -> float:
    return math.nan if figure is None else figure


class Sweep(Directions):
    """The candidates that a search measured. It holds their directions too, since a search may make its own."""

    result: SweepResult

    @property
    def points(self) -> list[Point]:
        return [
            Point(
                direction=self.by_name[point.direction],
                strength=point.strength,
                effect=_or_nan(point.effect),
                kl=_or_nan(point.kl),
                first_token_kl=_or_nan(point.first_token_kl),
                full=point.full,
                shortfall=point.shortfall,
            )
            for point in self.result.points
        ]


@dataclass(frozen=True)
class Searching:
    """The settings of a search."""

    search: str
    layers: Sequence[int]
    strengths: Sequence[float] | None
    budget: float
    finalists: int
    trials: int
    seed: int

    def space(self, directions: Directions) -> Space:
        """What the search may try: the directions at the searched layers, or all if they say where they act."""
        every = list(directions.by_name.values())
        searched = every if directions.result.placed else [one for one in every if one.layer in self.layers]
        dropped_layers = {int(name.partition("@")[0]) for name in directions.result.dropped}
        # Directions that were zero at the searched layers are a finding, which the report explains.
        if not searched and dropped_layers.isdisjoint(self.layers):
            available = listing(sorted({one.layer for one in every}), 40)
            raise BadInput(f"No direction is at a layer that is searched. Give `steer.layers` some of {available}.")
        return Space(searched, self.strengths, self.budget, self.finalists, self.trials, self.seed)

    def explore(self, trial: SelectTrial, directions: Directions, part: slice = slice(None)) -> list[Point]:
        """Measure the directions in small batches. `part` picks some batches, for one of a cluster's workers.

        Each batch's measures are cached, so a rerun or another machine need not repeat them.
        """
        space = self.space(directions)
        search = SEARCHES[self.search]()
        size = min(_DIRECTIONS_AT_ONCE, len(space.directions) // 2) or 1
        batches = [space.directions[start : start + size] for start in range(0, len(space.directions), size)]
        return [point for batch in batches[part] for point in search.explore(trial, replace(space, directions=batch))]


def searching_for(steer: Steer, model: Model, seed: int) -> Searching:
    """The search that a section asks for, on this model's layers."""
    layers = layers_for(steer, model.depth)
    return Searching(steer.search_name, layers, steer.strengths, steer.kl_budget, steer.finalists, steer.trials, seed)


def stored_sweep(
    folder: Path,
    trial: SelectTrial,
    points: Sequence[Point],
    *,
    method: str,
    search: str,
    budget: float,
    finalists: int,
    strengths_are_fixed: bool = False,
) -> SweepResult:
    """Write the files of a Sweep artifact."""
    measured_kls = [point.kl if point.full else math.nan for point in points]
    front = pareto_front(measured_kls, [point.effect for point in points])
    tried = list(dict.fromkeys(point.direction for point in points))
    return SweepResult(
        **dict(save_directions(folder, method, tried)),
        search=search,
        score=(trial.plan.shortlister or trial.plan.behaviour.scorer).description,
        budget=budget,
        finalists=finalists,
        strengths_are_fixed=strengths_are_fixed,
        directions_tried=len(tried),
        prompts=len(trial.cases),
        points=[SweepPoint(**dict(stored_form(point)), on_front=index in front) for index, point in enumerate(points)],
    )


@stage(Sweep, role="fit")
def sweep(
    ctx: StageContext,
    folder: Path,
    model: Model,
    directions: Directions,
    select: SelectSplit,
    neutral: SelectSplit,
    plan: Plan,
    searching: Searching,
) -> SweepResult:
    trial = SelectTrial(CachedModel(ctx, model), select, neutral, plan)
    space = searching.space(directions)
    points = searching.explore(trial, directions)
    if space.directions:
        points += SEARCHES[searching.search]().refine(trial, space, points)
    return stored_sweep(
        folder,
        trial,
        points,
        method=directions.result.method,
        search=searching.search,
        budget=space.budget,
        finalists=space.finalists,
        strengths_are_fixed=space.strengths is not None,
    )


def explore_part(
    ctx: StageContext,
    model: Model,
    directions: Directions,
    select: SelectSplit,
    neutral: SelectSplit,
    plan: Plan,
    searching: Searching,
    part: slice,
) -> None:
    """One worker's share of a sweep."""
    searching.explore(SelectTrial(CachedModel(ctx, model), select, neutral, plan), directions, part)
