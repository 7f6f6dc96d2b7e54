"""Rescale a gradient so that the features' few strongest directions do not slow a logistic fit down.

Activations vary thousands of times more along some directions than along most, and that makes gradient methods take
hundreds of steps. Finding only those directions takes two passes over the features, and a layer's fits all share them.
"""

from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Float, Int
from torch import Tensor

_RANK = 64
_CURVATURE = 0.01
"""An example weighs p(1 - p) in the loss's Hessian. This value suits confident probes, which take the most steps."""
_NEGLIGIBLE = 1e-5
"""A sum of squares below this share of the greatest may be rounding error in float32."""

Parameters = Float[Tensor, "layers fits outputs width+1"]
"""Each output's weights, followed by its bias."""


def _principal_axes(
    rows: Float[Tensor, "layers rank size"],
) -> tuple[Float[Tensor, "layers rank size"], Float[Tensor, "layers rank"]]:
    """Orthonormal axes of the rows' span, weakest first, and the sum of squares along each. Spare axes are zero."""
    # These matrices are small, and not every device can decompose them.
    overlaps = (rows @ rows.mT).cpu().double()
    squares, mixtures = torch.linalg.eigh(overlaps.nan_to_num(0, 0, 0))
    is_real = squares > _NEGLIGIBLE * squares[:, -1:]
    to_unit_length = torch.where(is_real, squares.rsqrt(), 0)
    mixtures = (mixtures * to_unit_length[:, None]).float().to(rows.device)
    return mixtures.mT @ rows, (squares * is_real).float().to(rows.device)


@dataclass(frozen=True)
class Preconditioner:
    """An approximate inverse of the loss's Hessian, times the curvature that is left outside the strongest axes."""

    axes: Float[Tensor, "layers rank width"]
    shrinkage: Float[Tensor, "layers fits 1 rank"]
    """The share of the weights' part along each axis that the square root takes away."""
    bias_factor: Float[Tensor, "layers fits 1 1"]

    @classmethod
    def of(cls, features: Float[Tensor, "layers examples width"], penalties: Float[Tensor, " fits"]) -> Self:
        """The features must be centred. The axes come from a randomised SVD (Halko et al. 2011) with a fixed seed."""
        _, examples, width = features.shape
        rank = min(_RANK, examples, width)
        random_directions = torch.randn(rank, width, generator=torch.Generator().manual_seed(0))
        among_examples, _ = _principal_axes(random_directions.to(features.device)[None] @ features.mT)
        axes, squares = _principal_axes(among_examples @ features)
        curvatures = _CURVATURE * squares[:, None, None] + penalties[:, None, None]
        least = curvatures[..., :1]
        return cls(axes, shrinkage=1 - (least / curvatures).sqrt(), bias_factor=least / (_CURVATURE * examples))

    def for_fits(self, fits: Int[Tensor, " kept"]) -> "Preconditioner":
        """The preconditioner of only the fits with these indices."""
        return Preconditioner(self.axes, self.shrinkage[:, fits], self.bias_factor[:, fits])

    def _square_root(self, weights: Float[Tensor, "layers fits outputs width"]) -> Tensor:
        along_axes = (weights.flatten(1, 2) @ self.axes.mT).unflatten(1, weights.shape[1:3])
        taken_away = (along_axes * self.shrinkage).flatten(1, 2) @ self.axes
        return weights - taken_away.view_as(weights)

    def __call__(self, gradient: Parameters) -> Parameters:
        """A square root is applied twice, which is positive semidefinite even where rounding has bent the axes."""
        of_weights = self._square_root(self._square_root(gradient[..., :-1]))
        of_bias = gradient[..., -1:] * self.bias_factor
        return torch.cat([of_weights, of_bias], dim=-1)
