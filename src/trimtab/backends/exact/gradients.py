"""The first-order effect of any direction, from one backward pass."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float

from trimtab.backends.exact.engine import Engine, retry_with_smaller_batches
from trimtab.backends.exact.scoring import scoring_batches, target_logprobs
from trimtab.core.edit import EditSite, Scope, place_of
from trimtab.model.interventions import BatchIndex
from trimtab.model.tokens import Tokens


def _edited_tokens(batch: BatchIndex, scope: Scope, position: int | None) -> Bool[torch.Tensor, "rows length"]:
    """The tokens that an edit with this scope acts on. With a `position`, only those that stand there."""
    in_scope = {"all": torch.ones_like(batch.in_reply), "reply": batch.in_reply, "prompt": ~batch.in_reply}[scope]
    return in_scope if position is None else in_scope & (batch.positions == position)


@retry_with_smaller_batches
def slopes(
    engine: Engine,
    sequences: Sequence[Tokens],
    weights: Float[np.ndarray, " tokens"],
    sites: Sequence[EditSite],
    scope: Scope,
    *,
    second_moment: bool,
) -> Float[np.ndarray, "rows width"]:
    """How a weighted sum of reply tokens' log-probabilities responds to an edit.

    With g the gradient at a token and h its activation, this is Σg for each site, whose dot product with v is the
    slope of adding v there. With `second_moment` it is M = Σ g hᵀ over all sites, and -uᵀMu is the slope of ablating
    the unit vector u at them.
    """
    places = [place_of(site.layer, site.site) for site in sites]
    start = min(site.layer for site in sites)
    total = torch.zeros(())
    for batch in engine.progress.track(scoring_batches(engine, sequences, small=True), "Taking gradients"):
        inputs = engine.inputs(batch.packed)
        entering = engine.forward(inputs, [start])[start].requires_grad_()
        with torch.enable_grad():
            streams = engine.forward(inputs, {*places, engine.depth}, resume=(start, entering))
            states = streams[engine.depth].to(engine.device).flatten(0, 1)[batch.predictors]
            logprobs = target_logprobs(engine, states, batch)
            objective = logprobs @ logprobs.new_tensor(weights[batch.columns.numpy()])
            gradients = torch.autograd.grad(objective, [streams[place] for place in places])

        sums = []
        for site, place, gradient in zip(sites, places, gradients, strict=True):
            edited = _edited_tokens(inputs, scope, site.position).to(gradient.device)
            at_edited = site.share * gradient[edited].float()
            if second_moment:
                moment = at_edited.T @ streams[place][edited].float()
                total = total + moment.to(engine.device)
            else:
                sums.append(at_edited.sum(0).to(engine.device))
        if sums:
            total = total + torch.stack(sums)
    return total.cpu().numpy()
