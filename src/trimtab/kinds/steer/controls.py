"""Build the placebos: random directions that get the same search on the select split as the real one had.

Each placebo starts as a pool of random directions, as many as the real search tried, and is the best of its pool.
Every direction is scaled by its KL, as the real ones were, so a placebo does as much damage as the edit was allowed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from trimtab.core.artifact import Artifact
from trimtab.core.edit import Direction, Edit, Gate
from trimtab.core.result import Result
from trimtab.evaluate.arms import PLACEBO, RESCALED, UNTRAINED, ArmRole
from trimtab.kinds.steer.plan import Plan
from trimtab.kinds.steer.selection import Choice, Finalist
from trimtab.kinds.steer.sweep import Sweep, SweepResult
from trimtab.kinds.steer.trial import SelectTrial
from trimtab.methods.operations import Operation
from trimtab.methods.placebos import random_like
from trimtab.methods.search import SHARE_OF_THE_BUDGET, Candidate, rescaled
from trimtab.stages.activations import Activations
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.directions import Directions
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

Pool = list[Candidate]

_CLOSE_ENOUGH = 0.1
"""The share of its target by which a placebo's KL may miss it."""
_MOST_CORRECTIONS = 3
_MOST_OF_THE_BUDGET = 0.7
"""If the edit spends less than this share of the KL budget, placebos are also tried at the budget."""
LEAST_KL = 1e-6
"""The target for placebos when the edit itself has no measurable KL."""


class PlacebosResult(Result):
    arms: dict[ArmRole, dict[str, str]]
    """The file of each arm's edit, by the arm's role and then its name."""
    search: str | None
    """How the placebos were searched, in words."""
    seed: int | None = None


class Placebos(Artifact):
    """The placebos' edits. There are none where no edit was chosen."""

    result: PlacebosResult

    @property
    def edits(self) -> dict[str, Edit]:
        """The edits by the name of their arm, with the best on the select split first."""
        edits = self.of_role(PLACEBO)
        return {arm: edits[arm] for arm in sorted(edits, key=lambda arm: int(arm.rpartition(" ")[2]))}

    @property
    def other_roles(self) -> list[ArmRole]:
        """The roles of the arms that are no placebos. Only a learned edit has any."""
        return [role for role in (UNTRAINED, RESCALED) if role in self.result.arms]

    def of_role(self, role: ArmRole) -> dict[str, Edit]:
        return {arm: Edit.load(self.folder / file) for arm, file in self.result.arms.get(role, {}).items()}

    def as_tested(self) -> None:
        """Placebos are controls, so the held-out log does not count them."""
        return


def _best(pool: Pool, scores: np.ndarray, keep: int) -> Pool:
    """The `keep` candidates with the highest scores, the best first."""
    order = np.argsort(-np.nan_to_num(scores, nan=-np.inf), kind="stable")
    return [pool[index] for index in order[:keep]]


def _pools_of(candidates: Pool, size: int) -> list[Pool]:
    return [candidates[start : start + size] for start in range(0, len(candidates), size)]


def _joined(pools: list[Pool]) -> Pool:
    return [candidate for pool in pools for candidate in pool]


def _search_in_words(rounds: Sequence[str], pool_size: int, of_heads: bool) -> str:
    one, many = ("choice of heads", "choices of heads") if of_heads else ("direction", "directions")
    if pool_size == 1:
        return f"Each placebo is one random {one}, since one real one was tried."
    return f"Each placebo is the best of {pool_size} random {many}: {', and '.join(rounds)}."


def _strength_in_words(targets: Sequence[float], operation: Operation) -> str:
    spent = "the edit's KL" if len(targets) == 1 else "the edit's KL or the whole budget, whichever did better"
    limit = " One that does less damage than that is ablated in full." if operation.kind == "ablate" else ""
    return f"Each is scaled to spend {spent}.{limit}"


def _targets(edit_kl: float, sweep: SweepResult) -> list[float]:
    """The KLs that a placebo may spend: the edit's, and the whole budget too if the search left much of it."""
    own = max(edit_kl, LEAST_KL)
    if sweep.strengths_are_fixed or own >= _MOST_OF_THE_BUDGET * sweep.budget:
        return [own]
    return [own, SHARE_OF_THE_BUDGET * sweep.budget]


def _scaled(trial: SelectTrial, candidates: Pool, kls: np.ndarray, targets: Sequence[float]) -> Pool:
    """Each candidate at the strength that should spend its target KL, given its KL now."""
    return [
        (candidate[0], rescaled(candidate, float(kl), target, trial.operation))
        for candidate, kl, target in zip(candidates, kls, targets, strict=True)
    ]


def matched(
    trial: SelectTrial, candidates: Pool, targets: Sequence[float], measure: Callable[[Pool], np.ndarray]
) -> Pool:
    """The candidates at strengths that spend their targets. KL is only roughly a square, so misses are corrected."""
    current = list(candidates)
    waiting = list(range(len(current)))
    for _ in range(_MOST_CORRECTIONS):
        own, own_targets = [current[index] for index in waiting], [targets[index] for index in waiting]
        kls = measure(own)
        corrected = _scaled(trial, own, kls, own_targets)
        missed = []
        for index, candidate, kl in zip(waiting, corrected, kls, strict=True):
            can_move = candidate[1] != current[index][1]  # An ablation can remove no more than all of a direction.
            if can_move and not abs(kl / targets[index] - 1) <= _CLOSE_ENOUGH:
                missed.append(index)
            current[index] = candidate
        waiting = missed
        if not waiting:
            break
    return current


