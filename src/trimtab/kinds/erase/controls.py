"""An eraser's controls: random subspaces whose erasure changes the residual stream at least as much as it does."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from jaxtyping import Float

from trimtab.core.edit import Edit, Step
from trimtab.core.example import Prompt
from trimtab.core.hashing import Hashed
from trimtab.core.result import Result
from trimtab.stages.arrays import Arrays, keep
from trimtab.stages.model import Model
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext


def _squared_changes(step: Step, states: Float[np.ndarray, "tokens width"]) -> Float[np.ndarray, " tokens"]:
    """The squared length of what an erasing step takes from each state."""
    amounts = (states - step.centre).astype(np.float64) @ step.read.T
    overlaps = step.write @ step.write.T
    return np.sum(amounts @ overlaps * amounts, axis=1)


@stage(Arrays, role="prepare", cache=True)
def change_sizes(
    ctx: StageContext, folder: Path, model: Model, exchanges: Hashed[tuple[Prompt, str]], steps: Hashed[Step]
) -> Result:
    """For erasing steps at one layer, the root mean square length of their changes to the tokens that a loss rests on.

    An eraser is fitted at one position of each text, but acts on the others too, where it may change far more.
    """
    from trimtab.backends.exact.capture import capture

    engine = model.engine(ctx)
    (layer,) = {step.layer for step in steps.items}
    totals, token_count = np.zeros(len(steps.items)), 0
    for exchange in ctx.progress.track(exchanges.items, "Sizing the controls"):
        sequence = engine.encoder.scored(*exchange).without_last()
        edited_tokens = [range(index, index + 1) for index in range(1, len(sequence))]
        if edited_tokens:
            states = capture(engine, [sequence], [edited_tokens], [layer]).pooled[0, 0]
            totals += [_squared_changes(step, states).sum() for step in steps.items]
            token_count += len(states)
    return keep(folder, sizes=np.sqrt(totals / max(token_count, 1)))


def matched_controls(
    ctx: StageContext, model: Model, exchanges: Sequence[tuple[Prompt, str]], eraser: Step, random: Sequence[Step]
) -> list[Edit]:
    """The random erasures, each scaled up until it changes these exchanges' activations as much as the eraser does.

    One that changes more already is left whole. Scaled down to a faint eraser's size, it would lose even to the
    sampling noise in that eraser's direction.
    """
    eraser_size, *sizes = change_sizes(ctx, model, Hashed(exchanges), Hashed([eraser, *random]))["sizes"].tolist()
    factors = [eraser_size / size if 0 < size < eraser_size else 1.0 for size in sizes]
    return [Edit((replace(step, alpha=factor),)) for step, factor in zip(random, factors, strict=True)]
