"""Predict a label from nothing but the lengths of its text. This is the simplest rival that a probe must beat."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from trimtab.methods.probes import PROBES, Features, Labelled, Linear, Outputs, Task, linear_method, tuned

Lengths = Float[np.ndarray, "examples measures"]
"""Several measures of each example's length, such as its characters and its tokens."""

_THRESHOLD_COUNTS = (0, 8, 64)
"""The numbers of thresholds that are tried for each measure. The fewest come first, so that they win a tie."""
_FOLDS = 3


@dataclass(frozen=True)
class Thresholds:
    """Some lengths, each of one measure, at which a prediction may step up or down."""

    measures: np.ndarray
    values: np.ndarray

    @classmethod
    def at_quantiles(cls, lengths: Lengths, count: int) -> "Thresholds":
        """Up to `count` thresholds for each measure, with about as many examples between each and the next."""
        shares = np.arange(count) / max(count, 1)
        by_measure = [np.unique(np.quantile(column, shares, method="lower")) for column in lengths.T]
        measures = np.repeat(np.arange(len(by_measure)), [len(values) for values in by_measure])
        return cls(measures, np.concatenate(by_measure))

    def features(self, lengths: Lengths) -> Features:
        """Each length, its logarithm, and whether it exceeds each threshold.

        A linear probe on these can follow any shape, such as a class whose texts are either very short or very long.
        """
        exceeds = lengths[:, self.measures] > self.values
        return np.hstack([lengths, np.log1p(lengths), exceeds]).astype(np.float32)


@dataclass(frozen=True)
class LengthProbe:
    """A linear probe on lengths and their thresholds."""

    thresholds: Thresholds
    linear: Linear
    penalty: float

    def __call__(self, lengths: Lengths) -> Outputs:
        return self.linear(self.thresholds.features(lengths))


def fit_length_probe(task: Task, train: Labelled, select: Labelled, device: str = "cpu") -> LengthProbe:
    """The features of `train` and `select` are lengths. The select split chooses the thresholds and the penalty."""
    candidates = []
    for count in _THRESHOLD_COUNTS:
        thresholds = Thresholds.at_quantiles(train.features, count)
        fitting = Labelled(thresholds.features(train.features), train.targets)
        choosing = Labelled(thresholds.features(select.features), select.targets)
        fit = tuned(linear_method(task), task, fitting, choosing, device)
        candidates.append((np.nan_to_num(fit.score, nan=-np.inf), LengthProbe(thresholds, fit.probe, fit.penalty)))
    _, best = max(candidates, key=lambda candidate: candidate[0])
    return best


def cross_validated(
    probe: LengthProbe, task: Task, train: Labelled, groups: Sequence[str], device: str = "cpu"
) -> Outputs | None:
    """Each train example's outputs from a probe like this one that never saw its group. None if there is one group."""
    _, group_of = np.unique(np.asarray(groups), return_inverse=True)
    if not group_of.any():
        return None
    fold_of = group_of % _FOLDS
    features = probe.thresholds.features(train.features)
    fit_probe = PROBES[linear_method(task)]
    outputs = np.zeros((len(features), len(task.names)))
    for fold in np.unique(fold_of):
        left_out = fold_of == fold
        linear = fit_probe(features[~left_out], train.targets[~left_out], task, probe.penalty, device)
        outputs[left_out] = linear(features[left_out])
        if task.metric == "auroc":  # An AUROC ranks all folds together, so their probes' offsets must not differ.
            outputs[left_out] -= linear(features[~left_out]).mean(axis=0)
    return outputs
