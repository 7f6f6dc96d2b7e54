"""The defaults of a study's settings that depend on its data or on its model."""

import math
from collections.abc import Sequence

from trimtab.core.errors import BadInput
from trimtab.model.spec import Reading
from trimtab.stages.sets import DataLayout


def reading_for(reading: Reading, data: DataLayout) -> Reading:
    """Where activations are read, with `auto` decided. A way that the rows do not allow is refused."""
    if data.spans and reading.pool in ("auto", "span"):
        return Reading(pool="span")
    if data.spans or reading.pool == "span":
        raise BadInput("Labelled spans are read with `read: span`, and only they can be.")
    if reading.pool == "auto":
        return Reading(pool="answer" if data.answers else "reply" if data.replies else "last")
    if reading.pool == "answer" and not data.paired:
        raise BadInput("`read: answer` takes the token where two replies differ, and the data has no pairs of replies.")
    return reading


def checked_layers(layers: Sequence[int], depth: int, key: str) -> list[int]:
    """The layers in order, if the model has them all. `key` is the setting that gave them."""
    if beyond := [layer for layer in layers if layer > depth]:
        raise BadInput(f"`{key}` holds {beyond[0]}, and this model's layers are 0 to {depth}.")
    return sorted(set(layers))


def middle_layers(depth: int) -> list[int]:
    """The layers from 20% to 80% of the depth. Early ones hold tokens more than concepts, and late ones bias words."""
    return list(range(math.ceil(0.2 * depth), max(1, math.floor(0.8 * depth)) + 1))


def spaced_layers(
    given: Sequence[int] | None, depth: int, first: float, last: float, count: int, key: str
) -> list[int]:
    """The layers that are given, or else `count` of them, evenly spaced between two shares of the depth."""
    shares = [first + (last - first) * step / max(1, count - 1) for step in range(count)]
    return checked_layers(given or [round(depth * share) for share in shares], depth, key)
