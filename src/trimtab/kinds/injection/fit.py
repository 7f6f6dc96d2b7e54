"""Choose the layer and strength of injection, on the select concepts."""

from itertools import product
from pathlib import Path

import numpy as np
from jaxtyping import Float

from trimtab.core.artifact import Tested
from trimtab.core.edit import Direction
from trimtab.core.result import Result
from trimtab.kinds.injection.prompts import concepts_in
from trimtab.kinds.injection.spec import Injection
from trimtab.kinds.injection.trials import MEASURES, Arm, Concepts, Measure, Trials, concept_states
from trimtab.stages.arrays import keep
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.defaults import spaced_layers
from trimtab.stages.directions import Directions, DirectionsResult, save_directions
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext


class GridPoint(Result):
    """How one layer and strength did on the select concepts."""

    layer: int
    strength: float
    arms: dict[Arm, dict[Measure, float]]
    """The share of each arm's replies that do each thing."""


class InjectionChoiceResult(DirectionsResult):
    grid: list[GridPoint]
    chosen: GridPoint
    norm: float
    """The median residual norm at the chosen layer, which is the unit of strength."""


class InjectionChoice(Directions):
    """The chosen layer and strength. Its directions are the select concepts' vectors at that layer."""

    result: InjectionChoiceResult

    @property
    def centre(self) -> Float[np.ndarray, " width"]:
        """The mean activation of the select concepts, from which every concept's vector starts."""
        return self["centre"]

    def as_tested(self) -> Tested:
        return Tested("injection", self.identity, self.result.chosen.layer)


def injected_layers(model: Model, spec: Injection) -> list[int]:
    """The layers to choose from. Layers that the model does not have are refused."""
    return spaced_layers(spec.layers, model.depth, 0.3, 0.75, 4, "injection.layers")


def _shares(trials: Trials) -> dict[Measure, float]:
    return {measure: float(trials.measures[measure].mean()) for measure in MEASURES}


def _merit(point: GridPoint) -> tuple[float, float, float]:
    shares = point.arms["concept"]
    return shares["both"], shares["named"], shares["detected"]


@stage(InjectionChoice, role="fit")
def injection_choice(
    ctx: StageContext, folder: Path, model: Model, select: SelectSplit, spec: Injection, seed: int
) -> InjectionChoiceResult:
    """Choose where concepts are most often both detected and named. Naming alone breaks ties, and then detection."""
    cached_model = CachedModel(ctx, model)
    cases = concepts_in(select)
    layers = injected_layers(model, spec)
    concepts_at = {}
    for layer in layers:
        states, norm = concept_states(cached_model, spec, cases, layer)
        concepts_at[layer] = Concepts(cached_model, cases, layer, states, centre=states.mean(axis=0), norm=norm)

    grid = []
    for layer, strength in ctx.progress.track(list(product(layers, spec.strengths)), "Injecting"):
        arms = concepts_at[layer].trials(strength, spec.question, spec.tokens, seed)
        shares = {arm: _shares(trials) for arm, trials in arms.items()}
        grid.append(GridPoint(layer=layer, strength=strength, arms=shares))
    chosen = max(grid, key=_merit)

    concepts = concepts_at[chosen.layer]
    keep(folder, centre=concepts.centre)
    directions = [
        Direction(chosen.layer, f"concept-{case.id[:8]}", unit, concepts.norm)
        for case, unit in zip(cases, concepts.units, strict=True)
    ]
    saved = save_directions(folder, "a concept's vector", directions)
    return InjectionChoiceResult(**dict(saved), grid=grid, chosen=chosen, norm=concepts.norm)
