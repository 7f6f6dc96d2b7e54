"""Directions that need no contrast set: from one pair of texts, a neuron, or other tools' files."""

from pathlib import Path

import numpy as np

from trimtab.core.edit import EACH, OWN_LENGTH, Direction
from trimtab.kinds.steer.given_vectors import Imported, imported_candidates, padded_pair
from trimtab.kinds.steer.spec import Neuron
from trimtab.model.tokens import Tokens
from trimtab.stages.activations import Activations
from trimtab.stages.architecture import neuron_writes
from trimtab.stages.directions import Directions, DirectionsResult, save_directions
from trimtab.stages.model import Model
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext


@stage(Directions, role="fit")
def pair_directions(ctx: StageContext, folder: Path, model: Model, pair: tuple[str, str]) -> DirectionsResult:
    """At each layer, the first text's activations minus the second's, with one vector for each position.

    This is activation addition (Turner et al. 2023).
    """
    from trimtab.backends.exact.capture import capture

    sides = padded_pair(ctx, model, pair).result.sides
    sequences = [Tokens(tuple(ids), 1) for ids in sides]
    each_token = [range(index, index + 1) for index in range(len(sides[0]))]
    streams = capture(model.engine(ctx), sequences, [each_token, each_token]).pooled
    found = []
    for layer, (first, second) in enumerate(streams):
        difference = first - second
        found.append(Direction(layer, EACH, difference, float(np.linalg.norm(difference)), OWN_LENGTH))
    return save_directions(folder, "the difference of two texts", found)


@stage(Directions, role="fit")
def neuron_direction(
    ctx: StageContext, folder: Path, model: Model, activations: Activations, neuron: Neuron
) -> DirectionsResult:
    """The vector that one neuron writes, placed at the output of the neuron's block."""
    layer = neuron.block + 1
    vector = neuron.sign * neuron_writes(ctx, model, neuron.block)["writes"][neuron.index]
    unit_vector = vector / (np.linalg.norm(vector) or 1)
    residual_norm = float(activations.residual_norms()[layer])
    found = Direction(layer, f"neuron-{neuron.index}", unit_vector, residual_norm)
    return save_directions(folder, "a neuron's write vector", [found], placed=True)


@stage(Directions, role="fit")
def imported_directions(
    ctx: StageContext, folder: Path, model: Model, imported: Imported, activations: Activations, ablate: bool
) -> DirectionsResult:
    """The imported vectors, with the residual stream's norm as their unit of strength unless they carry their own."""
    found = imported_candidates(model, imported, activations.residual_norms().tolist(), ablate)
    return save_directions(folder, "an imported file", found, placed=len(found) == 1)
