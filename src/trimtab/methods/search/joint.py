"""Search an ablation's direction and its share at each layer together, for behaviour and KL at once."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from trimtab.core.edit import Direction, EditSite, Site
from trimtab.methods.search.base import SEARCHES, Candidate, Point, Space, Trial, aimed

_TRIALS_AT_ONCE = 8


def _suggested_direction(directions: Sequence[Direction], optuna_trial: Any) -> Direction:
    """A direction that may lie between those of two layers."""
    positions = list(dict.fromkeys(one.position for one in directions))
    position = optuna_trial.suggest_categorical("position", positions)
    by_layer = [one for one in directions if one.position == position]
    index = optuna_trial.suggest_float("direction", 0, 1) * (len(by_layer) - 1)
    below, above = by_layer[math.floor(index)], by_layer[math.ceil(index)]
    weight = index % 1
    return replace(by_layer[round(index)], vector=(1 - weight) * below.unit + weight * above.unit)


def _suggested_shares(site: Site, depth: int, optuna_trial: Any) -> Iterator[EditSite]:
    """The share to ablate in each block. It peaks at one block, falls linearly on both sides, and is zero beyond."""
    peak = optuna_trial.suggest_float(f"{site} peak", 0, depth - 1)
    height = optuna_trial.suggest_float(f"{site} height", 0, 1.5)
    reach = optuna_trial.suggest_float(f"{site} reach", 1, depth)
    floor = optuna_trial.suggest_float(f"{site} floor", 0, 1)
    for layer in range(depth):
        distance = abs(layer - peak) / reach
        if distance <= 1:
            yield EditSite(layer, site, round(height * (1 - distance * (1 - floor)), 4))


def _suggested_candidate(directions: Sequence[Direction], depth: int, optuna_trial: Any) -> Candidate:
    attention = list(_suggested_shares("attention", depth, optuna_trial))
    mlp = list(_suggested_shares("mlp", depth, optuna_trial))
    direction = _suggested_direction(directions, optuna_trial)
    return replace(direction, position=f"trial-{optuna_trial.number}", profile=(*attention, *mlp)), 1.0


def _held_to_the_budget(trial: Trial, space: Space, candidates: Sequence[Candidate]) -> list[Point]:
    """Measure the candidates. Each one that is over the KL budget is scaled down and measured again.

    Otherwise the sampler would spend its trials on edits that wreck the model, since those have the largest effects.
    """
    points = trial.measure(candidates)
    over_budget = [point for point in points if not point.kl <= space.budget]
    if not over_budget:
        return points
    milder = aimed(trial, space, [point.candidate for point in over_budget], [point.kl for point in over_budget])
    measured_again = {point.direction: point for point in trial.measure(milder)}
    return [measured_again.get(point.direction, point) for point in points]


def _objectives(point: Point, budget: float) -> list[float]:
    """The effect to maximize and the KL to minimize."""
    # KL that is well within the budget is as good as none, which keeps trials where they can be chosen.
    values = [point.effect, max(point.kl, budget / 2)]
    return values if all(map(math.isfinite, values)) else [-math.inf, math.inf]


@SEARCHES.register("joint")
class Joint:
    """Let Optuna vary an ablation's direction and its share in each block.

    The sampler is seeded and each measure is cached, so a rerun passes through the finished trials at no cost.
    """

    def explore(self, trial: Trial, space: Space) -> list[Point]:
        return []

    def refine(self, trial: Trial, space: Space, explored: Sequence[Point]) -> list[Point]:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(n_startup_trials=2 * _TRIALS_AT_ONCE, seed=space.seed)
        study = optuna.create_study(directions=["maximize", "minimize"], sampler=sampler)
        points: list[Point] = []
        while len(points) < space.trials:
            batch = [study.ask() for _ in range(min(_TRIALS_AT_ONCE, space.trials - len(points)))]
            candidates = [_suggested_candidate(space.directions, trial.operation.depth, one) for one in batch]
            for optuna_trial, point in zip(batch, _held_to_the_budget(trial, space, candidates), strict=True):
                points.append(point)
                study.tell(optuna_trial, _objectives(point, space.budget))
        return points
