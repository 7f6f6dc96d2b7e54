"""The linear probes, from arrays to arrays. Each function fits every layer, penalty and set of targets at once."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float

from trimtab.methods.solvers.devices import to_device, to_host, with_float64
from trimtab.methods.solvers.logistic import solve_logistic
from trimtab.methods.solvers.standardising import Standardised, centred, raw_bias

Features = Float[np.ndarray, "layers examples width"]
Targets = Float[np.ndarray, "sets outputs examples"]
"""Each output's numbers. For classes, a one in the row of each example's class, and every class has an example."""
Solution = tuple[Float[np.ndarray, "layers rows width"], Float[np.ndarray, "layers rows"]]
"""Weights and biases. The rows go through the penalties, then through the sets, and fastest through the outputs."""


def logistic(features: Features, targets: Targets, penalties: Sequence[float], device: str) -> Solution:
    """Logistic regression on standardised features. Of two classes, the first has a logit of zero."""
    standard = Standardised.of(features, device)
    sets, classes, _ = targets.shape
    labels = to_device(targets[:, 1:] if classes == 2 else targets, device).repeat(len(penalties), 1, 1)
    penalty_of_fit = to_device(np.repeat(penalties, sets), device)
    parameters = solve_logistic(standard.values, labels, penalty_of_fit)
    if classes == 2:
        parameters = torch.cat([torch.zeros_like(parameters), parameters], dim=2)
    rows = parameters.flatten(1, 2)
    return standard.raw(rows[..., :-1], rows[..., -1])


def ridge(features: Features, targets: Targets, penalties: Sequence[float], device: str) -> Solution:
    """Ridge regression on standardised features, solved exactly. A penalty is scikit-learn's `alpha`.

    The system has a row for each feature or for each example, whichever are fewer. It is too ill-conditioned for
    float32.
    """
    device = with_float64(device)
    standard = Standardised.of(features, device, torch.float64)
    values = standard.values
    layers, examples, width = values.shape
    deviations, means = centred(to_device(targets, device, torch.float64).flatten(0, 1).T)

    is_wide = width > examples
    overlaps = values @ values.mT if is_wide else values.mT @ values
    right_side = deviations.expand(layers, -1, -1) if is_wide else (deviations.T[None] @ values).mT
    identity = torch.eye(overlaps.shape[-1], dtype=torch.float64, device=device)
    solutions = []
    for penalty in penalties:
        factor, _ = torch.linalg.cholesky_ex(overlaps + penalty * identity)
        solutions.append(torch.cholesky_solve(right_side, factor).mT)
    solved = torch.cat(solutions, dim=1)
    weights = solved @ values if is_wide else solved
    return standard.raw(weights, means.repeat(layers, len(penalties)))


def mass_mean(features: Features, targets: Targets, penalties: Sequence[float], device: str) -> Solution:
    """The logits under which each example goes to the nearest class mean. The penalties make no difference."""
    values, centre = centred(to_device(features, device))
    is_of_class = to_device(targets, device).flatten(0, 1)
    shares = is_of_class / is_of_class.sum(dim=-1, keepdim=True)
    means = (shares[None] @ values).repeat(1, len(penalties), 1).cpu()
    return to_host(means), raw_bias(means, -means.double().square().sum(dim=-1) / 2, centre)


def products(
    weights: Float[np.ndarray, "layers rows width"], features: Features, device: str
) -> Float[np.ndarray, "layers rows examples"]:
    """What each row of weights gives on its own layer's features, before its bias is added."""
    return to_host(to_device(weights, device) @ to_device(features, device).mT)
