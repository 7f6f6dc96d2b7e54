"""Minimise the loss of contrast-consistent search."""

from functools import cache
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from scipy.optimize import minimize
from threadpoolctl import ThreadpoolController
from torch import Tensor

from trimtab.methods.solvers.devices import to_device, to_host, with_float64

_STARTS = 5
_PENALTY = 0.01
"""Without a penalty on the weights, any split of fewer pairs than dimensions would be a perfect fit."""


@cache
def _thread_pools() -> Any:
    """The thread pools of NumPy and SciPy. Finding them takes longer than a small fit, so they are found once."""
    return ThreadpoolController()


def _loss_and_gradient(
    at: Float[np.ndarray, " inputs"], sides: Float[Tensor, "2 pairs inputs"]
) -> tuple[float, Float[np.ndarray, " inputs"]]:
    weights = to_device(at, sides.device, torch.float64)
    pairs = sides.shape[1]
    probability = (sides @ weights).sigmoid()
    inconsistency = probability.sum(dim=0) - 1
    doubt = probability.amin(dim=0)
    loss = (inconsistency**2 + doubt**2).mean() + _PENALTY * weights @ weights

    doubt_by_side = torch.where(probability == doubt, doubt, 0)
    logit_gradient = 2 * (inconsistency + doubt_by_side) * probability * (1 - probability) / pairs
    gradient = logit_gradient.flatten() @ sides.flatten(0, 1) + 2 * _PENALTY * weights
    return loss.item(), to_host(gradient)


def solve_ccs(inputs: Float[np.ndarray, "2 pairs inputs"], device: str) -> Float[np.ndarray, " inputs"]:
    """The loss has several minima, so the best fit from a few random starts is kept."""
    sides = to_device(inputs, with_float64(device), torch.float64)
    size = inputs.shape[2]
    starts = np.random.default_rng(0).standard_normal((_STARTS, size)) / np.sqrt(size)
    # L-BFGS alternates between SciPy and torch, whose idle threads would spin against each other.
    with _thread_pools().limit(limits=1, user_api="blas"):
        fits = [minimize(_loss_and_gradient, start, args=(sides,), jac=True, method="L-BFGS-B") for start in starts]
    return min(fits, key=lambda fit: fit.fun).x
