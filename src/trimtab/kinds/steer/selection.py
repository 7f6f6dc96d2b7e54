"""Sweep layers and strengths on the select split, and freeze one edit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trimtab.core.edit import Direction, Edit, Gate
from trimtab.core.errors import BadInput, listing
from trimtab.core.files import Record, finite
from trimtab.kinds.steer.plan import Plan
from trimtab.kinds.steer.trial import SelectTrial
from trimtab.methods.search import SEARCHES, Point, Space, shortlist
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.directions import Directions, save_directions
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.pareto import pareto_front

EDIT_FILE = "edit.safetensors"

_MEASURES = ("effect", "kl", "first_token_kl")
_DIRECTIONS_AT_ONCE = 7
_RETREATS, _RETREAT = 7, 0.7


def _described(point: Point) -> dict[str, Any]:
    where = {"direction": point.direction.name, "layer": point.direction.layer, "strength": point.strength}
    return (
        where
        | {name: finite(getattr(point, name)) for name in _MEASURES}
        | {"full": point.full, "shortfall": point.shortfall}
    )


class Sweep(Directions):
    """It holds every direction that it tried, since a search may make its own."""

    @property
    def points(self) -> list[Point]:
        return [
            Point(
                self.by_name[point["direction"]],
                point["strength"],
                **{name: math.nan if point[name] is None else point[name] for name in _MEASURES},
                full=point["full"],
                shortfall=point["shortfall"],
            )
            for point in self.facts["points"]
        ]


class Choice(Directions):
    @property
    def direction(self) -> Direction:
        (chosen,) = self.by_name.values()
        return chosen

    @property
    def chosen(self) -> dict[str, Any] | None:
        """The frozen finalist, or None where nothing qualifies."""
        return self.facts["chosen"]

    @property
    def edit(self) -> Edit:
        return Edit.load(self.folder / EDIT_FILE)


@dataclass(frozen=True)
class Searching:
    search: str
    layers: Sequence[int]
    strengths: Sequence[float] | None
    budget: float
    finalists: int
    trials: int
    seed: int

    def space(self, directions: Directions) -> Space:
        tried = [one for one in directions.by_name.values() if one.layer in self.layers or directions.facts["placed"]]
        fitted = [int(name.partition("@")[0]) for name in directions.facts["dropped"]]
        if not (tried or set(fitted) & set(self.layers)):
            layers = sorted({one.layer for one in directions.by_name.values()})
            raise BadInput(
                f"No direction is at a layer that is searched. Give `steer.layers` some of {listing(layers, 40)}."
            )
        return Space(tried, self.strengths, self.budget, self.finalists, self.trials, self.seed)

    def explore(self, trial: SelectTrial, directions: Directions, part: slice = slice(None)) -> list[Point]:
        """A few directions at a time. Their measures are cached, so a rerun or another machine need not repeat them."""
        space, search = self.space(directions), SEARCHES[self.search]()
        size = min(_DIRECTIONS_AT_ONCE, len(space.directions) // 2) or 1
        parts = [space.directions[at : at + size] for at in range(0, len(space.directions), size)]
        return [point for own in parts[part] for point in search.explore(trial, replace(space, directions=own))]


# TODO(redesign) @stage(Sweep, version=0)
def sweep(
    ctx: StageContext,
    folder: Path,
    model: Model,
    directions: Directions,
    select: SelectSplit,
    neutral: SelectSplit,
    plan: Plan,
    searching: Searching,
) -> Record:
    trial = SelectTrial(CachedModel(ctx, model), select, neutral, plan)
    space, points = searching.space(directions), searching.explore(trial, directions)
    points += SEARCHES[searching.search]().refine(trial, space, points) if space.directions else []
    front = pareto_front([point.kl if point.full else math.nan for point in points], [point.effect for point in points])
    tried = list(dict.fromkeys(point.direction for point in points))
    return save_directions(folder, directions.facts["method"], tried) | {
        "search": searching.search,
        "score": (plan.shortlister or plan.behaviour.scorer).description,
        "budget": space.budget,
        "finalists": space.finalists,
        "strengths_are_fixed": space.strengths is not None,
        "directions_tried": len(tried),
        "prompts": len(trial.cases),
        "points": [_described(point) | {"on_front": i in front} for i, point in enumerate(points)],
    }


def _confirmed(trial: SelectTrial, points: Sequence[Point], tolerance: float) -> list[dict[str, Any]]:
    candidates = [(point.direction, point.strength) for point in points]
    measures = zip(points, trial.behaviour(candidates), trial.degenerate_rise(candidates), strict=True)
    return [
        _described(point)
        # Half the tolerance, because on held-out rows it is the upper bound that must be within it.
        | {"gain": finite(gain), "degenerate_rise": float(rise), "coherent": bool(rise <= tolerance / 2)}
        for point, gain, rise in measures
    ]


def _qualified(finalists: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    return [finalist for finalist in finalists if finalist["coherent"] and finalist["gain"] is not None]


def _why_none(sweep: Sweep, finalists: Sequence[dict[str, Any]]) -> str:
    kls = [point["kl"] for point in sweep.facts["points"] if point["full"] and point["kl"] is not None]
    if not sweep.facts["points"]:
        return "Every direction at the searched layers is zero: the two classes do not differ there."
    if all(point["shortfall"] is not None for point in sweep.facts["points"]):
        return "No direction, added at its own length, brought the behaviour about on prompts that lack it."
    if not kls:
        return "The model's outputs were not finite under any candidate."
    if min(kls) > sweep.facts["budget"]:
        return (
            f"No candidate stayed within the KL budget of {sweep.facts['budget']:g}; the least KL was {min(kls):.3g}."
        )
    if finalists and not any(finalist["coherent"] for finalist in finalists):
        return "Every finalist within the KL budget made too many replies empty, looping, garbled or all alike."
    return "The behaviour scorer gave no usable score for any candidate within the KL budget."


# TODO(redesign) @stage(Choice, version=0)
def choice(
    ctx: StageContext,
    folder: Path,
    model: Model,
    sweep: Sweep,
    select: SelectSplit,
    neutral: SelectSplit,
    plan: Plan,
    degenerate_tolerance: float,
    gate: Gate | None,
) -> Record:
    """Compare the finalists on generated text. While none is coherent, try weaker ones.

    The gate is added last, so that the budget bounds the damage where it fires.
    """
    from trimtab.model.signature import signature

    trial = SelectTrial(CachedModel(ctx, model), select, neutral, plan)
    budget, count, waiting = sweep.facts["budget"], sweep.facts["finalists"], sweep.points
    finalists: list[dict[str, Any]] = []
    retreats = 0
    while (points := shortlist(waiting, budget, count)) and not _qualified(finalists):
        finalists += _confirmed(trial, points, degenerate_tolerance)
        waiting = [point for point in waiting if point not in points]
        if not (_qualified(finalists) or sweep.facts["strengths_are_fixed"]):
            weakest = {point.direction: point.strength for point in sorted(points, key=lambda p: -p.strength)}
            milder = [(d, float(f"{_RETREAT * s:.3g}")) for d, s in weakest.items() if s > plan.operation.weakest]
            waiting = trial.measure(milder) if milder and (retreats := retreats + 1) <= _RETREATS else []
    best = max(_qualified(finalists), key=lambda finalist: (finalist["gain"], -finalist["kl"]), default=None)
    if best is None:
        found: Record = {"chosen": None, "finalists": finalists, "reason": _why_none(sweep, finalists)}
        return save_directions(folder, sweep.facts["method"], []) | found
    direction, strength = sweep.by_name[best["direction"]], best["strength"]
    edit, words = (
        replace(plan.operation.edit(direction, strength), gate=gate),
        plan.operation.in_words(direction, strength),
    )
    made_for = {name: model.facts[name] for name in ("fingerprint", "layout", "dtype", "thinking", "sampling")}
    first = model.encoder(ctx).tokenizer.bos_token_id if model.facts["bos"] else None
    made_for |= {"system_prompt": bool(model.facts["system"]), "first_token": first}
    made_for["template"] = model.facts["chat_template"]
    edit.save(folder / EDIT_FILE, {"model": made_for}, signature(model.engine(ctx).model))
    chosen = best | {
        "signed_strength": plan.operation.signed(direction, strength),
        "edit": edit.identity,
        "words": words,
    }
    found = {"chosen": chosen, "finalists": finalists, "reason": None}
    return save_directions(folder, sweep.facts["method"], [direction]) | found
