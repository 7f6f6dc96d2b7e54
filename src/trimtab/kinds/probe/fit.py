"""Fit a probe at every layer and position, and freeze the one that does best on the select split."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from trimtab.core.edit import Direction, Gate
from trimtab.core.errors import BadInput
from trimtab.core.files import Record, finite
from trimtab.evaluate.probe_dataset import ProbeDataset
from trimtab.methods.probe_controls import expected_layer
from trimtab.methods.probes import Linear, Task, mlp, tuned
from trimtab.stages.activations import Activations
from trimtab.stages.directions import Directions, save_directions
from trimtab.stages.sets import SelectSplit, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

_PROBE = "probe.safetensors"
_MLP_LAYERS = 4


class Probes(Directions):
    """Each probe's weights are a direction, with a row for each output where there are several."""

    @property
    def task(self) -> Task:
        return Task(tuple(self.facts["names"]), self.facts["numeric"])

    @property
    def chosen(self) -> Record:
        return self.facts["chosen"]

    @property
    def site(self) -> tuple[int, str]:
        return self.chosen["layer"], self.chosen["position"]

    @property
    def probe(self) -> Linear:
        return Linear(**load_file(self.folder / _PROBE), binary=self.task.metric == "auroc")

    @property
    def gate(self) -> Gate:
        return Gate(self.site[0], self.probe.direction, float(self.probe.bias[1] - self.probe.bias[0]))

    def training(self, split: TrainSplit, activations: Activations | None) -> ProbeDataset:
        return ProbeDataset(split.rows, self.task, activations, self.facts["train_examples"])


def require_a_score(task: Task, select: SelectSplit) -> None:
    """Refuse a select split on which even a perfect probe would have no score."""
    targets = ProbeDataset(select.rows, task).targets
    if not np.isfinite(task.score(targets, task.matrix(targets))):
        raise BadInput("The select split has only one class, or one value of a target, so no probe can be chosen.")


def _mlp_curve(train: ProbeDataset, select: ProbeDataset, layers: Sequence[int], chosen: Record) -> list[Record]:
    spaced = np.array(layers)[np.linspace(0, len(layers) - 1, _MLP_LAYERS + 1).round().astype(int)[1:]]
    curve = []
    for layer in sorted({chosen["layer"], *spaced.tolist()}):
        own, other = (side.at(layer, chosen["position"]) for side in (train, select))
        outputs = mlp(own.features, own.targets, train.task)(other.features)
        curve.append({"layer": layer, "score": finite(train.task.score(other.targets, outputs))})
    return curve


# TODO(redesign) @stage(Probes, version=0)
def probes(
    ctx: StageContext,
    folder: Path,
    train_split: TrainSplit,
    activations: Activations,
    select_split: SelectSplit,
    select_activations: Activations,
    task: Task,
    method: str,
    layers: Sequence[int],
    limit: int,
) -> Record:
    train = ProbeDataset(train_split.rows, task, activations, limit)
    select, norms = ProbeDataset(select_split.rows, task, select_activations), activations.residual_norms()
    sites = [(layer, position) for layer in layers for position in activations.positions]
    fits = {
        site: tuned(method, task, train.at(*site), select.at(*site)) for site in ctx.progress.track(sites, "Fitting")
    }
    curve: list[Record] = [
        {"layer": layer, "position": position, "penalty": fit.penalty, "score": fit.score}
        for (layer, position), fit in fits.items()
        if np.isfinite(fit.score)
    ]
    if not curve:
        raise BadInput(f"The {method} probe gives no finite score at any layer. Try another `probe.method`.")
    chosen: Record = max(curve, key=lambda point: point["score"])
    best = fits[chosen["layer"], chosen["position"]].probe
    save_file({"weights": np.ascontiguousarray(best.weights), "bias": best.bias}, folder / _PROBE)
    found = []
    for (layer, position), fit in fits.items():
        vector = np.ascontiguousarray(fit.probe.direction, np.float32)
        # A probe's weights are per unit of activation, so only their direction says whether they are zero.
        found.append(Direction(layer, position, vector / (np.linalg.norm(vector) or 1), float(norms[layer])))
    own: list[Record] = [point for point in curve if point["position"] == chosen["position"]]
    return save_directions(folder, f"{method} probe", found) | {
        "probe": method,
        "names": task.names,
        "numeric": task.numeric,
        "metric": task.metric,
        "train_examples": len(train.kept),
        "curve": curve,
        "chosen": chosen | {"direction": f"{chosen['layer']}@{chosen['position']}"},
        "expected_layer": expected_layer([point["layer"] for point in own], [point["score"] for point in own]),
        "mlp_curve": _mlp_curve(train, select, layers, chosen),
    }
