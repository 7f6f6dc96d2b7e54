"""Probes that read a scalar mix of layers (Peters et al. 2018), through a network with one hidden layer.

The mix is a learned scale times a softmax-weighted sum of the layers. A mix of one layer is that layer. Several fits
are trained side by side on the same batches, and each has its own initial weights, targets and weights of examples.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy

from trimtab.methods.solvers.devices import batch_size, to_device, to_host

_BATCH = 64
_FEWEST_STEPS = 100
_LEARNING_RATE = 0.01
_MIX_LEARNING_RATE = 0.05
"""The mix has few parameters, and they must travel far for one layer to stand out."""
_WEIGHT_DECAY = 3.0

Features = Float[np.ndarray, "layers examples inputs"]
"""Every layer must have the same scale, or the mix's weights would follow the layers' norms."""
Parameters = Mapping[str, np.ndarray]
"""A `_Network`'s tensors, by name."""


@dataclass(frozen=True)
class _Network:
    mix_logits: Float[Tensor, "fits layers"]
    scale: Float[Tensor, "fits 1"]
    hidden_weights: Float[Tensor, "fits inputs hidden"]
    hidden_bias: Float[Tensor, "fits 1 hidden"]
    output_weights: Float[Tensor, "fits hidden classes"]
    output_bias: Float[Tensor, "fits 1 classes"]

    @classmethod
    def initial(cls, fits: int, layers: int, sizes: tuple[int, int, int], seed: int, device: str) -> "_Network":
        """The weights are drawn on the CPU, so that every device starts alike."""
        inputs, hidden, classes = sizes
        generator = torch.Generator().manual_seed(seed)
        tensors = [
            torch.zeros(fits, layers),
            torch.ones(fits, 1),
            torch.randn(fits, inputs, hidden, generator=generator) / math.sqrt(8 * inputs),
            torch.zeros(fits, 1, hidden),
            torch.randn(fits, hidden, classes, generator=generator) / math.sqrt(2 * hidden),
            torch.zeros(fits, 1, classes),
        ]
        return cls(*(tensor.to(device).requires_grad_() for tensor in tensors))

    def __call__(self, features: Float[Tensor, "layers batch inputs"]) -> Float[Tensor, "fits batch classes"]:
        layers, batch, inputs = features.shape
        if layers == 1:
            mixed = features.expand(len(self.scale), batch, inputs)
        else:
            mix = self.scale * self.mix_logits.softmax(dim=-1)
            mixed = (mix @ features.flatten(1)).view(-1, batch, inputs)
        hidden = torch.baddbmm(self.hidden_bias, mixed, self.hidden_weights).relu()
        return torch.baddbmm(self.output_bias, hidden, self.output_weights)

    def optimiser(self) -> torch.optim.Optimizer:
        groups: list[dict[str, Any]] = [
            {"params": [self.mix_logits], "lr": _MIX_LEARNING_RATE},
            {"params": [self.hidden_weights, self.output_weights], "weight_decay": _WEIGHT_DECAY},
            {"params": [self.scale, self.hidden_bias, self.output_bias]},
        ]
        return torch.optim.AdamW(groups, _LEARNING_RATE, weight_decay=0, fused=True)


def _batches(examples: int, seed: int, device: str) -> Iterator[Int[Tensor, " batch"]]:
    """The rows of each batch, epoch after epoch. The few that are left over in an epoch are passed over."""
    generator = torch.Generator().manual_seed(seed)
    size = min(_BATCH, examples)
    while True:
        order = torch.randperm(examples, generator=generator)
        yield from order[: examples // size * size].to(device).split(size)


def fit_mix(
    features: Features,
    targets: Int[np.ndarray, "fits examples"],
    weights: Float[np.ndarray, "fits examples"],
    *,
    classes: int,
    hidden: int,
    epochs: int,
    seed: int,
    device: str,
) -> Parameters:
    """Train each fit on its weighted cross-entropy, with a learning rate that falls evenly to zero.

    The same seed gives the same initial weights and batches for any layers, so that their scores differ less by chance.
    """
    layers, examples, inputs = features.shape
    stored = to_device(features, device, torch.float16)
    wanted = to_device(targets, device, torch.int64)
    importance = to_device(weights, device)
    network = _Network.initial(len(targets), layers, (inputs, hidden, classes), seed, device)
    optimiser = network.optimiser()
    steps = max(_FEWEST_STEPS, epochs * examples // _BATCH)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)
    for rows in islice(_batches(examples, seed, device), steps):
        logits = network(stored.index_select(1, rows).float())
        losses = cross_entropy(logits.flatten(0, 1), wanted.index_select(1, rows).flatten(), reduction="none")
        loss = losses @ importance.index_select(1, rows).flatten() / len(rows)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return {name: to_host(tensor.half()) for name, tensor in vars(network).items()}


def predict(parameters: Parameters, features: Features, device: str) -> Int[np.ndarray, "fits examples"]:
    """The class that each fit gives to each example."""
    network = _Network(**{name: to_device(array, device) for name, array in parameters.items()})
    layers, examples, inputs = features.shape
    size = batch_size(device, (layers + len(network.scale)) * inputs)
    parts = [network(to_device(features[:, at : at + size], device)).argmax(dim=-1) for at in range(0, examples, size)]
    return to_host(torch.cat(parts, dim=1))


def mix_weights(parameters: Parameters) -> Float[np.ndarray, "fits layers"]:
    """Each layer's share of each fit's mix."""
    return to_host(to_device(parameters["mix_logits"], "cpu").softmax(dim=-1))
