"""Muon (Jordan et al. 2024), an optimiser with which a small transformer learns in far fewer steps than with AdamW.

torch has its own, but that always computes in bfloat16, which is very slow on processors that lack its instructions.
"""

from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

_MOMENTUM = 0.95
_POLYNOMIAL = (3.4445, -4.7750, 2.0315)
"""The paper's coefficients of x, x³ and x⁵. Applied five times, they take nearly any number from 0 to 1 close to 1."""
_ITERATIONS = 5
_SIZE_OF_A_STEP = 0.2
"""The root mean square of a typical step of AdamW, before its rate. With steps of that size, one rate suits both."""


def orthogonalised(matrix: Float[Tensor, "rows columns"]) -> Float[Tensor, "rows columns"]:
    """The matrix with the same singular vectors, and with each singular value close to 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = _POLYNOMIAL
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix


class Muon(torch.optim.AdamW):
    """Each of the `matrices` steps along its orthogonalised momentum. The other parameters take AdamW's steps."""

    def __init__(
        self, parameters: Iterable[Tensor], *, matrices: Iterable[Tensor], dtype: torch.dtype, **settings: Any
    ) -> None:
        super().__init__(parameters, **settings)
        self._matrices = list(matrices)
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for matrix in self._matrices:
            gradient = matrix.grad
            if gradient is None:
                continue
            state = self.state[matrix]
            if not state:  # AdamW restores a checkpoint only if every state has a `step`.
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(matrix))
            momentum = state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
            update = orthogonalised(gradient.lerp(momentum, _MOMENTUM).to(self._dtype))
            matrix.mul_(1 - group["lr"] * group["weight_decay"])
            matrix.sub_(update, alpha=group["lr"] * _SIZE_OF_A_STEP * max(matrix.shape) ** 0.5)
            matrix.grad = None  # AdamW passes over a parameter that has no gradient.
        super().step()
