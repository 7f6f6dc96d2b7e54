"""Push every neuron of a block beside random directions, and catalogue what each brings out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from jaxtyping import Float

from trimtab.core.edit import ORIGINAL, Direction, Edit, Step, units_of
from trimtab.core.example import Prompt, Reply
from trimtab.core.files import Record
from trimtab.display.spreadsheet import write_csv
from trimtab.kinds.neurons.spec import Neurons
from trimtab.methods.clusters import clusters, coherent_words, words_in
from trimtab.methods.coherence import flaws
from trimtab.stages.activations import Activations
from trimtab.stages.architecture import neuron_writes
from trimtab.stages.arrays import keep
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.defaults import spaced_layers
from trimtab.stages.directions import Directions, save_directions
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

Units = Float[np.ndarray, "units width"]

_CATALOGUE = "neurons.csv"
_UNITS_AT_ONCE, _CALIBRATING, _RIVALS, _SHOWN = 32, 16, 19, 2000
_SCALES = (1, 0.7, 0.5, 0.35, 0.25, 0.18, 0.12)
_TOO_MANY = 0.25
"""The share of degenerate or of empty rollouts."""


def swept_blocks(spec: Neurons, depth: int) -> list[int]:
    return spaced_layers(spec.blocks, depth - 1, 0.5, 0.5, 1, "neurons.blocks")


def surveyed_blocks(spec: Neurons, depth: int) -> list[int]:
    return spaced_layers(spec.survey.blocks, depth - 1, 0.1, 0.9, 6, "neurons.survey.blocks") if spec.survey else []


def push(unit: np.ndarray, block: int, size: float) -> Edit:
    """What a block's MLP writes enters the next layer."""
    return Edit((Step.along(unit, block + 1, beta=size),))


@dataclass(frozen=True)
class Sweeper:
    cached_model: CachedModel
    activations: Activations
    select: SelectSplit
    spec: Neurons
    seed: int

    @cached_property
    def blocks(self) -> list[int]:
        return swept_blocks(self.spec, self.cached_model.model.depth)

    @cached_property
    def prompts(self) -> list[Prompt]:
        return [case.prompt for case in self.select.cases(1, self.spec.prompts)]

    @cached_property
    def norms(self) -> list[float]:
        """By block."""
        return self.activations.residual_norms()[1:].tolist()

    @cached_property
    def unsteered(self) -> list[Reply]:
        return self.cached_model.replies(self.prompts, [ORIGINAL], self.spec.tokens)[0]

    def units(self, block: int, neurons: int | None, random: int) -> tuple[list[int], Units]:
        """All of a block's neurons or a sample, and then random directions."""
        writes = neuron_writes(self.cached_model.ctx, self.cached_model.model, block)["writes"]
        generator = np.random.default_rng([self.seed, block, neurons or 0])
        taken = np.sort(generator.permutation(len(writes))[:neurons])
        return taken.tolist(), units_of(
            np.vstack([writes[taken], generator.standard_normal((random, writes.shape[1]))])
        )

    def rollouts(
        self, block: int, units: Units, strengths: Sequence[float], part: slice = slice(None)
    ) -> Iterator[list[Reply]]:
        """Each unit's, by strength and then by prompt."""
        size = _UNITS_AT_ONCE * (1 if self.cached_model.model.facts["device"] == "cpu" else 8)
        for at in self.cached_model.ctx.progress.track(range(0, len(units), size)[part], f"Sweeping block {block}"):
            some = units[at : at + size]
            edits = [push(unit, block, strength * self.norms[block]) for unit in some for strength in strengths]
            arms = iter(self.cached_model.replies(self.prompts, edits, self.spec.tokens))
            yield from ([reply for _ in strengths for reply in next(arms)] for _ in some)

    @cached_property
    def strengths(self) -> list[float]:
        block, strongest = self.blocks[0], max(self.spec.strengths, key=abs)
        usual, scale = np.mean([flaw is not None for flaw in flaws(self.unsteered)]), 1.0
        for scale in _SCALES if self.spec.calibrate else ():
            sample = self.rollouts(block, self.units(block, _CALIBRATING, _CALIBRATING)[1], [scale * strongest])
            if np.mean([flaw is not None for own in sample for flaw in flaws(own)]) - usual <= _TOO_MANY:
                break
        return [round(scale * strength, 4) for strength in self.spec.strengths]

    def swept(self, block: int, neurons: int | None, random: int) -> tuple[list[Record], Units]:
        """A line for each unit. A random direction's `neuron` is None."""
        taken, units = self.units(block, neurons, random)
        rollouts = list(self.rollouts(block, units, self.strengths))
        words, lines = list(map(coherent_words, rollouts)), []
        found = clusters(words, set().union(*(words_in(reply.text) for reply in self.unsteered)))
        for neuron, cluster, own, said in zip([*taken, *[None] * random], found, rollouts, words, strict=True):
            hits = np.reshape([len(one.intersection(cluster.words)) for one in said], (len(self.strengths), -1))
            best = int(hits.sum(axis=1).argmax())
            shown = own[best * hits.shape[1] + int(hits[best].argmax())].text
            line = {"block": block, "neuron": neuron, "mass": round(cluster.mass, 2), "words": cluster.words}
            empty = float(np.mean([not reply.text.strip() for reply in own]))
            lines.append(line | {"strength": self.strengths[best], "rollout": shown, "empty": empty})
        return lines, units


