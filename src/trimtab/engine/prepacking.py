"""Keep a second copy of a small model's matrices in the order that a CPU's bfloat16 kernels read them."""

from typing import Any

import torch
from torch import Tensor

_LARGEST_MODEL = 2**31
"""Bytes, above which the copy's memory matters more than its speed."""
_USUAL_ROWS = 256


class _Prepacked(torch.nn.Linear):
    packed: Tensor

    def forward(self, states: Tensor) -> Tensor:
        if states.requires_grad:  # The packed kernel has no backward pass.
            return super().forward(states)
        return torch.ops.mkldnn._linear_pointwise(states, self.packed, self.bias, "none", [], "")


def prepack(model: Any) -> None:
    """Without it, each product first reorders its matrix, which for a few rows takes as long as the product."""
    small = sum(parameter.nbytes for parameter in model.parameters()) <= _LARGEST_MODEL
    if not (small and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return
    for module in model.modules():
        if type(module) is torch.nn.Linear and module.weight.is_cpu and module.weight.dtype == torch.bfloat16:
            module.__class__ = _Prepacked
            module.packed = torch.ops.mkldnn._reorder_linear_weight(module.weight, _USUAL_ROWS)
