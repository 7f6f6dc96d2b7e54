"""Give a small bfloat16 model on a CPU the same operations in faster forms."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor

_LARGEST_MODEL = 2**31
"""Bytes, above which a second copy of the matrices costs more in memory than it gains in speed."""
_USUAL_ROWS = 256
_LIKE_LLAMA = ("Llama", "Mistral", "Qwen2", "Qwen3")


class _Prepacked(torch.nn.Linear):
    """Otherwise each product first reorders its matrix, which for a few rows takes as long as the product."""

    packed: Tensor
    silu = False

    def forward(self, states: Tensor) -> Tensor:
        if states.requires_grad:  # The packed kernel has no backward pass.
            return torch.nn.functional.silu(super().forward(states)) if self.silu else super().forward(states)
        return torch.ops.mkldnn._linear_pointwise(
            states, self.packed, self.bias, "swish" if self.silu else "none", [], ""
        )


class _Norm(torch.nn.RMSNorm):
    """Torch's own makes a new tensor at each of its steps."""

    eps: float

    def forward(self, states: Tensor) -> Tensor:
        if states.requires_grad:
            return super().forward(states)
        wide = states.to(torch.float32, copy=True)
        wide *= wide.square().mean(-1, keepdim=True).add_(self.eps).rsqrt_()
        return wide.mul_(self.weight.float()).to(states.dtype)


def _gated(mlp: Any, states: Tensor) -> Tensor:
    return mlp.down_proj(mlp.gate_proj(states).mul_(mlp.up_proj(states)))


def prepack(model: Any) -> None:
    """Not a model that is spread over devices, whose modules carry hooks."""
    parameters = list(model.parameters())
    suited = not any(hasattr(one, "_hf_hook") for one in model.modules()) and all(
        one.is_cpu and one.dtype == torch.bfloat16 for one in parameters
    )
    if not suited or sum(one.nbytes for one in parameters) > _LARGEST_MODEL:
        return
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return
    for name, module in list(model.named_modules()):
        kind = type(module).__name__
        if type(module) is torch.nn.Linear:
            module.__class__ = _Prepacked
            module.packed = torch.ops.mkldnn._reorder_linear_weight(module.weight, _USUAL_ROWS)
        elif kind in (f"{family}MLP" for family in _LIKE_LLAMA) and module.config.hidden_act == "silu":
            module.gate_proj.silu, module.forward = True, MethodType(_gated, module)
        elif kind in (f"{family}RMSNorm" for family in _LIKE_LLAMA):
            fused = _Norm(module.weight.shape, module.variance_epsilon)
            fused.weight = module.weight
            model.set_submodule(name, fused)
