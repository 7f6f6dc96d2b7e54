"""Push the model along each neuron's write vector and along random directions, and see which words come out.

To push is to add a direction to the residual stream. A unit is either a neuron or a random direction.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float

from trimtab.core.edit import ORIGINAL, Edit, Step, units_of
from trimtab.core.example import Prompt, Reply
from trimtab.kinds.neurons.spec import Neurons
from trimtab.methods.clusters import clusters, coherent_words, words_in
from trimtab.methods.coherence import flaws
from trimtab.stages.activations import Activations
from trimtab.stages.architecture import neuron_writes
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.defaults import spaced_layers
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit
from trimtab.stages.stage_context import StageContext

Vectors = Float[np.ndarray, "units width"]

SURVEYED_BY_DEFAULT = 6
"""The number of blocks in a survey that names none."""
_UNITS_PER_CALL_ON_CPU = 32
_UNITS_PER_CALL_ON_GPU = 256
_CALIBRATION_UNITS = 16
"""The strengths are calibrated on this many neurons, and as many random directions."""
_CALIBRATION_SCALES = (1, 0.7, 0.5, 0.35, 0.25, 0.18, 0.12)
_MOST_DEGENERATE = 0.25
"""The greatest share of rollouts that calibrated strengths may make empty, looping or garbled."""


def swept_blocks(spec: Neurons, depth: int) -> list[int]:
    """The blocks whose every neuron is pushed."""
    return spaced_layers(spec.blocks, depth - 1, first=0.5, last=0.5, count=1, key="neurons.blocks")


def surveyed_blocks(spec: Neurons, depth: int) -> list[int]:
    """The blocks from which a sample of neurons is pushed."""
    if spec.survey is None:
        return []
    return spaced_layers(
        spec.survey.blocks, depth - 1, first=0.1, last=0.9, count=SURVEYED_BY_DEFAULT, key="neurons.survey.blocks"
    )


def push(vector: np.ndarray, block: int, size: float) -> Edit:
    """The edit that adds `size` times a vector where a block's MLP writes, which is the next layer."""
    return Edit((Step.along(vector, block + 1, beta=size),))


@dataclass(frozen=True, eq=False)
class SweptUnit:
    """What pushing one unit brought out."""

    block: int
    neuron: int | None
    """The neuron's index in its block, or None for a random direction."""
    vector: Float[np.ndarray, " width"]
    mass: float
    words: list[str]
    strength: float
    """The strength that brought out the most of its words."""
    rollout: str
    """The rollout at that strength with the most of its words."""
    empty_share: float


