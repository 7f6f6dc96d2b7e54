"""Probes: small models that predict a label from activations."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np
from jaxtyping import Float

from trimtab.core.spec import Registry
from trimtab.stats.intervals import auroc

Features = Float[np.ndarray, "examples width"]
Outputs = Float[np.ndarray, "examples outputs"]
"""A logit for each class, or a prediction for each number."""

PENALTIES = (1000.0, 100.0, 10.0, 1.0)
"""The strongest first, so that it wins a tie."""

_UNSEEN = -30.0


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


class Probe(Protocol):
    def __call__(self, features: Features, targets: np.ndarray, task: Task, penalty: float) -> Linear: ...


PROBES: Registry[Probe] = Registry("probe")


def standardised(features: Features) -> tuple[Features, np.ndarray, np.ndarray]:
    """A few coordinates of the residual stream are far larger than the rest, and would take over the fit."""
    mean, scale = features.mean(axis=0, dtype=np.float64), features.std(axis=0, dtype=np.float64)
    scale[scale <= 1e-6 * np.abs(mean)] = np.inf  # It is constant, but for rounding.
    return ((features - mean) / scale).astype(np.float32), mean, scale


@contextmanager
def _for_a_fixed_time() -> Iterator[None]:
    """Fits have a fixed number of steps, and the select split judges what they reach."""
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings(category=ConvergenceWarning, action="ignore"):
        yield


@cache
def _thread_pools() -> Any:
    """The thread pools of NumPy and SciPy. Finding them takes longer than a small fit, so they are found once."""
    import scipy.linalg  # noqa: F401  Only the pools of libraries that are loaded can be found.
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def _of_classes(task: Task, seen: np.ndarray, weights: np.ndarray, bias: np.ndarray) -> Linear:
    every, offsets = np.zeros((len(task.names), weights.shape[1]), np.float32), np.full(len(task.names), _UNSEEN)
    every[seen], offsets[seen] = weights, bias - bias.min()
    return Linear(every, offsets, task.metric == "auroc")


@PROBES.register("logistic")
def logistic(features: Features, targets: np.ndarray, task: Task, penalty: float) -> Linear:
    from sklearn.linear_model import LogisticRegression

    standard, mean, scale = standardised(features)
    seen = np.unique(targets)
    weights, bias = np.zeros((len(seen), features.shape[1])), np.zeros(len(seen))
    if len(seen) > 1:
        # L-BFGS alternates between NumPy's and SciPy's BLAS, whose idle threads spin against each other.
        with _for_a_fixed_time(), _thread_pools().limit(limits=1, user_api="blas"):
            fitted = LogisticRegression(C=1 / penalty, max_iter=100).fit(standard, targets)
        own = slice(len(seen) - len(fitted.coef_), None)  # For two classes there is only the second's row.
        weights[own], bias[own] = fitted.coef_ / scale, fitted.intercept_
    return _of_classes(task, seen, weights, bias - weights @ mean)


@PROBES.register("mass_mean")
def mass_mean(features: Features, targets: np.ndarray, task: Task, penalty: float) -> Linear:
    """The nearest class mean. For two classes, that is the difference of their means (Marks and Tegmark 2023)."""
    seen, centre = np.unique(targets), features.mean(axis=0, dtype=np.float64)
    means = np.stack([features[targets == label].mean(axis=0, dtype=np.float64) for label in seen]) - centre
    return _of_classes(task, seen, means, -means @ centre - (means**2).sum(axis=1) / 2)


@PROBES.register("ridge")
def ridge(features: Features, targets: np.ndarray, task: Task, penalty: float) -> Linear:
    from sklearn.linear_model import Ridge

    standard, mean, scale = standardised(features)
    fitted = Ridge(alpha=10 * penalty).fit(standard.astype(np.float64), task.matrix(targets))
    weights = np.atleast_2d(fitted.coef_) / scale
    return Linear(weights.astype(np.float32), fitted.intercept_ - weights @ mean, task.metric == "auroc")


def mlp(features: Features, targets: np.ndarray, task: Task) -> Callable[[Features], Outputs]:
    """It can find what is there but not linear. It has no direction."""
    from sklearn.neural_network import MLPClassifier, MLPRegressor

    standard, mean, scale = standardised(features)
    epochs = int(np.clip(200_000 / len(features), 30, 400))
    options: Any = {"hidden_layer_sizes": [256], "max_iter": epochs, "learning_rate_init": 0.002, "random_state": 0}
    with _for_a_fixed_time():
        if task.numeric:
            centre, spread = targets.mean(axis=0), targets.std(axis=0) + 1e-12
            fitted = MLPRegressor(**options).fit(standard, ((targets - centre) / spread).squeeze())
        else:
            fitted = MLPClassifier(**options).fit(standard, targets)

    def predict(new: Features) -> Outputs:
        new = ((new - mean) / scale).astype(np.float32)
        if task.numeric:
            return fitted.predict(new).reshape(len(new), -1) * spread + centre
        outputs = np.full((len(new), len(task.names)), _UNSEEN)
        outputs[:, fitted.classes_] = np.log(fitted.predict_proba(new)[:, : len(fitted.classes_)] + 1e-12)
        return outputs

    return predict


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


def tuned(method: str, task: Task, train: Labelled, select: Labelled) -> Tuned:
    found = []
    for penalty in PENALTIES[:1] if method == "mass_mean" else PENALTIES:
        probe = PROBES[method](train.features, train.targets, task, penalty)
        found.append(Tuned(probe, penalty, task.score(select.targets, probe(select.features))))
    return max(found, key=lambda one: np.nan_to_num(one.score, nan=-np.inf))
