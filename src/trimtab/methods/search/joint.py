"""Search an ablation's direction and its share at each layer together, for behaviour and KL at once."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from trimtab.core.edit import Direction, EditSite, Site
from trimtab.methods.search.base import SEARCHES, Candidate, Point, Space, Trial, aimed

_AT_ONCE = 8


def _between(directions: Sequence[Direction], asked: Any) -> Direction:
    """A direction that may lie between those of two layers."""
    position = asked.suggest_categorical("position", list(dict.fromkeys(one.position for one in directions)))
    own = [one for one in directions if one.position == position]
    index = asked.suggest_float("direction", 0, 1) * (len(own) - 1)
    below, above, part = own[math.floor(index)], own[math.ceil(index)], index % 1
    return replace(own[round(index)], vector=(1 - part) * below.unit + part * above.unit)


def _tent(site: Site, depth: int, asked: Any) -> Iterator[EditSite]:
    """The share is highest at one block, falls in a line on both sides, and is zero beyond."""
    peak, height = asked.suggest_float(f"{site} peak", 0, depth - 1), asked.suggest_float(f"{site} height", 0, 1.5)
    reach, floor = asked.suggest_float(f"{site} reach", 1, depth), asked.suggest_float(f"{site} floor", 0, 1)
    for layer in range(depth):
        if (distance := abs(layer - peak) / reach) <= 1:
            yield EditSite(layer, site, round(height * (1 - distance * (1 - floor)), 4))


def _held_to_the_budget(trial: Trial, space: Space, candidates: Sequence[Candidate]) -> list[Point]:
    """Otherwise the sampler spends its trials on edits that wreck the model, since those have the largest effects."""
    points = trial.measure(candidates)
    if not (over := [point for point in points if not point.kl <= space.budget]):
        return points
    milder = aimed(trial, space, [(one.direction, one.strength) for one in over], [one.kl for one in over])
    again = {point.direction: point for point in trial.measure(milder)}
    return [again.get(point.direction, point) for point in points]


@SEARCHES.register("joint")
class Joint:
    """The sampler is seeded and each measure is cached, so a rerun passes through the finished trials at no cost."""

    def explore(self, trial: Trial, space: Space) -> list[Point]:
        return []

    def refine(self, trial: Trial, space: Space, explored: Sequence[Point]) -> list[Point]:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(n_startup_trials=2 * _AT_ONCE, seed=space.seed)
        study, depth = optuna.create_study(directions=["maximize", "minimize"], sampler=sampler), trial.operation.depth
        points: list[Point] = []
        while count := min(_AT_ONCE, space.trials - len(points)):
            batch, candidates = [study.ask() for _ in range(count)], []
            for asked in batch:
                profile = (*_tent("attention", depth, asked), *_tent("mlp", depth, asked))
                direction = _between(space.directions, asked)
                candidates.append((replace(direction, position=f"trial-{asked.number}", profile=profile), 1.0))
            for asked, point in zip(batch, _held_to_the_budget(trial, space, candidates), strict=True):
                points.append(point)
                # KL that is well within the budget is as good as none, which keeps trials where they can be chosen.
                values = [point.effect, max(point.kl, space.budget / 2)]
                study.tell(asked, values if all(map(math.isfinite, values)) else [-math.inf, math.inf])
        return points
