"""Measure how much erasing steps change the residual stream. Import this module late, since it imports torch."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from trimtab.backends.exact.engine import Engine, retry_with_smaller_batches
from trimtab.core.edit import Step
from trimtab.methods.solvers.devices import to_device, to_host
from trimtab.model.tokens import Tokens


def _squared_change(step: Step, states: Float[Tensor, "tokens width"]) -> Float[Tensor, ""]:
    """The summed squared length of what an erasing step takes from the states."""
    centre, read, write = (to_device(part, states.device) for part in (step.centre, step.read, step.write))
    amounts = (states - centre) @ read.T
    overlaps = write @ write.T
    return (amounts @ overlaps * amounts).sum()


@retry_with_smaller_batches
def root_mean_square_changes(
    engine: Engine, sequences: Sequence[Tokens], steps: Sequence[Step]
) -> Float[np.ndarray, " steps"]:
    """For steps at one layer, the root mean square length of their changes to every token but a sequence's first."""
    (layer,) = {step.layer for step in steps}
    edited = [sequence for sequence in sequences if len(sequence) > 1]
    totals = np.zeros(len(steps))
    token_count = 0
    for batch in engine.progress.track(engine.lay_out(edited), "Sizing the controls"):
        tokens = torch.cat([path[1:] for path in batch.paths.values()]).to(engine.device)
        stream = engine.forward(engine.inputs(batch), [layer])[layer]
        states = stream.flatten(0, 1)[tokens].float()
        totals += to_host(torch.stack([_squared_change(step, states) for step in steps]))
        token_count += len(states)
    return np.sqrt(totals / max(token_count, 1))
