"""Centre and scale features on a device.

A few coordinates of the residual stream are far larger than the rest, and would otherwise take over a fit.
"""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from trimtab.methods.solvers.devices import to_device, to_host

_ROUNDING = 1e-6
"""A feature whose standard deviation is below this share of its mean is constant, but for rounding."""


def centred(features: Tensor) -> tuple[Float[Tensor, "*layers examples width"], Float[Tensor, "*layers 1 width"]]:
    """The features less their mean, and that mean."""
    # Taking one example away first makes a constant feature exactly zero, and keeps a large mean from costing digits.
    first = features[..., :1, :]
    shifted = features - first
    rest_of_mean = shifted.mean(dim=-2, keepdim=True)
    return shifted.sub_(rest_of_mean), first + rest_of_mean


def raw_bias(
    weights: Float[Tensor, "*layers rows width"],
    bias: Float[Tensor, "*layers rows"],
    mean: Float[Tensor, "*layers 1 width"],
) -> Float[np.ndarray, "*layers rows"]:
    """The bias with which weights that were fitted to centred features apply to features that have this mean."""
    # The products are large and mostly cancel, so they are summed in float64, which only the CPU is sure to have.
    at_mean = weights.detach().cpu().double() @ mean.cpu().double().mT
    return to_host(bias) - to_host(at_mean[..., 0])


@dataclass(frozen=True)
class Standardised:
    """Features with a mean of zero and a standard deviation of one. Constant features are zero."""

    values: Float[Tensor, "*layers examples width"]
    mean: Float[Tensor, "*layers 1 width"]
    scale: Float[Tensor, "*layers 1 width"]

    @classmethod
    def of(cls, features: np.ndarray, device: str, dtype: torch.dtype = torch.float32) -> "Standardised":
        values, mean = centred(to_device(features, device, dtype))
        deviation = values.square().mean(dim=-2, keepdim=True).sqrt()
        scale = torch.where(deviation <= _ROUNDING * mean.abs(), torch.inf, deviation)
        return cls(values.div_(scale), mean, scale)

    def like(self, features: np.ndarray) -> Float[Tensor, "*layers examples width"]:
        """Other features, centred and scaled as these were."""
        return (to_device(features, self.mean.device) - self.mean).div_(self.scale)

    def raw(
        self, weights: Float[Tensor, "*layers rows width"], bias: Float[Tensor, "*layers rows"]
    ) -> tuple[Float[np.ndarray, "*layers rows width"], Float[np.ndarray, "*layers rows"]]:
        """The weights and bias that give on the raw features what these give on the standardised ones."""
        raw_weights = (weights.detach() / self.scale).float().cpu()
        return to_host(raw_weights), raw_bias(raw_weights, bias, self.mean)
