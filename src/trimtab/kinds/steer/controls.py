"""Build the placebos: random directions that get the same search on the select split as the real one had.

Each placebo starts as a pool of random directions, as many as the real search tried, and is the best of its pool.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from trimtab.core.artifact import Artifact
from trimtab.core.edit import Direction, Edit
from trimtab.core.result import Result
from trimtab.evaluate.arms import KL_MATCHED, PLACEBO, ArmRole
from trimtab.kinds.steer.plan import Plan
from trimtab.kinds.steer.selection import Choice
from trimtab.kinds.steer.sweep import Sweep
from trimtab.kinds.steer.trial import SelectTrial
from trimtab.methods.placebos import random_like
from trimtab.methods.search import Candidate, rescaled
from trimtab.stages.activations import Activations
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.directions import Directions
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

Pool = list[Candidate]


class PlacebosResult(Result):
    arms: dict[ArmRole, dict[str, str]]
    """The file of each arm's edit, by the arm's role and then its name."""
    search: str | None
    """How the placebos were searched, in words."""
    seed: int | None = None


class Placebos(Artifact):
    """The placebos' edits. There are none where no edit was chosen."""

    result: PlacebosResult

    def edits(self, role: ArmRole) -> dict[str, Edit]:
        """The edits that have this role, by the name of their arm."""
        files = self.result.arms.get(role, {})
        return {arm: Edit.load(self.folder / file) for arm, file in files.items()}

    def as_tested(self) -> None:
        """Placebos are controls, so the held-out log does not count them."""
        return


def _best_of_each(pools: list[Pool], scores: np.ndarray, keep: int) -> list[Pool]:
    """Each pool's `keep` candidates with the highest scores, the best first."""
    by_pool = np.nan_to_num(scores.reshape(len(pools), -1), nan=-np.inf)
    ranks = np.argsort(-by_pool, axis=1, kind="stable")
    return [[pool[index] for index in order[:keep]] for pool, order in zip(pools, ranks, strict=True)]


def _joined(pools: list[Pool]) -> Pool:
    return [candidate for pool in pools for candidate in pool]


def _search_in_words(rounds: Sequence[str], pool_size: int, of_heads: bool) -> str:
    one, many = ("choice of heads", "choices of heads") if of_heads else ("direction", "directions")
    if not rounds:
        return f"Each placebo is one random {one}, since one real one was tried."
    return f"Each placebo is the best of {pool_size} random {many}: {', and '.join(rounds)}."


def _winners(trial: SelectTrial, pools: list[Pool], finalists: int) -> tuple[list[Candidate], list[str]]:
    """Each pool's winner, the best first, and words for each round of the search."""
    rounds = []
    estimates = trial.first_order(_joined(pools)) if len(pools[0]) > finalists else None
    if estimates is not None:
        pools = _best_of_each(pools, estimates, finalists)
        rounds.append(f"a backward pass over {len(trial.cases)} select prompts kept the best {finalists}")
    prompts = trial.plan.sizes.race_prompts
    if len(pools[0]) > 1:
        rounds.append(f"a race by the behaviour scorer on {min(prompts, len(trial.cases))} select prompts picked one")
    gains = np.nan_to_num(trial.behaviour(_joined(pools), prompts), nan=-np.inf).reshape(len(pools), -1)
    winners = _joined(_best_of_each(pools, gains, 1))
    (best_first,) = _best_of_each([winners], gains.max(axis=1), len(winners))
    return best_first, rounds


def _matched_to(target_kl: float, trial: SelectTrial, candidates: list[Candidate]) -> list[Candidate]:
    """The candidates at the strengths that give the target KL: first by a rough measure, and then by the full one."""
    if not candidates:
        return []
    for measure in (trial.quick_kl, trial.kl):
        kls = measure(candidates).tolist()
        candidates = [
            (direction, rescaled((direction, strength), kl, target_kl, trial.operation))
            for (direction, strength), kl in zip(candidates, kls, strict=True)
        ]
    return candidates


def _random_directions(
    real: Direction, activations: Activations, directions: Directions, count: int, seed: int
) -> list[Direction]:
    if real.site == "heads":
        return directions.heads.random_like(real, count, seed)
    position = real.position if real.position in activations.positions else activations.positions[-1]
    return random_like(real, lambda layer: activations.contrast(layer, position), count, seed)


@stage(Placebos, role="fit")
def placebos(
    ctx: StageContext,
    folder: Path,
    model: Model,
    activations: Activations,
    directions: Directions,
    sweep: Sweep,
    choice: Choice,
    select: SelectSplit,
    neutral: SelectSplit,
    plan: Plan,
    count: int,
    kl_matched: int,
    seed: int,
) -> PlacebosResult:
    """Make `count` placebos at the edit's strength, and rescale the best `kl_matched` of them to the edit's KL."""
    chosen = choice.chosen
    if chosen is None:
        return PlacebosResult(arms={}, search=None)
    trial = SelectTrial(CachedModel(ctx, model), select, neutral, plan)
    pool_size = sweep.result.directions_tried
    randoms = _random_directions(choice.direction, activations, directions, count * pool_size, seed)
    candidates = [(direction, chosen.strength) for direction in randoms]
    pools = [candidates[start : start + pool_size] for start in range(0, len(candidates), pool_size)]
    real_finalists = len({finalist.direction for finalist in choice.result.finalists})
    winners, rounds = _winners(trial, pools, real_finalists)
    matched = _matched_to(chosen.kl, trial, winners[:kl_matched])
    gate = choice.edit.gate

    def saved(role: ArmRole, stem: str, own: list[Candidate]) -> dict[str, str]:
        files = {}
        for number, (direction, strength) in enumerate(own, 1):
            file = f"{stem}-{number}.safetensors"
            replace(plan.operation.edit(direction, strength), gate=gate).save(folder / file)
            files[f"{role} {number}"] = file
        return files

    return PlacebosResult(
        arms={PLACEBO: saved(PLACEBO, "placebo", winners), KL_MATCHED: saved(KL_MATCHED, "matched", matched)},
        search=_search_in_words(rounds, pool_size, of_heads=choice.direction.site == "heads"),
        seed=seed,
    )
