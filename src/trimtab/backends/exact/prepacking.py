"""Give a model the same operations in faster forms: fused norms on CUDA, and more for a small model on a CPU."""

from types import MethodType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

_LARGEST_MODEL = 2**31
"""Bytes, above which a second copy of the matrices costs more in memory than it gains in speed."""
_USUAL_ROWS = 256
_LIKE_LLAMA = ("Llama", "Mistral", "Qwen2", "Qwen3")
_PACKED: WeakValueDictionary[Any, Tensor] = WeakValueDictionary()


class _Prepacked(torch.nn.Linear):
    """A linear layer whose matrix is reordered once. Reordering it at each call takes as long as a small product."""

    packed: Tensor
    silu = False
    """Whether the layer also applies SiLU, in the same kernel."""

    def forward(self, states: Tensor) -> Tensor:
        if states.requires_grad:  # The packed kernel has no backward pass.
            output = super().forward(states)
            return torch.nn.functional.silu(output) if self.silu else output
        activation = "swish" if self.silu else "none"
        return torch.ops.mkldnn._linear_pointwise(states, self.packed, self.bias, activation, [], "")


class _Norm(torch.nn.RMSNorm):
    """An RMS norm that works in place. Torch's own makes a new tensor at each of its steps."""

    eps: float

    def forward(self, states: Tensor) -> Tensor:
        if states.requires_grad:
            return super().forward(states)
        wide = states.to(torch.float32, copy=True)
        wide *= wide.square().mean(-1, keepdim=True).add_(self.eps).rsqrt_()
        return wide.mul_(self.weight.float()).to(states.dtype)


def _gated_mlp(mlp: Any, states: Tensor) -> Tensor:
    """The forward pass of a Llama-like MLP whose `gate_proj` applies the SiLU itself."""
    return mlp.down_proj(mlp.gate_proj(states).mul_(mlp.up_proj(states)))


def _gains_from_prepacking(model: Any) -> bool:
    parameters = [parameter for name, parameter in model.named_parameters() if ".lora_" not in name]
    is_bfloat16_on_cpu = all(parameter.is_cpu and parameter.dtype == torch.bfloat16 for parameter in parameters)
    is_small = sum(parameter.nbytes for parameter in parameters) <= _LARGEST_MODEL
    if not is_bfloat16_on_cpu or not is_small:
        return False
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _replace_norms(model: Any, norm_class: type[torch.nn.RMSNorm]) -> None:
    """transformers writes a Llama-like norm as seven operations, each of which reads and writes the whole stream."""
    for name, module in list(model.named_modules()):
        if type(module).__name__ in (f"{family}RMSNorm" for family in _LIKE_LLAMA):
            fused = norm_class(module.weight.shape, module.variance_epsilon)
            fused.weight = module.weight
            model.set_submodule(name, fused)


def _can_fuse_silu(module: Any) -> bool:
    """An adapter on `gate_proj` must add to its output before the SiLU, so such a layer cannot apply that itself."""
    is_llama_mlp = type(module).__name__ in (f"{family}MLP" for family in _LIKE_LLAMA)
    return is_llama_mlp and module.config.hidden_act == "silu" and type(module.gate_proj) is torch.nn.Linear


def _packed(weight: Tensor) -> Tensor:
    """Models that share a matrix, as those of several adapters do, share its packed copy too.

    Whatever holds a copy also holds the matrix, so no other matrix can take that address while the copy lives.
    """
    place = (weight.data_ptr(), weight.shape, weight.stride())
    packed = _PACKED.get(place)
    if packed is None:
        packed = _PACKED[place] = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
    return packed


def _pack_matrices(model: Any) -> None:
    for module in model.modules():
        if type(module) is torch.nn.Linear and module.weight.dtype == torch.bfloat16:
            module.__class__ = _Prepacked
            module.packed = _packed(module.weight)
        elif _can_fuse_silu(module):
            module.gate_proj.silu = True
            module.forward = MethodType(_gated_mlp, module)


def prepack(model: Any) -> Any:
    """Rewrite a model in place, if that makes it faster, and return it.

    Gradients of activations stay right, but the model can no longer be trained: the packed matrices are copies that
    do not follow the weights. So only a model that the engine has loaded for itself may be prepacked.
    """
    model.requires_grad_(False)
    is_spread_over_devices = any(hasattr(module, "_hf_hook") for module in model.modules())
    if is_spread_over_devices:
        return model
    if model.device.type == "cuda":
        _replace_norms(model, torch.nn.RMSNorm)
    elif _gains_from_prepacking(model):
        _replace_norms(model, _Norm)
        _pack_matrices(model)
    return model
