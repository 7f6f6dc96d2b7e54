"""The default search against the full grid: every layer at five strengths, on the select split of the bundled studies.

Its quality is its best effect within the budget over the grid's. Its time is from cached directions to a shortlist
measured in full, with nothing else cached. The usual loop costs the same for every candidate, so it is timed on a few.
"""

import argparse
import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import usual
import yaml
from measuring import SMALL, measure

from trimtab.assets.reporting import run_of
from trimtab.core.edit import Direction
from trimtab.graph.runner import Run
from trimtab.kinds.steer.sweep import Searching, Sweep, sweep
from trimtab.kinds.steer.trial import SelectTrial
from trimtab.model.loading import load_weights
from trimtab.resources.home import Home
from trimtab.resources.run_resources import RunResources
from trimtab.stages.cached_model import CachedModel
from trimtab.study.loading import bundled_studies, study_file

BUDGETS, STRENGTHS, SAMPLED = (0.1, 0.25, 0.5), (0.05, 0.1, 0.2, 0.4, 0.8), 2


def best(found: Sweep, budget: float) -> float:
    return max(point.effect for point in found.points if point.within(budget))


def usual_seconds(run: Run, trial: SelectTrial, grid: Sweep) -> float:
    model = load_weights(trial.cached_model.model.source(run.ctx)).requires_grad_(False)
    encoder = trial.cached_model.model.encoder(run.ctx)
    neutral = [encoder.encode(prompt).answered(reply.tokens) for prompt, reply in trial.neutral_exchanges]
    # Only as far as the token where the replies part, which is all that the score needs.
    pairs = [[encoder.encode(c.prompt, reply) for reply in vars(c.pairs[0]).values()] for c in trial.cases]
    forks = [
        replace(own, ids=own.ids[: own.first_difference(other) + 1])
        for pair in pairs
        for own, other in (pair, pair[::-1])
    ]
    original = usual.distributions(model, neutral, usual.unedited)

    def one(direction: Direction) -> tuple[float, float]:
        hooks = usual.adding(model, direction.layer, direction.unit)
        return usual.mean_logprob(model, forks, hooks), usual.mean_kl(model, original, neutral, hooks)

    return len(grid.points) * min(measure(partial(one, point.direction)).seconds for point in grid.points[:SAMPLED])


def cases(home: Home, name: str, model_id: str) -> list[tuple[float, float]]:
    path = bundled_studies()[name]
    run = run_of(study_file(path, yaml.safe_load(path.read_text()) | {"model": model_id}), RunResources.at(home))
    made: Any = run.build_all("directions", "select_split", "neutral_select")
    model, select, neutral = made["model"], made["select_split"], made["neutral_select"]
    plan, found = run.value(run.graph.assets["sweep"].make.arguments["plan"]), []
    inputs = (run.ctx, model, made["directions"], select, neutral, plan)
    every = Searching("grid", list(range(model.depth + 1)), STRENGTHS, max(BUDGETS), 3, 0, 0)
    grid = sweep(*inputs, every)
    model.engine(run.ctx)
    slow = usual_seconds(run, SelectTrial(CachedModel(run.ctx, model), select, neutral, plan), grid)
    for budget in BUDGETS:
        with run.ctx.uncached():
            fast = measure(partial(sweep, *inputs, replace(every, search="guided", strengths=None, budget=budget)))
            found.append((best(fast.result, budget) / best(grid, budget), slow / fast.seconds))
        print(
            f"{model_id} {name:9} {budget:4}: {found[-1][0]:.0%} of the grid's effect in {fast}, against {slow:.0f} s"
        )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--home", type=Path, default=Path("build/bench"), help="keeps the grids for the next run")
    parser.add_argument("--models", nargs="+", default=[SMALL, SMALL.replace("135M", "360M")])
    options = parser.parse_args()
    options.home.mkdir(parents=True, exist_ok=True)
    home = Home(options.home.resolve())
    shares, ratios = zip(
        *(case for m in options.models for s in ("refusal", "sentiment") for case in cases(home, s, m)), strict=True
    )
    print(
        f"Median effect {statistics.median(shares):.0%}; {sum(s >= 0.85 for s in shares)} of {len(shares)} reach 85%."
    )
    print(f"Median {statistics.median(ratios):.1f} times faster than the usual loop, and at least {min(ratios):.1f}.")


if __name__ == "__main__":
    main()
