"""A probe with one classifier for each variable of a state, which is linear or has one hidden layer."""

from dataclasses import dataclass
from itertools import pairwise
from math import ceil

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from trimtab.kinds.world.sample import UNLABELLED

_BATCH = 512
_EPOCHS, _FEWEST_STEPS = 8, 200
_RATE = 0.2
"""Times the inverse square root of the width, so that a step moves the logits alike in any model."""
_WEIGHT_DECAY = 0.01


@dataclass(frozen=True)
class StateProbe:
    """Affine maps, with a ReLU between any two. The last gives a logit for each label of each variable."""

    weights: list[Float[Tensor, "outputs inputs"]]
    biases: list[Float[Tensor, " outputs"]]
    variables: int

    def logits(self, states: Float[Tensor, "steps width"]) -> Float[Tensor, "steps labels variables"]:
        for index, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            states = linear(states.relu() if index else states, weight, bias)
        return states.unflatten(1, (-1, self.variables))

    def to(self, device: torch.device | str) -> "StateProbe":
        weights, biases = ([tensor.to(device) for tensor in part] for part in (self.weights, self.biases))
        return StateProbe(weights, biases, self.variables)

    def predictions(self, states: Float[Tensor, "steps width"], among: list[int]) -> Int[np.ndarray, "steps variables"]:
        """Each variable's likeliest label, among those with these indices."""
        device = self.weights[0].device
        logits = (self.logits(part.to(device, torch.float32)) for part in states.split(8 * _BATCH))
        best = torch.cat([part[:, among].max(dim=1).indices for part in logits])
        return np.array(among)[best.cpu().numpy()]

    @property
    def directions(self) -> Float[Tensor, "labels variables width"]:
        """Of a linear probe, the direction that raises the logit of each label of each variable."""
        (weight,) = self.weights
        return weight.unflatten(0, (-1, self.variables))


def _initial(sizes: list[int], variables: int, random: torch.Generator) -> StateProbe:
    """The last map starts at zero, so a linear probe's directions hold nothing but what it has learned."""
    weights = [torch.randn(outputs, inputs, generator=random) / inputs**0.5 for inputs, outputs in pairwise(sizes)]
    weights[-1].zero_()
    return StateProbe(weights, [torch.zeros(size) for size in sizes[1:]], variables)


def fit_probe(
    states: Float[Tensor, "steps width"], labels: Int[np.ndarray, "steps variables"], classes: int, hidden: int | None
) -> StateProbe:
    """Fit on the states' device, by AdamW on standardised states. The probe that is returned takes them as they are."""
    device, (count, width), variables = states.device, states.shape, labels.shape[1]
    states = states.float()
    spread, mean = torch.std_mean(states, dim=0)
    spread = torch.where(spread > 1e-6 * spread.max(), spread, torch.inf)  # A constant coordinate is left out.
    standard = (states - mean) / spread
    targets = torch.from_numpy(labels).to(device, torch.long)

    random = torch.Generator().manual_seed(0)
    sizes = [width, hidden, classes * variables] if hidden else [width, classes * variables]
    probe = _initial(sizes, variables, random).to(device)
    tensors = [tensor.requires_grad_() for tensor in (*probe.weights, *probe.biases)]
    optimiser = torch.optim.AdamW(tensors, lr=_RATE / width**0.5, weight_decay=_WEIGHT_DECAY)
    steps = max(_FEWEST_STEPS, ceil(_EPOCHS * count / _BATCH))
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)
    for rows in torch.randint(count, (steps, min(count, _BATCH)), generator=random).to(device):
        total = cross_entropy(probe.logits(standard[rows]), targets[rows], ignore_index=UNLABELLED, reduction="sum")
        (total / len(rows)).backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()

    weights, biases = ([tensor.detach() for tensor in part] for part in (probe.weights, probe.biases))
    weights[0] = weights[0] / spread
    biases[0] = biases[0] - weights[0] @ mean
    return StateProbe(weights, biases, variables)
