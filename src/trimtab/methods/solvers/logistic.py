"""Logistic regression for many layers, penalties and sets of labels in one solve.

The loss is scikit-learn's with `C = 1 / penalty`: the summed cross-entropy, plus half the penalty times the squared
weights. It is minimised by preconditioned conjugate gradients. A step reads the features twice, however many fits share
them, and forms no matrix of width by width.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from trimtab.methods.solvers.preconditioner import Parameters, Preconditioner

_MOST_STEPS = 200
_STEPS_BETWEEN_CHECKS = 4
"""Asking which fits have finished waits for the device."""
_LEAST_GAIN = 3e-8
"""A fit has finished after two steps in a row that each lower its loss by less than this, in nats per example."""
_LINE_SEARCH_STEPS = 2
_TINY = 1e-30

Features = Float[Tensor, "layers examples width"]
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
    logits: Logits, change: Logits, labels: Logits, penalty_slope: PerFit, penalty_curvature: PerFit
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


@dataclass
class _Fits:
    """The fits that are under way. Every tensor has the fits as its second axis."""

    labels: Float[Tensor, "1 fits outputs examples"]
    penalty: Float[Tensor, "1 fits 1 width+1"]
    parameters: Parameters
    logits: Logits
    direction: Parameters
    """The direction of the last step."""
    scaled_gradient: Parameters
    """The preconditioned gradient before the last step."""
    gradient_size: PerFit
    """Its product with the plain gradient."""
    gained_little: Bool[Tensor, "layers fits 1 1"]
    has_finished: Bool[Tensor, "layers fits 1 1"]

    @classmethod
    def at_zero(cls, features: Features, labels: Tensor, penalties: Tensor) -> "_Fits":
        layers, examples, width = features.shape
        fits, outputs, _ = labels.shape
        is_weight = torch.arange(width + 1, device=features.device) < width  # The bias has no penalty.
        zeros = features.new_zeros(layers, fits, outputs, width + 1)
        none = features.new_zeros(layers, fits, 1, 1, dtype=torch.bool)
        return cls(
            labels=labels[None],
            penalty=penalties[None, :, None, None] * is_weight,
            parameters=zeros,
            logits=features.new_zeros(layers, fits, outputs, examples),
            direction=zeros,
            scaled_gradient=zeros,
            gradient_size=features.new_ones(layers, fits, 1, 1),
            gained_little=none,
            has_finished=none,
        )

    def only(self, fits: Int[Tensor, " kept"]) -> "_Fits":
        return _Fits(*(tensor[:, fits] for tensor in vars(self).values()))

    def step(self, features: Features, precondition: Preconditioner) -> None:
        """Move each fit that has not finished to the lowest point along its next direction."""
        penalty_gradient = self.penalty * self.parameters
        errors = _probabilities(self.logits) - self.labels
        gradient = _cross_entropy_gradient(errors, features) + penalty_gradient
        scaled_gradient = precondition(gradient)

        # This is the rule of Polak and Ribière, which drops the last direction where it would do harm.
        size = _total(gradient * scaled_gradient)
        momentum = (size - _total(gradient * self.scaled_gradient)) / self.gradient_size.clamp(min=_TINY)
        direction = torch.where(self.has_finished, 0, momentum.clamp(min=0) * self.direction - scaled_gradient)
        self.direction, self.scaled_gradient, self.gradient_size = direction, scaled_gradient, size

        change = _logits(direction, features)
        penalty_slope = _total(penalty_gradient * direction)
        penalty_curvature = _total(self.penalty * direction.square())
        length = _line_search(self.logits, change, self.labels, penalty_slope, penalty_curvature)
        self.parameters = self.parameters.addcmul(length, direction)
        self.logits.addcmul_(length, change)

        gain = -length * _total(gradient * direction) / 2
        gained_little = gain < _LEAST_GAIN * features.shape[1]
        self.has_finished = self.has_finished | (gained_little & self.gained_little)
        self.gained_little = gained_little


def solve_logistic(
    features: Features, labels: Float[Tensor, "fits outputs examples"], penalties: Float[Tensor, " fits"]
) -> Parameters:
    """Fit each penalty with its labels, at every layer. The features must be centred.

    `labels` has a one in the row of each example's class. For two classes, it has only the second class's row.
    A fit stands still once it has finished, so its result does not depend on the others in the batch. It leaves the
    batch when it has finished at every layer.
    """
    precondition = Preconditioner.of(features, penalties)
    fits = _Fits.at_zero(features, labels, penalties)
    solution = torch.zeros_like(fits.parameters)
    places = torch.arange(len(penalties), device=features.device)
    for _ in range(_MOST_STEPS // _STEPS_BETWEEN_CHECKS):
        for _ in range(_STEPS_BETWEEN_CHECKS):
            fits.step(features, precondition)
        solution[:, places] = fits.parameters
        finished_everywhere = fits.has_finished.all(dim=0).flatten().cpu()
        if finished_everywhere.all():
            break
        if finished_everywhere.any():
            running = (~finished_everywhere).nonzero().flatten().to(features.device)
            fits, precondition, places = fits.only(running), precondition.for_fits(running), places[running]
    return solution