@dataclass(frozen=True)
class Sweeper:
    """Generates the rollouts of a sweep. Each batch of them is cached, so a sweep can resume or be divided."""

    ctx: StageContext
    model: Model
    activations: Activations
    select: SelectSplit
    spec: Neurons
    seed: int

    @cached_property
    def blocks(self) -> list[int]:
        return swept_blocks(self.spec, self.model.depth)

    @cached_property
    def prompts(self) -> list[Prompt]:
        return [case.prompt for case in self.select.cases(1, self.spec.prompts)]

    @cached_property
    def norms(self) -> list[float]:
        """The median norm of the residual stream after each block, which is the size of a push at strength 1."""
        return self.activations.residual_norms()[1:].tolist()

    @cached_property
    def unsteered(self) -> list[Reply]:
        (replies,) = self._replies([ORIGINAL])
        return replies

    @cached_property
    def strengths(self) -> list[float]:
        """The study's strengths, scaled down together if it asks for calibration."""
        scale = self._calibrated_scale() if self.spec.calibrate else 1.0
        return [round(scale * strength, 4) for strength in self.spec.strengths]

    def _replies(self, edits: Sequence[Edit]) -> list[list[Reply]]:
        return CachedModel(self.ctx, self.model).replies(self.prompts, edits, self.spec.tokens)

    def _calibrated_scale(self) -> float:
        """The greatest scale at which the strongest push spoils few rollouts, or else the least that was tried."""
        block = self.blocks[0]
        strongest = max(self.spec.strengths, key=abs)
        _, vectors = self.units(block, _CALIBRATION_UNITS, _CALIBRATION_UNITS)
        flawed_before = np.mean([flaw is not None for flaw in flaws(self.unsteered)])
        for scale in _CALIBRATION_SCALES:
            by_unit = self.rollouts(block, vectors, [scale * strongest])
            flawed_after = np.mean([flaw is not None for rollouts in by_unit for flaw in flaws(rollouts)])
            if flawed_after - flawed_before <= _MOST_DEGENERATE:
                return scale
        return _CALIBRATION_SCALES[-1]

    def units(self, block: int, sample: int | None, random: int) -> tuple[list[int], Vectors]:
        """The indices of a block's neurons, and their unit write vectors followed by `random` random ones.

        With `sample`, only that many neurons are drawn.
        """
        writes = neuron_writes(self.ctx, self.model, block)["writes"]
        generator = np.random.default_rng([self.seed, block, sample or 0])
        neurons = np.sort(generator.permutation(len(writes))[:sample])
        random_vectors = generator.standard_normal((random, writes.shape[1]))
        return neurons.tolist(), units_of(np.vstack([writes[neurons], random_vectors]))

    def rollouts(
        self, block: int, vectors: Vectors, strengths: Sequence[float], part: slice = slice(None)
    ) -> Iterator[list[Reply]]:
        """Each unit's rollouts, ordered by strength and then by prompt. `part` picks some batches, for one worker."""
        batch_size = _UNITS_PER_CALL_ON_CPU if self.model.result.device == "cpu" else _UNITS_PER_CALL_ON_GPU
        sizes = [strength * self.norms[block] for strength in strengths]
        starts = range(0, len(vectors), batch_size)[part]
        for start in self.ctx.progress.track(starts, f"Sweeping block {block}"):
            edits = [push(vector, block, size) for vector in vectors[start : start + batch_size] for size in sizes]
            by_edit = self._replies(edits)
            for first in range(0, len(by_edit), len(sizes)):
                by_strength = by_edit[first : first + len(sizes)]
                yield [reply for replies in by_strength for reply in replies]

    def sweep(self, block: int, sample: int | None, random: int) -> list[SweptUnit]:
        """Push a block's neurons, or a `sample` of them, and `random` random directions."""
        neurons, vectors = self.units(block, sample, random)
        rollouts = list(self.rollouts(block, vectors, self.strengths))
        words = [coherent_words(own) for own in rollouts]
        unsteered_words = {word for reply in self.unsteered for word in words_in(reply.text)}

        swept = []
        for index, cluster in enumerate(clusters(words, unsteered_words)):
            words_per_rollout = [len(said.intersection(cluster.words)) for said in words[index]]
            hits = np.reshape(words_per_rollout, (len(self.strengths), len(self.prompts)))
            best_strength = int(hits.sum(axis=1).argmax())
            best_prompt = int(hits[best_strength].argmax())
            swept.append(
                SweptUnit(
                    block=block,
                    neuron=neurons[index] if index < len(neurons) else None,
                    vector=vectors[index],
                    mass=round(cluster.mass, 2),
                    words=cluster.words,
                    strength=self.strengths[best_strength],
                    rollout=rollouts[index][best_strength * len(self.prompts) + best_prompt].text,
                    empty_share=float(np.mean([not reply.text.strip() for reply in rollouts[index]])),
                )
            )
        return swept


def sweep_part(
    ctx: StageContext,
    model: Model,
    activations: Activations,
    select: SelectSplit,
    spec: Neurons,
    seed: int,
    part: slice,
) -> None:
    """Put one worker's share of the swept blocks' rollouts in the cache."""
    sweeper = Sweeper(ctx, model, activations, select, spec, seed)
    for block in sweeper.blocks:
        _, vectors = sweeper.units(block, None, spec.random)
        list(sweeper.rollouts(block, vectors, sweeper.strengths, part))
