"""Probes: small models that predict a label from activations."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

import numpy as np
from jaxtyping import Float

from trimtab.core.spec import Registry
from trimtab.stats.intervals import auroc

Features = Float[np.ndarray, "examples width"]
ByLayer = Float[np.ndarray, "layers examples width"]
Outputs = Float[np.ndarray, "examples outputs"]
"""A logit for each class, or a prediction for each number."""

PENALTIES = (1000.0, 100.0, 10.0, 1.0)
"""The strongest first, so that it wins a tie."""

_UNSEEN = -30.0
"""The logit of a class that a probe was given no example of."""
_ALPHA_PER_PENALTY = 10
_FEATURE_COPIES = 4
"""About how many copies of a layer's features are held while it is read, stacked and standardised."""
_WORKING_COPIES = 8
"""About how many copies of a fit's weights and outputs a solver holds at once."""


@dataclass(frozen=True)
class Task:
    """Targets are indices into `names`, or with `numeric`, a column of numbers for each name."""

    names: tuple[str, ...]
    numeric: bool = False

    @property
    def metric(self) -> str:
        return "r2" if self.numeric else "auroc" if len(self.names) == 2 else "accuracy"

    def score(self, targets: np.ndarray, outputs: Outputs) -> float:
        """NaN where it is not defined, as for an AUROC of one class."""
        if self.numeric:
            spread = targets.var(axis=0)
            return float(np.mean(1 - ((outputs - targets) ** 2).mean(axis=0) / spread)) if spread.all() else np.nan
        if self.metric == "accuracy":
            return float(np.mean(outputs.argmax(axis=1) == targets))
        return auroc(targets == 1, outputs[:, 1] - outputs[:, 0])

    def chance(self, targets: np.ndarray) -> float:
        """The best score that can be had without looking at the activations."""
        if self.numeric:
            return 0
        if self.metric == "auroc":
            return 0.5
        return np.unique_counts(targets).counts.max() / len(targets)

    def matrix(self, targets: np.ndarray) -> Outputs:
        return targets if self.numeric else (targets[:, None] == np.arange(len(self.names))).astype(np.float64)

    def numbers_per_fit(self, examples: int, width: int) -> int:
        """About how many numbers one probe takes in memory while it is fitted, beside its features."""
        return _WORKING_COPIES * len(self.names) * (examples + width)


BINARY = Task(("false", "true"))


@dataclass(frozen=True)
class Linear:
    weights: Float[np.ndarray, "outputs width"]
    bias: Float[np.ndarray, " outputs"]
    binary: bool = False

    def __call__(self, features: Features) -> Outputs:
        return features @ self.weights.T + self.bias

    @property
    def direction(self) -> Float[np.ndarray, "*outputs width"]:
        """Toward the second of two classes, or along one number. Otherwise a row for each output."""
        return self.weights[1] - self.weights[0] if self.binary else self.weights.squeeze()


@dataclass(frozen=True)
class Linears:
    """A linear probe for each layer, penalty and set of targets."""

    weights: Float[np.ndarray, "layers penalties sets outputs width"]
    bias: Float[np.ndarray, "layers penalties sets outputs"]
    binary: bool

    def at(self, layer: int = 0, penalty: int = 0, targets: int = 0) -> Linear:
        """The probe with these indices. It is a copy, so keeping it does not keep the others in memory."""
        index = layer, penalty, targets
        return Linear(self.weights[index].copy(), self.bias[index].copy(), self.binary)

    def outputs(self, features: ByLayer, device: str) -> Float[np.ndarray, "layers penalties sets examples outputs"]:
        """What each probe gives on its own layer's features."""
        from trimtab.methods.solvers.linear import products

        layers, _, width = features.shape
        by_row = products(self.weights.reshape(layers, -1, width), features, device)
        return (by_row.reshape(*self.bias.shape, -1) + self.bias[..., None]).swapaxes(-1, -2)


class FitMany(Protocol):
    def __call__(
        self, features: ByLayer, target_sets: np.ndarray, task: Task, penalties: Sequence[float], device: str
    ) -> Linears:
        """Fit every layer with every penalty to every set of targets. All sets must have the same classes."""


@dataclass(frozen=True)
class Probe:
    """A sort of linear probe."""

    fit_many: FitMany
    penalties: Sequence[float]
    """Those that the select split chooses from."""

    def __call__(
        self, features: Features, targets: np.ndarray, task: Task, penalty: float, device: str = "cpu"
    ) -> Linear:
        """Fit one probe."""
        return self.fit_many(features[None], targets[None], task, [penalty], device).at()


PROBES: Registry[Probe] = Registry("probe")


def _probe(name: str, penalties: Sequence[float] = PENALTIES) -> Callable[[FitMany], Probe]:
    """Register a function as the probe of this name."""
    return lambda fit_many: PROBES.register(name)(Probe(fit_many, penalties))


def linear_method(task: Task) -> str:
    """The name of the usual linear probe for a task."""
    return "ridge" if task.numeric else "logistic"


