"""A monitor's heads as a torch module."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from trimtab.methods.monitors.poolings import NETWORK_COLUMNS


def _linear(matrix: Float[np.ndarray, "inputs+1 outputs"]) -> nn.Linear:
    """The matrix's last row is the bias."""
    layer = nn.Linear(len(matrix) - 1, matrix.shape[1], device="meta")
    layer.weight = nn.Parameter(torch.tensor(matrix[:-1].T).contiguous(), requires_grad=False)
    layer.bias = nn.Parameter(torch.tensor(matrix[-1]), requires_grad=False)
    return layer


def _network(matrices: Sequence[np.ndarray]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for matrix in matrices:
        layers += [_linear(matrix), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class TokenHeads(nn.Module):
    """Maps each token's activation to its values. No value decides a shape, so it can run in a CUDA graph."""

    def __init__(self, linear: Float[np.ndarray, "width+1 3"], networks: Mapping[str, Sequence[np.ndarray]]) -> None:
        super().__init__()
        self.linear = _linear(linear)
        self.networks = nn.ModuleDict({name: _network(matrices) for name, matrices in networks.items()})

    def forward(self, states: Float[Tensor, "*tokens width"]) -> Float[Tensor, "*tokens values"]:
        linear = self.linear(states)
        if not self.networks:
            return linear
        parts = [linear]
        for name, columns in NETWORK_COLUMNS.items():
            if name in self.networks:
                parts.append(self.networks[name](states))
            else:
                parts.append(linear.new_zeros((*linear.shape[:-1], columns.stop - columns.start)))
        return torch.cat(parts, dim=-1)