def summary(block: int, lines: Sequence[Record]) -> Record:
    """Ties count against a neuron."""
    own, random = (
        np.array([one["mass"] for one in lines if (one["neuron"] is None) is side]) for side in (False, True)
    )
    cut, top = (float(np.quantile(masses, 0.95, method="higher")) for masses in (random, np.concatenate([own, random])))
    empty = float(np.mean([one["empty"] for one in lines]))
    return {
        **{"block": block, "neurons": len(own), "random": len(random), "best_random": float(random.max())},
        **{"above_percentile": float(np.mean(own > cut)), "beat_all": int(np.sum(own > random.max()))},
        "in_top": [int(np.sum((masses >= top) & (masses > 0))) for masses in (own, random)],
        **{"empty": empty, "flagged": empty > _TOO_MANY},
    }


# TODO(redesign) @stage(Directions, version=0)
def neuron_sweep(
    ctx: StageContext,
    folder: Path,
    model: Model,
    activations: Activations,
    select: SelectSplit,
    spec: Neurons,
    seed: int,
) -> Record:
    """Its directions are the neurons that beat every random one, and its `rivals` the best of those."""
    sweeper, blocks = Sweeper(CachedModel(ctx, model), activations, select, spec, seed), []
    catalogue: list[Record] = []
    for block in sweeper.blocks:
        lines, units = sweeper.swept(block, None, spec.random)
        blocks.append(found := summary(block, lines))
        catalogue += [
            one | {"unit": unit, "beats": one["mass"] > found["best_random"]}
            for one, unit in zip(lines, units, strict=True)
        ]
    catalogue.sort(key=lambda line: -line["mass"])
    neurons, random = ([one for one in catalogue if (one["neuron"] is None) is side] for side in (False, True))
    candidates = [one for one in neurons if one["beats"]][: spec.confirm]
    keep(folder, rivals=np.stack([one["unit"] for one in random[:_RIVALS]]))
    directions = []
    for one in candidates:
        directions.append(
            Direction(one["block"] + 1, f"neuron-{one['neuron']}", one["unit"], sweeper.norms[one["block"]])
        )
        one["direction"] = directions[-1].name
    for one in catalogue:
        del one["unit"], one["empty"]
    columns = ("block", "neuron", "mass", "beats", "strength", "words", "rollout")
    write_csv(
        folder / _CATALOGUE,
        columns,
        ([" ".join(one[c]) if c == "words" else one[c] for c in columns] for one in neurons),
    )
    survey = []
    if spec.survey:
        for block in surveyed_blocks(spec, model.depth):
            survey.append(summary(block, sweeper.swept(block, spec.survey.neurons, spec.survey.neurons)[0]))
    return save_directions(folder, "a neuron's write vector", directions) | {
        **{
            "strengths": sweeper.strengths,
            "tokens": spec.tokens,
            "prompts": len(sweeper.prompts),
            "norms": sweeper.norms,
        },
        **{"blocks": blocks, "survey": survey, "candidates": candidates, "rivals": random[:_RIVALS]},
        "masses": {"neurons": [one["mass"] for one in neurons], "random": [one["mass"] for one in random]},
        **{"catalogue": [one for one in neurons[:_SHOWN] if one["mass"]], "attachments": [_CATALOGUE]},
    }
