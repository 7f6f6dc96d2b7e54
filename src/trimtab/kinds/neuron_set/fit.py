"""Find the fewest neurons that carry a persona prompt's effect, and test them against random ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Bool

from trimtab.core.artifact import Artifact
from trimtab.core.edit import Direction
from trimtab.core.example import Case, Prompt
from trimtab.core.files import Record
from trimtab.core.hashing import Hashed
from trimtab.display.figures import interval
from trimtab.kinds.neuron_set.spec import NeuronSet
from trimtab.model.tokens import Encoder, Tokens
from trimtab.stages.arrays import Arrays, keep
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.directions import Directions, save_directions
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit, SelectSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import mean_interval, placebo_p
from trimtab.stats.scores import SCORES_FILE, table_of
from trimtab.stats.verdict import Criterion, above_zero, beats, judged, nothing_qualifies

Sets = Bool[np.ndarray, "sets blocks neurons"]

_LOOKED_AT, _STEPS, _PRUNED = 2, 8, 24


def _before_opening(encoder: Encoder, prompts: Sequence[Prompt], opening: str) -> tuple[list[Tokens], int]:
    """Each prompt's tokens up to where the opening would begin, and the opening's first token."""
    opened = [encoder.opening(prompt, opening) for prompt in prompts]
    return [tokens.without_last() for tokens in opened], opened[0].reply[0]


# TODO(redesign) @stage(Arrays, version=0, cache=True)
def last_neurons(ctx: StageContext, folder: Path, model: Model, prompts: Hashed[Prompt], opening: str) -> Record:
    from trimtab.backends.exact.patching import neuron_values

    engine = model.engine(ctx)
    sequences, token = _before_opening(engine.encoder, prompts.items, opening)
    found = neuron_values(engine, sequences, token)
    return keep(folder, **dict(zip(("values", "slopes", "leads"), found, strict=True)))


# TODO(redesign) @stage(Arrays, version=0, cache=True)
def patched(
    ctx: StageContext, folder: Path, model: Model, prompts: Hashed[Prompt], opening: str, sets: Sets, values: np.ndarray
) -> Record:
    from trimtab.backends.exact.patching import patched_leads

    engine = model.engine(ctx)
    sequences, token = _before_opening(engine.encoder, prompts.items, opening)
    return keep(folder, leads=patched_leads(engine, sequences, token, sets, values))


def prompts_tried(spec: NeuronSet, cases: Sequence[Case]) -> tuple[list[Prompt], list[Prompt]]:
    """The first cases' prompts as they are, and with the persona."""
    plain = [case.prompt for case in cases[: _LOOKED_AT * spec.examples]]
    return plain, [prompt.told(spec.persona, spec.where) for prompt in plain]


@dataclass(frozen=True)
class _Runs:
    """Prompts whose reply opens as asked under the persona, and not without it. Sides are plain, then persona."""

    cached_model: CachedModel
    spec: NeuronSet
    cases: list[Case]
    values: list[np.ndarray]
    slopes: list[np.ndarray]
    looked_at: int

    @classmethod
    def of(cls, cached_model: CachedModel, spec: NeuronSet, cases: Sequence[Case]) -> "_Runs":
        sides = prompts_tried(spec, cases)
        runs = [last_neurons(cached_model.ctx, cached_model.model, Hashed(prompts), spec.opening) for prompts in sides]
        kept = np.flatnonzero((runs[0]["leads"] <= 0) & (runs[1]["leads"] > 0))[: spec.examples]
        values, slopes = ([run[name][kept] for run in runs] for name in ("values", "slopes"))
        return cls(cached_model, spec, [cases[i] for i in kept], values, slopes, len(sides[0]))

    def _opens(self, prompts: list[Prompt], sets: Sets, values: np.ndarray) -> np.ndarray:
        return (
            patched(self.cached_model.ctx, self.cached_model.model, Hashed(prompts), self.spec.opening, sets, values)[
                "leads"
            ]
            > 0
        )

    def copied(self, sets: Sets) -> Bool[np.ndarray, "sets prompts"]:
        """Whether the plain run flips, with the persona run's values."""
        return self._opens([case.prompt for case in self.cases], sets, self.values[1])

    def zeroed(self, sets: Sets) -> Bool[np.ndarray, "sets prompts"]:
        """Whether the persona run flips back."""
        prompts = [case.prompt.told(self.spec.persona, self.spec.where) for case in self.cases]
        return ~self._opens(prompts, sets, np.zeros_like(self.values[1]))


