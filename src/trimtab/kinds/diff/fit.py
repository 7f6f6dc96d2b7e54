"""Take the fine-tune's mean shift at each layer as a direction."""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from trimtab.core.artifact import Tested
from trimtab.core.edit import Direction
from trimtab.core.errors import BadInput
from trimtab.kinds.diff.shift import POSITION, Shifts
from trimtab.stages.directions import Directions, DirectionsResult, save_directions
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

_FILE = "shift.safetensors"


class ShiftResult(DirectionsResult):
    chosen: str | None
    """The direction of the layer that moved most, apart from the last, which no block reads. None if none moved."""
    attachments: list[str]


class ShiftDirections(Directions):
    result: ShiftResult

    def as_tested(self) -> Tested:
        return Tested("shift", self.identity)


def _size(direction: Direction) -> float:
    """A shift's length, as a share of its layer's usual norm."""
    return float(np.linalg.norm(direction.vector)) / direction.norm


@stage(ShiftDirections, role="fit")
def shift_directions(
    ctx: StageContext, folder: Path, select: SelectSplit, base: Model, tuned: Model, prompts: int
) -> ShiftResult:
    """A study can steer with these directions, or ablate them, by importing the attached file."""
    shifts = Shifts.on(ctx, base, tuned, select.cases(1, prompts))
    found = [
        Direction(layer, POSITION, shifts.at(layer).mean(axis=0), norm)
        for layer, norm in enumerate(shifts.residual_norms())
    ]
    for direction in found:
        if not np.isfinite(direction.vector).all():
            raise BadInput(
                f"The activations at layer {direction.layer} are not finite, so the training may have diverged. "
                "Compare an earlier checkpoint, or if `model.dtype` is float16, use bfloat16."
            )
    saved = save_directions(folder, "a fine-tune's mean shift", found)
    moved = [direction for direction in found if direction.name not in saved.dropped]
    if not moved:
        return ShiftResult(**dict(saved), chosen=None, attachments=[])
    save_file({f"layer.{direction.layer}": direction.vector for direction in moved}, folder / _FILE)
    within_the_model = [direction for direction in moved if direction.layer < base.depth]
    chosen = max(within_the_model or moved, key=_size)
    return ShiftResult(**dict(saved), chosen=chosen.name, attachments=[_FILE])