def _near_target(trial: SelectTrial, pools: list[Pool], target: float) -> list[Pool]:
    """Each candidate at about the target KL, from one rough measure."""
    everyone = _joined(pools)
    scaled = iter(_scaled(trial, everyone, trial.quick_kl(everyone, rough=True), [target] * len(everyone)))
    return [[next(scaled) for _ in pool] for pool in pools]


def _estimates(trial: SelectTrial, pools: list[Pool]) -> list[np.ndarray] | None:
    """For each pool, its candidates' gains as one backward pass predicts them. None if there is no such pass."""
    gains = trial.first_order(_joined(pools))
    return None if gains is None else np.split(gains, np.cumsum([len(pool) for pool in pools])[:-1])


def _contenders(pool: Pool, gains: np.ndarray, finalists: int) -> Pool:
    """The candidates that can be among the best at any strengths. A strength scales a gain and keeps its sign."""
    gaining = [candidate for candidate, gain in zip(pool, gains, strict=True) if gain > 0]
    return gaining if len(gaining) >= finalists else pool


def _shortlisted(trial: SelectTrial, pools: list[Pool], finalists: int, target: float) -> tuple[list[Pool], list[str]]:
    """Each pool at about the target KL, cut to its best by a backward pass if there is one, and words for that."""
    unscaled_gains = _estimates(trial, pools) if len(pools[0]) > finalists else None
    if unscaled_gains is None:
        return _near_target(trial, pools, target), []
    pools = [_contenders(pool, gains, finalists) for pool, gains in zip(pools, unscaled_gains, strict=True)]
    pools = _near_target(trial, pools, target)
    scaled_gains = _estimates(trial, pools)
    assert scaled_gains is not None
    words = f"a backward pass over {len(trial.cases)} select prompts kept the best {finalists}"
    return [_best(pool, gains, finalists) for pool, gains in zip(pools, scaled_gains, strict=True)], [words]


def winners(trial: SelectTrial, pools: list[Pool], targets: Sequence[float]) -> Pool:
    """Race each pool's directions at each target KL. This gives each pool's winner, the best first."""
    racers = [candidate for candidate in _joined(pools) for _ in targets]
    racers_targets = list(targets) * (len(racers) // len(targets))
    racers = matched(trial, racers, racers_targets, partial(trial.quick_kl, rough=True))
    gains = trial.behaviour(racers, trial.plan.sizes.race_prompts)
    by_pool = np.nan_to_num(gains, nan=-np.inf).reshape(len(pools), -1)
    best_pool_first = np.argsort(-by_pool.max(axis=1), kind="stable")
    best = [pool * by_pool.shape[1] + by_pool[pool].argmax() for pool in best_pool_first]
    return matched(trial, [racers[index] for index in best], [racers_targets[index] for index in best], trial.kl)


def random_directions(
    real: Direction, activations: Activations, directions: Directions, count: int, seed: int
) -> list[Direction]:
    if real.site == "heads":
        return directions.heads.random_like(real, count, seed)
    position = real.position if real.position in activations.positions else activations.positions[-1]
    return random_like(real, lambda layer: activations.contrast(layer, position), count, seed)


def searched_placebos(
    trial: SelectTrial,
    activations: Activations,
    directions: Directions,
    sweep: Sweep,
    real: Finalist,
    finalists: Sequence[Finalist],
    count: int,
    seed: int,
) -> tuple[Pool, str]:
    """Random directions that got the search that the `real` finalist won, the best first, and that search in words."""
    direction, pool_size = sweep.by_name[real.direction], sweep.result.directions_tried
    randoms = random_directions(direction, activations, directions, count * pool_size, seed)
    pools = _pools_of([(random, real.strength) for random in randoms], pool_size)
    targets = _targets(real.kl or 0, sweep.result)
    pools, rounds = _shortlisted(trial, pools, len({finalist.direction for finalist in finalists}), targets[0])
    if len(pools[0]) > 1:
        race_prompts = min(trial.plan.sizes.race_prompts, len(trial.cases))
        rounds.append(f"a race by the behaviour scorer on {race_prompts} select prompts picked one")
    search = _search_in_words(rounds, pool_size, direction.site == "heads")
    return winners(trial, pools, targets), f"{search} {_strength_in_words(targets, trial.operation)}"


def numbered(placebos: Pool) -> dict[str, Candidate]:
    """The placebos by the names of their arms."""
    return {f"{PLACEBO} {number}": placebo for number, placebo in enumerate(placebos, 1)}


def save_arms(
    folder: Path, arms: Mapping[ArmRole, Mapping[str, Candidate]], operation: Operation, gate: Gate | None
) -> dict[ArmRole, dict[str, str]]:
    """Write each arm's edit, with the real edit's gate, and give the names of the files."""
    files: dict[ArmRole, dict[str, str]] = {role: {} for role in arms}
    for role, candidates in arms.items():
        for number, (arm, candidate) in enumerate(candidates.items(), 1):
            files[role][arm] = f"{role}-{number}.safetensors"
            replace(operation.edit(*candidate), gate=gate).save(folder / files[role][arm])
    return files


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
    seed: int,
) -> PlacebosResult:
    """Make `count` placebos, each with as many directions to choose from as the edit had, and the same KL budget."""
    chosen = choice.chosen
    if chosen is None:
        return PlacebosResult(arms={}, search=None)
    trial = SelectTrial(CachedModel(ctx, model), select, neutral, plan)
    finalists = choice.result.finalists
    best, search = searched_placebos(trial, activations, directions, sweep, chosen, finalists, count, seed)
    files = save_arms(folder, {PLACEBO: numbered(best)}, plan.operation, choice.edit.gate)
    return PlacebosResult(arms=files, search=search, seed=seed)
