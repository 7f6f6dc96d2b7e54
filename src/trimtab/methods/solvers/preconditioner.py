"""Rescale a gradient so that the features' few strongest directions do not slow a logistic fit down.

Activations vary thousands of times more along some directions than along most, and that makes gradient methods take
hundreds of steps. Finding only those directions takes two passes over the features, and a layer's fits all share them.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

_RANK = 64
_CURVATURE = 0.05
"""A typical value of p(1 - p) in a fitted probe, which is the weight that an example has in the loss's Hessian."""
_NEGLIGIBLE = 1e-5
"""A sum of squares below this share of the greatest may be rounding error in float32."""

Parameters = Float[Tensor, "layers rows width+1"]
"""Rows of weights, each followed by its bias."""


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
    shrinkage: Float[Tensor, "layers rows rank"]
    """For each row of weights, the share of its part along each axis that the square root takes away."""
    bias_factor: Float[Tensor, "layers rows 1"]

    @classmethod
    def of(
        cls, features: Float[Tensor, "layers examples width"], penalties: Float[Tensor, " rows"]
    ) -> "Preconditioner":
        """The features must be centred. The axes come from a randomised SVD (Halko et al. 2011) with a fixed seed."""
        _, examples, width = features.shape
        rank = min(_RANK, examples, width)
        random_directions = torch.randn(rank, width, generator=torch.Generator().manual_seed(0))
        among_examples, _ = _principal_axes(random_directions.to(features.device)[None] @ features.mT)
        axes, squares = _principal_axes(among_examples @ features)
        curvatures = _CURVATURE * squares[:, None] + penalties[:, None]
        least = curvatures[..., :1]
        return cls(axes, shrinkage=1 - (least / curvatures).sqrt(), bias_factor=least / (_CURVATURE * examples))

    def _square_root(self, rows: Float[Tensor, "layers rows width"]) -> Float[Tensor, "layers rows width"]:
        along_axes = rows @ self.axes.mT
        return rows - (along_axes * self.shrinkage) @ self.axes

    def __call__(self, gradient: Parameters) -> Parameters:
        """A square root is applied twice, which is positive semidefinite even where rounding has bent the axes."""
        of_weights = self._square_root(self._square_root(gradient[..., :-1]))
        of_bias = gradient[..., -1:] * self.bias_factor
        return torch.cat([of_weights, of_bias], dim=-1)