def _of_classes(
    solve: Callable[..., tuple[np.ndarray, np.ndarray]],
    features: ByLayer,
    target_sets: np.ndarray,
    task: Task,
    penalties: Sequence[float],
    device: str,
) -> Linears:
    """Solve for the classes that have examples, and give the others a logit so low that they are never predicted."""
    layers, _, width = features.shape
    fits = layers, len(penalties), len(target_sets)
    weights = np.zeros((*fits, len(task.names), width), np.float32)
    bias = np.full((*fits, len(task.names)), _UNSEEN)
    seen = np.unique(target_sets)
    bias[..., seen] = 0
    if len(seen) > 1:
        is_of_class = target_sets[:, None] == seen[:, None]
        seen_weights, seen_bias = solve(features, is_of_class, penalties, device)
        seen_bias = seen_bias.reshape(*fits, len(seen))
        weights[..., seen, :] = seen_weights.reshape(*fits, len(seen), width)
        bias[..., seen] = seen_bias - seen_bias.min(axis=-1, keepdims=True)
    return Linears(weights, bias, task.metric == "auroc")


@_probe("logistic")
def logistic(
    features: ByLayer, target_sets: np.ndarray, task: Task, penalties: Sequence[float], device: str
) -> Linears:
    """Logistic regression on standardised features."""
    from trimtab.methods.solvers import linear

    return _of_classes(linear.logistic, features, target_sets, task, penalties, device)


@_probe("mass_mean", penalties=PENALTIES[:1])
def mass_mean(
    features: ByLayer, target_sets: np.ndarray, task: Task, penalties: Sequence[float], device: str
) -> Linears:
    """The nearest class mean. For two classes, that is the difference of their means (Marks and Tegmark 2023)."""
    from trimtab.methods.solvers import linear

    return _of_classes(linear.mass_mean, features, target_sets, task, penalties, device)


@_probe("ridge")
def ridge(features: ByLayer, target_sets: np.ndarray, task: Task, penalties: Sequence[float], device: str) -> Linears:
    """Ridge regression on standardised features. Each class is a column of ones and zeros."""
    from trimtab.methods.solvers import linear

    numbers = np.stack([task.matrix(targets).T for targets in target_sets])
    alphas = [_ALPHA_PER_PENALTY * penalty for penalty in penalties]
    weights, bias = linear.ridge(features, numbers, alphas, device)
    shape = len(features), len(penalties), len(target_sets), len(task.names)
    return Linears(weights.reshape(*shape, -1), bias.reshape(shape), task.metric == "auroc")


def mlp(features: Features, targets: np.ndarray, task: Task, device: str = "cpu") -> Callable[[Features], Outputs]:
    """It can find what is there but not linear. It has no direction."""
    from trimtab.methods.solvers.mlp import fit_mlp

    if not task.numeric:
        return fit_mlp(features, task.matrix(targets), device, numeric=False)
    centre = targets.mean(axis=0)
    spread = targets.std(axis=0) + 1e-12
    predict = fit_mlp(features, (targets - centre) / spread, device, numeric=True)
    return lambda new: predict(new) * spread + centre


@dataclass(frozen=True)
class Labelled:
    features: Features
    targets: np.ndarray


@dataclass(frozen=True)
class Tuned:
    probe: Linear
    penalty: float
    score: float
    """On the select split."""


def _stacked(layers: Sequence[Labelled]) -> ByLayer:
    """A layer that is alone may be very large, so it is not copied."""
    return layers[0].features[None] if len(layers) == 1 else np.stack([layer.features for layer in layers])


def _tuned_together(probe: Probe, task: Task, layers: Sequence[tuple[Labelled, Labelled]], device: str) -> list[Tuned]:
    train, select = zip(*layers, strict=True)
    fitted = probe.fit_many(_stacked(train), train[0].targets[None], task, probe.penalties, device)
    select_outputs = fitted.outputs(_stacked(select), device)[:, :, 0]
    found = []
    for layer, by_penalty in enumerate(select_outputs):
        scores = [task.score(select[0].targets, outputs) for outputs in by_penalty]
        best = int(np.argmax(np.nan_to_num(scores, nan=-np.inf)))
        found.append(Tuned(fitted.at(layer, best), probe.penalties[best], scores[best]))
    return found


def layers_at_once(probe: Probe, task: Task, train: Labelled, select: Labelled, device: str) -> int:
    """How many layers of this size are fitted together."""
    from trimtab.methods.solvers.devices import batch_size

    examples = len(train.targets) + len(select.targets)
    width = train.features.shape[1]
    for_features = _FEATURE_COPIES * examples * width
    for_fits = len(probe.penalties) * task.numbers_per_fit(examples, width)
    return batch_size(device, for_features + for_fits)


def tuned_by_layer(
    method: str, task: Task, layers: Iterator[tuple[Labelled, Labelled]], device: str = "cpu"
) -> Iterator[Tuned]:
    """For each layer's train and select features, the probe whose penalty does best on the select split.

    The layers must have the same width and targets. As many as suit the device are read and fitted at once.
    """
    probe = PROBES[method]
    for first in layers:
        others = islice(layers, layers_at_once(probe, task, *first, device) - 1)
        yield from _tuned_together(probe, task, [first, *others], device)


def tuned(
    method: str, task: Task, train: Labelled, select: Labelled, device: str = "cpu", penalties: Sequence[float] = ()
) -> Tuned:
    """The probe whose penalty does best on the select split. With no `penalties`, the method's own are tried."""
    probe = PROBES[method]
    (best,) = _tuned_together(Probe(probe.fit_many, penalties or probe.penalties), task, [(train, select)], device)
    return best
