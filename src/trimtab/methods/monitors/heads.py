"""The weights with which a monitor turns one layer's activation at a token into that token's values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

if TYPE_CHECKING:
    import torch

Matrix = Float[np.ndarray, "inputs+1 outputs"]
"""A linear map, whose last row is its bias."""

_LINEAR = "heads"


@dataclass(frozen=True)
class MonitorHeads:
    """The probes of one layer."""

    linear: Float[np.ndarray, "width+1 3"]
    """The linear probe, and the two heads of the attention probe."""
    networks: Mapping[str, tuple[Matrix, ...]] = field(default_factory=dict)
    """The layers of each probe that is a network, by its name. There is a ReLU between each two."""

    def arrays(self) -> dict[str, np.ndarray]:
        """The weights by the names under which they are stored."""
        arrays = {_LINEAR: self.linear[None]}
        for name, matrices in self.networks.items():
            arrays |= {f"{name}.{index}": matrix for index, matrix in enumerate(matrices)}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "MonitorHeads":
        names = [key.partition(".")[0] for key in arrays if key != _LINEAR]
        networks = {
            name: tuple(arrays[f"{name}.{index}"] for index in range(names.count(name))) for name in sorted(set(names))
        }
        return cls(arrays[_LINEAR][0], networks)

    def module(self, device: "torch.device | str") -> "torch.nn.Module":
        """A module on this device, which maps float32 activations [..., width] to values [..., values]."""
        from trimtab.methods.monitors.token_heads import TokenHeads

        return TokenHeads(self.linear, self.networks).to(device)
