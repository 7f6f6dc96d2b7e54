"""Build the placebos, on the select split, by the search that the real direction had."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from trimtab.core.artifact import Artifact
from trimtab.core.edit import Edit
from trimtab.core.files import Record
from trimtab.kinds.steer.plan import Plan
from trimtab.kinds.steer.selection import Choice, Sweep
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

PLACEBO, KL_MATCHED = "placebo", "KL-matched placebo"


class Placebos(Artifact):
    def edits(self, kind: str) -> dict[str, Edit]:
        """By arm."""
        return {arm: Edit.load(self.folder / file) for arm, file in self.facts["arms"].get(kind, {}).items()}


def _best(pools: list[list[Candidate]], scores: np.ndarray, keep: int) -> list[list[Candidate]]:
    ranks = np.argsort(-np.nan_to_num(scores.reshape(len(pools), -1), nan=-np.inf), axis=1, kind="stable")
    return [[pool[i] for i in order[:keep]] for pool, order in zip(pools, ranks, strict=True)]


def _flat(pools: list[list[Candidate]]) -> list[Candidate]:
    return [candidate for pool in pools for candidate in pool]


def _searched(trial: SelectTrial, pools: list[list[Candidate]], finalists: int) -> tuple[list[Candidate], str]:
    """Each pool's winner, the best first, and the search in words."""
    size, rounds, prompts = len(pools[0]), [], trial.plan.sizes.race_prompts
    noun = "choice{} of heads" if pools[0][0][0].site == "heads" else "direction{}"
    if size > finalists and (estimates := trial.first_order(_flat(pools))) is not None:
        pools = _best(pools, estimates, finalists)
        rounds.append(f"a backward pass over {len(trial.cases)} select prompts kept the best {finalists}")
    if len(pools[0]) > 1:
        rounds.append(f"a race by the behaviour scorer on {min(prompts, len(trial.cases))} select prompts picked one")
    gains = np.nan_to_num(trial.behaviour(_flat(pools), prompts), nan=-np.inf).reshape(len(pools), -1)
    (winners,) = _best([_flat(_best(pools, gains, 1))], gains.max(axis=1), len(pools))
    if not rounds:
        return winners, f"Each placebo is one random {noun.format('')}, since one real one was tried."
    return winners, f"Each placebo is the best of {size} random {noun.format('s')}: {', and '.join(rounds)}."


# TODO(redesign) @stage(Placebos, version=0)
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
) -> Record:
    if (chosen := choice.chosen) is None:
        return {"arms": {}, "search": None}
    trial, operation = SelectTrial(CachedModel(ctx, model), select, neutral, plan), plan.operation
    real, tried = choice.direction, sweep.facts["directions_tried"]
    if real.site == "heads":
        randoms = directions.heads.random_like(real, count * tried, seed)
    else:
        position = real.position if real.position in activations.positions else activations.positions[-1]
        randoms = random_like(real, lambda layer: activations.contrast(layer, position), count * tried, seed)
    pools = [[(one, chosen["strength"]) for one in randoms[at : at + tried]] for at in range(0, len(randoms), tried)]
    confirmed = len({finalist["direction"] for finalist in choice.facts["finalists"]})
    winners, search = _searched(trial, pools, confirmed)
    matched = winners[:kl_matched]
    for measure in (trial.quick_kl, trial.kl) if matched else ():
        kls = measure(matched).tolist()
        matched = [(d, rescaled((d, s), kl, chosen["kl"], operation)) for (d, s), kl in zip(matched, kls, strict=True)]
    gate = choice.edit.gate
    arms: dict[str, dict[str, str]] = {PLACEBO: {}, KL_MATCHED: {}}
    for kind, prefix, candidates in ((PLACEBO, "placebo", winners), (KL_MATCHED, "matched", matched)):
        for number, candidate in enumerate(candidates, 1):
            arms[kind][f"{kind} {number}"] = file = f"{prefix}-{number}.safetensors"
            replace(operation.edit(*candidate), gate=gate).save(folder / file)
    return {"arms": arms, "search": search, "seed": seed}
