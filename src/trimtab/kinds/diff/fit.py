"""Take the fine-tune's mean shift at each layer as a direction."""

from pathlib import Path

import numpy as np
from jaxtyping import Float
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
    """The direction of the layer where the prompts' shifts agree most. None if no layer moved."""
    attachments: list[str]


class ShiftDirections(Directions):
    result: ShiftResult

    def as_tested(self) -> Tested:
        return Tested("shift", self.identity)


def _shared_part(shifts: Float[np.ndarray, "prompts width"]) -> float:
    """The share of the shifts' squared length that their mean accounts for."""
    return float(np.square(shifts.mean(axis=0)).sum() / np.square(shifts).sum(axis=1).mean())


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
    chosen = max(moved, key=lambda direction: _shared_part(shifts.at(direction.layer)))
    return ShiftResult(**dict(saved), chosen=chosen.name, attachments=[_FILE])
