"""Fit a probe at every layer and position, and choose the one that does best on the select split."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
from pydantic import Field
from safetensors.numpy import load_file, save_file

from trimtab.core.artifact import Tested
from trimtab.core.edit import Direction, Gate
from trimtab.core.errors import BadInput
from trimtab.core.files import finite
from trimtab.core.result import Result
from trimtab.evaluate.probe_dataset import ProbeDataset
from trimtab.evaluate.probe_device import fitting_device
from trimtab.methods.probe_controls import expected_layer
from trimtab.methods.probes import Linear, Task, mlp, tuned_by_layer
from trimtab.stages.activations import Activations
from trimtab.stages.directions import Directions, DirectionsResult, save_directions
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

_PROBE = "probe.safetensors"
_MLP_LAYERS = 4


class ProbeScore(Result):
    """The select score of the probe at one layer and position, with the penalty that did best there."""

    layer: int
    position: str
    penalty: float
    score: float


class ChosenProbe(ProbeScore):
    """The probe with the highest select score."""

    direction: str
    """The name of its direction."""


class MlpScore(Result):
    """The select score of an MLP at one layer."""

    layer: int
    score: float | None


class ProbesResult(DirectionsResult):
    """What the probes predict, how each did on the select split, and which one was chosen."""

    probe_method: str = Field(alias="probe")
    names: list[str]
    """The names of the classes, or of the numeric targets."""
    numeric: bool
    metric: str
    train_examples: int
    curve: list[ProbeScore]
    chosen: ChosenProbe
    expected_layer: float | None
    mlp_curve: list[MlpScore]


class Probes(Directions):
    """A direction for each probe, and the whole of the chosen probe.

    A probe with several outputs has a direction with a row for each output.
    """

    result: ProbesResult

    @property
    def task(self) -> Task:
        return Task(tuple(self.result.names), self.result.numeric)

    @property
    def chosen(self) -> ChosenProbe:
        return self.result.chosen

    @property
    def site(self) -> tuple[int, str]:
        """The layer and position that the chosen probe reads."""
        return self.chosen.layer, self.chosen.position

    @property
    def probe(self) -> Linear:
        """The chosen probe."""
        return Linear(**load_file(self.folder / _PROBE), binary=self.task.metric == "auroc")

    @property
    def gate(self) -> Gate:
        """The chosen probe, which must have two classes, as a gate that lets an edit act on the second class."""
        probe = self.probe
        return Gate(self.chosen.layer, probe.direction, float(probe.bias[1] - probe.bias[0]))

    def training(self, split: TrainSplit, activations: Activations | None) -> ProbeDataset:
        """Those rows of the train split that the probes were fitted on."""
        return ProbeDataset(split.rows, self.task, activations, self.result.train_examples)

    def as_tested(self) -> Tested:
        return Tested("probe", self.files[_PROBE], self.chosen.layer)


def require_a_score(task: Task, select: SelectSplit) -> None:
    """Refuse a select split on which even a perfect probe would have no score."""
    targets = ProbeDataset(select.rows, task).targets
    perfect_score = task.score(targets, task.matrix(targets))
    if not np.isfinite(perfect_score):
        raise BadInput("The select split has only one class, or one value of a target, so no probe can be chosen.")


def _mlp_curve(
    train: ProbeDataset, select: ProbeDataset, layers: Sequence[int], best: ProbeScore, device: str
) -> list[MlpScore]:
    """An MLP is slow to fit, so there is one only at the best probe's layer and at a few evenly spaced ones."""
    spaced_indices = np.linspace(0, len(layers) - 1, _MLP_LAYERS + 1).round().astype(int)[1:]
    spaced_layers = {layers[index] for index in spaced_indices}
    curve = []
    for layer in sorted({best.layer, *spaced_layers}):
        fitting = train.at(layer, best.position)
        choosing = select.at(layer, best.position)
        predict = mlp(fitting.features, fitting.targets, train.task, device)
        score = train.task.score(choosing.targets, predict(choosing.features))
        curve.append(MlpScore(layer=layer, score=finite(score)))
    return curve


def _direction(probe: Linear, layer: int, position: str, residual_norm: float) -> Direction:
    vector = np.ascontiguousarray(probe.direction, np.float32)
    # A probe's weights are per unit of activation, so they are scaled to unit length lest small ones count as zero.
    length = np.linalg.norm(vector) or 1
    return Direction(layer, position, vector / length, residual_norm)


@stage(Probes, role="fit")
def probes(
    ctx: StageContext,
    folder: Path,
    model: Model,
    train_split: TrainSplit,
    activations: Activations,
    select_split: SelectSplit,
    select_activations: Activations,
    task: Task,
    method: str,
    layers: Sequence[int],
    limit: int,
    with_mlp: bool = True,
) -> ProbesResult:
    """Fit probes on at most `limit` train examples. The select split chooses the layer, position and penalty."""
    train = ProbeDataset(train_split.rows, task, activations, limit)
    select = ProbeDataset(select_split.rows, task, select_activations)
    sites = [(layer, position) for layer in layers for position in activations.positions]
    device = fitting_device(ctx, model)
    features = ((train.at(*site), select.at(*site)) for site in ctx.progress.track(sites, "Fitting"))
    of_one_width = groupby(features, key=lambda splits: splits[0].features.shape[1])
    tuned = [fit for _, alike in of_one_width for fit in tuned_by_layer(method, task, alike, device)]
    fits = dict(zip(sites, tuned, strict=True))

    curve = [
        ProbeScore(layer=layer, position=position, penalty=fit.penalty, score=fit.score)
        for (layer, position), fit in fits.items()
        if np.isfinite(fit.score)
    ]
    if not curve:
        raise BadInput(f"The {method} probe gives no finite score at any layer. Try another `probe.method`.")
    best = max(curve, key=lambda point: point.score)
    best_probe = fits[best.layer, best.position].probe
    save_file({"weights": np.ascontiguousarray(best_probe.weights), "bias": best_probe.bias}, folder / _PROBE)

    norms = activations.residual_norms().tolist()
    directions = [_direction(fit.probe, layer, position, norms[layer]) for (layer, position), fit in fits.items()]
    saved = save_directions(folder, f"{method} probe", directions)
    by_layer = [point for point in curve if point.position == best.position]
    return ProbesResult(
        **dict(saved),
        probe_method=method,
        names=list(task.names),
        numeric=task.numeric,
        metric=task.metric,
        train_examples=len(train.kept),
        curve=curve,
        chosen=ChosenProbe(**dict(best), direction=f"{best.layer}@{best.position}"),
        expected_layer=expected_layer([point.layer for point in by_layer], [point.score for point in by_layer]),
        mlp_curve=_mlp_curve(train, select, layers, best, device) if with_mlp else [],
    )
