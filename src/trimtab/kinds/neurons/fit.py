"""Sweep some blocks' neurons on select prompts, and choose those that beat every random direction."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from pydantic import Field

from trimtab.core.artifact import Tested
from trimtab.core.edit import Direction
from trimtab.core.result import Result
from trimtab.display.spreadsheet import write_csv
from trimtab.kinds.neurons.blocks import BlockSummary, summarise_block
from trimtab.kinds.neurons.spec import Neurons
from trimtab.kinds.neurons.sweeper import Sweeper, SweptUnit, Vectors, surveyed_blocks
from trimtab.stages.activations import Activations
from trimtab.stages.arrays import keep
from trimtab.stages.directions import Directions, DirectionsResult, save_directions
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

_CATALOGUE_FILE = "neurons.csv"
_RIVALS = 19
_MOST_IN_REPORT = 2000


class CatalogueEntry(Result):
    """What is stored of a `SweptUnit`."""

    block: int
    neuron: int | None
    mass: float
    words: list[str]
    strength: float
    rollout: str
    beats_all_random: bool = Field(alias="beats")
    direction: str | None = None
    """The name of its direction, if it is a candidate."""


class Masses(Result):
    neurons: list[float]
    random: list[float]


class SweepResult(DirectionsResult):
    strengths: list[float]
    tokens: int
    prompts: int
    norms: list[float]
    """The median norm of the residual stream after each block."""
    blocks: list[BlockSummary]
    survey: list[BlockSummary]
    candidates: list[CatalogueEntry]
    """The best neurons of those that beat every random direction."""
    rivals: list[CatalogueEntry]
    """The best random directions, which are tried on held-out prompts beside the candidates."""
    masses: Masses
    catalogue: list[CatalogueEntry]
    """The neurons that the report lists."""
    attachments: list[str]


class NeuronSweep(Directions):
    """A sweep, whose directions are the write vectors of its candidates."""

    result: SweepResult

    @property
    def rival_vectors(self) -> Vectors:
        return self["rivals"]

    def as_tested(self) -> Tested:
        return Tested("neuron sweep", self.identity, layer=self.result.blocks[0].block + 1)


def _write_catalogue(path: Path, neurons: Sequence[SweptUnit], best_random: Mapping[int, float]) -> None:
    header = ("block", "neuron", "mass", "beats", "strength", "words", "rollout")
    rows = []
    for unit in neurons:
        beats = unit.mass > best_random[unit.block]
        rows.append((unit.block, unit.neuron, unit.mass, beats, unit.strength, " ".join(unit.words), unit.rollout))
    write_csv(path, header, rows)


def _survey(sweeper: Sweeper) -> list[BlockSummary]:
    """Sweep a sample of neurons at several depths, each beside as many random directions."""
    if sweeper.spec.survey is None:
        return []
    count = sweeper.spec.survey.neurons
    blocks = surveyed_blocks(sweeper.spec, sweeper.model.depth)
    return [summarise_block(block, sweeper.sweep(block, sample=count, random=count)) for block in blocks]


@stage(NeuronSweep, role="fit")
def neuron_sweep(
    ctx: StageContext,
    folder: Path,
    model: Model,
    activations: Activations,
    select: SelectSplit,
    spec: Neurons,
    seed: int,
) -> SweepResult:
    """Push every neuron of the study's blocks, rank them by mass, and keep the best as candidates."""
    sweeper = Sweeper(ctx, model, activations, select, spec, seed)
    units: list[SweptUnit] = []
    blocks = []
    for block in sweeper.blocks:
        swept = sweeper.sweep(block, sample=None, random=spec.random)
        units += swept
        blocks.append(summarise_block(block, swept))
    units.sort(key=lambda unit: -unit.mass)
    neurons = [unit for unit in units if unit.neuron is not None]
    random = [unit for unit in units if unit.neuron is None]

    best_random = {summary.block: summary.best_random for summary in blocks}
    candidates = [unit for unit in neurons if unit.mass > best_random[unit.block]][: spec.confirm]
    directions = {
        unit: Direction(unit.block + 1, f"neuron-{unit.neuron}", unit.vector, norm=sweeper.norms[unit.block])
        for unit in candidates
    }
    rivals = random[:_RIVALS]

    def entry(unit: SweptUnit) -> CatalogueEntry:
        return CatalogueEntry(
            block=unit.block,
            neuron=unit.neuron,
            mass=unit.mass,
            words=unit.words,
            strength=unit.strength,
            rollout=unit.rollout,
            beats_all_random=unit.mass > best_random[unit.block],
            direction=directions[unit].name if unit in directions else None,
        )

    keep(folder, rivals=np.stack([unit.vector for unit in rivals]))
    _write_catalogue(folder / _CATALOGUE_FILE, neurons, best_random)
    saved = save_directions(folder, "a neuron's write vector", list(directions.values()))
    return SweepResult(
        **dict(saved),
        strengths=sweeper.strengths,
        tokens=spec.tokens,
        prompts=len(sweeper.prompts),
        norms=sweeper.norms,
        blocks=blocks,
        survey=_survey(sweeper),
        candidates=[entry(unit) for unit in candidates],
        rivals=[entry(unit) for unit in rivals],
        masses=Masses(neurons=[unit.mass for unit in neurons], random=[unit.mass for unit in random]),
        catalogue=[entry(unit) for unit in neurons[:_MOST_IN_REPORT] if unit.mass],
        attachments=[_CATALOGUE_FILE],
    )