def _fewest(runs: _Runs, ranks: np.ndarray, curve: dict[int, float]) -> np.ndarray | None:
    """The shortest start of the ranking that flips enough, less any neuron that it can then do without."""

    def least(sizes: np.ndarray) -> int | None:
        curve.update(zip(sizes.tolist(), runs.copied(ranks < sizes[:, None, None]).mean(axis=1).tolist(), strict=True))
        return next((size for size in sorted(curve) if curve[size] >= runs.spec.flips), None)

    if (size := least(np.unique((2 ** np.arange(ranks.size.bit_length() + 1)).clip(max=ranks.size)))) is None:
        return None
    chosen = ranks < least(np.unique(np.linspace(size / 2, size, _STEPS).round().astype(int).clip(min=1)))
    for rank in reversed(range(count if (count := int(chosen.sum())) <= _PRUNED else 0)):
        without = chosen & (ranks != rank)
        chosen = without if runs.copied(without[None]).mean() >= runs.spec.flips else chosen
    return chosen


# TODO(redesign) @stage(Directions, version=0)
def neuron_set(ctx: StageContext, folder: Path, model: Model, select: SelectSplit, spec: NeuronSet) -> Record:
    """Neurons are ranked by their change times their slope, which is the mean of its values in the two runs."""
    runs, curve = _Runs.of(CachedModel(ctx, model), spec, select.cases(1)), dict[int, float]()
    found: Record = {"prompts": len(runs.cases), "looked_at": runs.looked_at, "size": None, "flips": spec.flips}
    if len(runs.cases) < 2:
        reason = f"The persona made {len(runs.cases)} of {runs.looked_at} select replies open with “{spec.opening}”."
        return save_directions(folder, "a set of neurons", []) | found | {"reason": reason, "curve": []}
    change = runs.values[1] - runs.values[0]
    credit = (change * (runs.slopes[0] + runs.slopes[1]) / 2).mean(axis=0)
    ranks = np.argsort(np.argsort(-credit, axis=None, kind="stable")).reshape(credit.shape)
    chosen, directions = _fewest(runs, ranks, curve), []
    found |= {"curve": sorted(curve.items()), "neurons": ranks.size}
    if chosen is None:
        found["reason"] = (
            f"No set of neurons flipped {spec.flips:.0%} of the prompts. The best flipped {max(curve.values()):.0%}."
        )
    else:
        keep(folder, members=chosen)
        members = sorted(np.argwhere(chosen).tolist(), key=lambda member: ranks[tuple(member)])
        rows, layers = (change.mean(axis=0) * chosen).astype(np.float32), tuple(range(model.depth))
        directions = [Direction(members[0][0], "neurons", rows, 1, site="neurons", layers=layers)]
        found |= {"size": len(members), "members": members[:200], "by_block": chosen.sum(axis=1).tolist()}
    return save_directions(folder, "a set of neurons", directions) | found


def _gates(name: str, told: str, flips: np.ndarray, groups: list[str]) -> Iterator[Criterion]:
    """The first row is the chosen set's."""
    share = mean_interval(flips[0].astype(float), groups, (0, 1))
    yield Criterion(name, above_zero(share), f"{told} {interval(share, True)} of {len(groups)} held-out prompts.")
    rivals = f"random sets, which flip {flips[1:].mean():.0%} on average"
    yield beats(f"{name} at random", placebo_p(share.value, flips[1:].mean(axis=1)), len(flips) - 1, rivals)


# TODO(redesign) @stage(Artifact, version=0)
def neuron_set_verdict(
    ctx: StageContext, folder: Path, model: Model, chosen: Directions, heldout: HeldoutSplit, spec: NeuronSet, seed: int
) -> Record:
    headline: Record = {"size": chosen.facts["size"], "copied": None, "zeroed": None}
    if not chosen.facts["size"]:
        return nothing_qualifies(chosen.facts["reason"]) | {"headline": headline}
    if not (runs := _Runs.of(CachedModel(ctx, model), spec, heldout.cases(1))).cases:
        return judged([], 0, ()) | {"headline": headline, "remarks": []}
    generator, groups = np.random.default_rng(seed), [case.group for case in runs.cases]
    sets = np.stack([chosen["members"], *(generator.permuted(chosen["members"], axis=1) for _ in range(spec.random))])
    flips = {"copied": runs.copied(sets), "zeroed": runs.zeroed(sets)}
    table_of(
        ("heldout", case.id, case.group, f"random {number}" if number else "set", metric, 0, float(flip))
        for metric, arms in flips.items()
        for number, arm in enumerate(arms)
        for case, flip in zip(runs.cases, arm, strict=True)
    ).write_parquet(folder / SCORES_FILE)
    gates = [
        *_gates("Copied", "With the persona run's values, the plain run flips on", flips["copied"], groups),
        *_gates("Zeroed", "With the set at zero, the persona run flips back on", flips["zeroed"], groups),
    ]
    headline |= {name: mean_interval(arms[0].astype(float), groups, (0, 1)) for name, arms in flips.items()}
    result = judged(gates, len(set(groups)), [gate.name for gate in gates])
    return result | {
        "headline": headline,
        "figure": headline["copied"].value,
        "remarks": [],
        "lead": next(iter(chosen.by_name)),
    }
