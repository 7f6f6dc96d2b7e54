"""The first-order effect of any direction, from one backward pass."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float

from trimtab.backends.exact.engine import Engine, shrinking
from trimtab.backends.exact.scoring import scored_blocks, target_logprobs
from trimtab.core.edit import EditSite, Scope, place_of
from trimtab.model.tokens import Tokens


@shrinking
def slopes(
    engine: Engine,
    sequences: Sequence[Tokens],
    weights: Float[np.ndarray, " tokens"],
    levers: Sequence[EditSite],
    scope: Scope,
    *,
    second_moment: bool,
) -> Float[np.ndarray, "rows width"]:
    """How a weighted sum of reply tokens' log-probabilities responds to an edit.

    With g the gradient at a token and h its activation, this is Σg for each lever, whose dot product with v is the
    slope of adding v there. With `second_moment` it is M = Σ g hᵀ over all levers, and -uᵀMu is the slope of ablating
    the unit vector u at them.
    """
    places, start = [place_of(lever.layer, lever.site) for lever in levers], min(lever.layer for lever in levers)
    total = torch.zeros(())
    for scored in engine.progress.track(scored_blocks(engine, sequences), "Taking gradients"):
        inputs = engine.inputs(scored.block)
        entering = engine.forward(inputs, [start])[start].requires_grad_()
        with torch.enable_grad():
            streams = engine.forward(inputs, {*places, engine.depth}, resume=(start, entering))
            values = target_logprobs(
                engine, streams[engine.depth].to(engine.device).flatten(0, 1)[scored.slots], scored
            )
            objective = values @ torch.tensor(weights[scored.columns.numpy()], dtype=values.dtype, device=engine.device)
            gradients = torch.autograd.grad(objective, [streams[place] for place in places])
        in_scope = inputs.in_reply == (scope == "reply") if scope != "all" else torch.ones_like(inputs.in_reply)
        parts = []
        for lever, place, gradient in zip(levers, places, gradients, strict=True):
            own = in_scope if lever.position is None else in_scope & (inputs.positions == lever.position)
            gradient = lever.share * gradient[own.to(gradient.device)].float()
            if second_moment:
                total = total + (gradient.T @ streams[place][own.to(gradient.device)].float()).to(engine.device)
            else:
                parts.append(gradient.sum(0).to(engine.device))
        total = total + torch.stack(parts) if parts else total
    return total.cpu().numpy()
