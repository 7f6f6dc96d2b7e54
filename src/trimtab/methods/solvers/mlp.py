"""A network with one hidden layer, trained as scikit-learn's `MLPClassifier` and `MLPRegressor` train theirs."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from trimtab.methods.solvers.devices import to_device, to_host
from trimtab.methods.solvers.standardising import Standardised

_HIDDEN = 256
_BATCH = 200
_LEARNING_RATE = 0.002
_PENALTY = 1e-4
_EXAMPLES_SEEN = 200_000
_FEWEST_EPOCHS, _MOST_EPOCHS = 30, 400
_LEAST_GAIN, _PATIENCE = 1e-4, 10
"""Training stops early after more than this many epochs in a row that each gain less than this on the best loss."""


@dataclass(frozen=True)
class _Network:
    hidden_weights: Float[Tensor, "hidden width"]
    hidden_bias: Float[Tensor, " hidden"]
    output_weights: Float[Tensor, "outputs hidden"]
    output_bias: Float[Tensor, " outputs"]

    def __call__(self, features: Float[Tensor, "examples width"]) -> Float[Tensor, "examples outputs"]:
        hidden = linear(features, self.hidden_weights, self.hidden_bias).relu()
        return linear(hidden, self.output_weights, self.output_bias)


def _initial_layer(inputs: int, outputs: int, generator: torch.Generator, device: str) -> list[Tensor]:
    """Glorot's initial weights and bias. They are drawn on the CPU, so that every device starts alike."""
    bound = math.sqrt(6 / (inputs + outputs))
    drawn = [torch.empty(shape).uniform_(-bound, bound, generator=generator) for shape in ((outputs, inputs), outputs)]
    return [tensor.to(device).requires_grad_() for tensor in drawn]


def _squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    return (outputs - targets).square().mean() / 2


def fit_mlp(
    features: Float[np.ndarray, "examples width"],
    targets: Float[np.ndarray, "examples outputs"],
    device: str,
    *,
    numeric: bool,
) -> Callable[[np.ndarray], Float[np.ndarray, "examples outputs"]]:
    """A function from features to numbers, or to the logits of classes, for which `targets` has ones and zeros."""
    standard = Standardised.of(features, device)
    wanted = to_device(targets, device)
    examples, width = features.shape
    generator = torch.Generator().manual_seed(0)
    hidden_layer = _initial_layer(width, _HIDDEN, generator, device)
    output_layer = _initial_layer(_HIDDEN, targets.shape[1], generator, device)
    network = _Network(*hidden_layer, *output_layer)
    decay = _PENALTY / min(_BATCH, examples)
    optimiser = torch.optim.Adam([*hidden_layer, *output_layer], _LEARNING_RATE, weight_decay=decay, fused=True)
    loss_of = _squared_error if numeric else cross_entropy

    best_loss, epochs_without_gain = math.inf, 0
    for _ in range(int(np.clip(_EXAMPLES_SEEN / examples, _FEWEST_EPOCHS, _MOST_EPOCHS))):
        total_loss = wanted.new_zeros(())
        for rows in torch.randperm(examples, generator=generator).to(device).split(_BATCH):
            loss = loss_of(network(standard.values.index_select(0, rows)), wanted.index_select(0, rows))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total_loss += len(rows) * loss.detach()
        mean_loss = total_loss.item() / examples
        epochs_without_gain = 0 if mean_loss < best_loss - _LEAST_GAIN else epochs_without_gain + 1
        best_loss = min(best_loss, mean_loss)
        if epochs_without_gain > _PATIENCE:
            break
    return lambda new: to_host(network(standard.like(new)))
