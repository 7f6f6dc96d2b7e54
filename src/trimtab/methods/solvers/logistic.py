"""Logistic regression for many layers, penalties and sets of labels in one solve.

The loss is scikit-learn's with `C = 1 / penalty`: the summed cross-entropy, plus half the penalty times the squared
weights. It is minimised by preconditioned conjugate gradients. A step reads the features twice, however many fits share
them, and forms no matrix of width by width.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from trimtab.methods.solvers.preconditioner import Preconditioner

_MOST_STEPS = 200
_STEPS_BETWEEN_CHECKS = 4
"""Asking whether every fit has finished waits for the device."""
_LEAST_GAIN = 3e-8
"""A fit has finished after two steps in a row that each lower its loss by less than this, in nats per example."""
_LINE_SEARCH_STEPS = 2
_TINY = 1e-30

Features = Float[Tensor, "layers examples width"]
Parameters = Float[Tensor, "layers fits outputs width+1"]
"""Each output's weights, followed by its bias."""
Logits = Float[Tensor, "layers fits outputs examples"]
PerFit = Float[Tensor, "layers fits 1 1"]


def _total(values: Tensor) -> PerFit:
    return values.sum(dim=(-2, -1), keepdim=True)


def _probabilities(logits: Logits) -> Logits:
    """Two classes have a single logit, which is that of the second."""
    return logits.sigmoid() if logits.shape[-2] == 1 else logits.softmax(dim=-2)


def _logits(parameters: Parameters, features: Features) -> Logits:
    rows = parameters.flatten(1, 2)
    logits = rows[..., :-1] @ features.mT + rows[..., -1:]
    return logits.view(*parameters.shape[:-1], -1)


def _cross_entropy_gradient(errors: Logits, features: Features) -> Parameters:
    rows = errors.flatten(1, 2)
    gradient = torch.cat([rows @ features, rows.sum(dim=-1, keepdim=True)], dim=-1)
    return gradient.view(*errors.shape[:-1], -1)


def _line_search(
    logits: Logits, change: Logits, labels: Tensor, penalty_slope: PerFit, penalty_curvature: PerFit
) -> PerFit:
    """The multiple of a change in the logits that lowers each fit's loss the most, by damped Newton steps.

    The loss's curvature grows by at most a factor of e for each unit that the logits move apart. The damping allows for
    that, so no step can raise the loss, and the host need not look at it (Sun and Tran-Dinh 2019).
    """
    largest_change = change.abs().amax(dim=(-2, -1), keepdim=True).clamp(min=_TINY)
    reach = largest_change if logits.shape[-2] == 1 else 2 * largest_change
    length = torch.zeros_like(reach)
    for _ in range(_LINE_SEARCH_STEPS):
        probabilities = _probabilities(logits.addcmul(length, change))
        slope = _total((probabilities - labels) * change) + penalty_slope + length * penalty_curvature
        weighted_change = probabilities * change
        mean_change = weighted_change.sum(dim=-2, keepdim=True)
        curvature = _total(weighted_change * (change - mean_change)) + penalty_curvature
        newton_step = -slope / curvature.clamp(min=_TINY)
        length = length + newton_step.sign() * (reach * newton_step.abs()).log1p() / reach
    return length


def solve_logistic(
    features: Features, labels: Float[Tensor, "fits outputs examples"], penalties: Float[Tensor, " fits"]
) -> Parameters:
    """Fit each penalty with its labels, at every layer. The features must be centred.

    `labels` has a one in the row of each example's class. For two classes, it has only the second class's row.
    A fit stands still once it has finished, so its result does not depend on the others in the batch.
    """
    layers, examples, width = features.shape
    fits, outputs, _ = labels.shape
    precondition = Preconditioner.of(features, penalties[:, None].expand(fits, outputs).flatten())
    is_weight = torch.arange(width + 1, device=features.device) < width  # The bias has no penalty.
    penalty = penalties[:, None, None] * is_weight

    parameters = features.new_zeros(layers, fits, outputs, width + 1)
    logits = features.new_zeros(layers, fits, outputs, examples)
    direction = last_scaled = torch.zeros_like(parameters)
    last_size = features.new_ones(layers, fits, 1, 1)
    was_small = has_finished = torch.zeros_like(last_size, dtype=torch.bool)
    for step in range(1, _MOST_STEPS + 1):
        penalty_gradient = penalty * parameters
        gradient = _cross_entropy_gradient(_probabilities(logits) - labels, features) + penalty_gradient
        scaled = precondition(gradient.flatten(1, 2)).view_as(gradient)

        # This is the rule of Polak and Ribière, which drops the last direction where it would do harm.
        size = _total(gradient * scaled)
        momentum = (size - _total(gradient * last_scaled)) / last_size.clamp(min=_TINY)
        direction = torch.where(has_finished, 0, momentum.clamp(min=0) * direction - scaled)
        last_scaled, last_size = scaled, size

        change = _logits(direction, features)
        penalty_slope = _total(penalty_gradient * direction)
        penalty_curvature = _total(penalty * direction.square())
        length = _line_search(logits, change, labels, penalty_slope, penalty_curvature)
        parameters.addcmul_(length, direction)
        logits.addcmul_(length, change)

        gain = -length * _total(gradient * direction) / 2
        is_small = gain < _LEAST_GAIN * examples
        has_finished = has_finished | (is_small & was_small)
        was_small = is_small
        if step % _STEPS_BETWEEN_CHECKS == 0 and has_finished.all():
            break
    return parameters
