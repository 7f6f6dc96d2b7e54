"""The first-order effect of any direction, from one backward pass."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float

from trimtab.core.edit import Scope
from trimtab.engine.engine import Engine, shrinking
from trimtab.engine.scoring import scored_blocks, target_logprobs
from trimtab.engine.tokens import Tokens


@shrinking
def slopes(
    engine: Engine,
    sequences: Sequence[Tokens],
    weights: Float[np.ndarray, " tokens"],
    layers: Sequence[int],
    scope: Scope,
    *,
    second_moment: bool,
) -> Float[np.ndarray, "*width width"]:
    """How a weighted sum of reply tokens' log-probabilities responds to an edit at all of `layers`.

    With g the gradient at a token and h its residual stream, this is Σg, whose dot product with v is the slope of
    adding v. With `second_moment` it is M = Σ g hᵀ, and -uᵀMu is the slope of ablating the unit vector u.
    """
    total = torch.zeros((engine.width,) * (1 + second_moment), device=engine.device)
    start = min(layers)
    for scored in engine.meter.track(scored_blocks(engine, sequences), "Taking gradients"):
        inputs = engine.inputs(scored.block)
        entering = engine.forward(inputs, [start])[start].requires_grad_()
        with torch.enable_grad():
            streams = engine.forward(inputs, {*layers, engine.depth}, resume=(start, entering))
            values = target_logprobs(engine, streams[engine.depth].flatten(0, 1)[scored.slots], scored)
            objective = values @ torch.tensor(weights[scored.columns.numpy()], dtype=values.dtype, device=engine.device)
            gradients = torch.autograd.grad(objective, [streams[layer] for layer in layers])
        in_scope = {"all": torch.ones_like(inputs.in_reply), "reply": inputs.in_reply, "prompt": ~inputs.in_reply}[
            scope
        ]
        for layer, gradient in zip(layers, gradients, strict=True):
            gradient = gradient[in_scope].float()
            total += gradient.T @ streams[layer][in_scope].float() if second_moment else gradient.sum(0)
    return total.cpu().numpy()
