"""Put a direction into words: the tokens that it promotes, and the neurons that write along it."""

from pathlib import Path

import numpy as np

from trimtab.core.result import Result
from trimtab.stages.directions import Directions
from trimtab.stages.model import Model
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

_TOKENS_SHOWN, _NEURONS_SHOWN = 8, 3


class RowReadout(Result):
    name: str
    raised: list[str]
    lowered: list[str]
    neurons: list[tuple[int, int, float]]
    """Each one's block, its index there, and its cosine with the direction."""


class Readout(Result):
    rows: list[RowReadout]


@stage(role="prepare")
def readout(
    ctx: StageContext, folder: Path, model: Model, directions: Directions, name: str | None, rows: list[str]
) -> Readout:
    """Read out the direction of this name, whose rows are called `rows`. Only the residual stream can be read out."""
    if name not in directions.by_name or directions.by_name[name].site != "residual":
        return Readout(rows=[])
    from trimtab.backends.exact.lenses import aligned_neurons, promoted_tokens

    engine, direction = model.engine(ctx), directions.by_name[name]
    vectors, layers = direction.rows, direction.row_layers
    if len(rows) < len(vectors):  # The rows act together, so the longest stands for them all.
        longest = int(np.linalg.norm(vectors, axis=1).argmax())
        vectors, layers = vectors[longest : longest + 1], layers[longest : longest + 1]
    found = []
    for row, vector, layer in zip(rows, vectors, layers, strict=True):
        if vector.any():
            raised, lowered = promoted_tokens(engine, vector, direction.norm, _TOKENS_SHOWN)
            neurons = aligned_neurons(engine, vector, layer, _NEURONS_SHOWN)
            found.append(RowReadout(name=row, raised=raised, lowered=lowered, neurons=neurons))
    return Readout(rows=found)
