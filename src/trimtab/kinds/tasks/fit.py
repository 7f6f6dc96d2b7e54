"""Fit each task's probes: one on each layer alone, and one on the mix of the layers up to each."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trimtab.core.artifact import Tested
from trimtab.core.hashing import digest
from trimtab.core.result import Result
from trimtab.evaluate.probe_device import fitting_device
from trimtab.kinds.tasks.probes import Features, NamedArrays, Scaling, TaskArrays, Trainer, save_task
from trimtab.kinds.tasks.reading import SpanReader
from trimtab.kinds.tasks.rows import TaskRows, classes_of, task_names
from trimtab.kinds.tasks.spec import ProbeTraining
from trimtab.stages.activations import Activations
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit, Split, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext


class TaskFit(Result):
    name: str
    classes: list[str]
    spans: int
    """How many spans an example is about. It is 0 for a whole text."""
    train_examples: int
    layer: int
    """The layer whose probe does best on the select split."""
    select_accuracy: list[float]
    """At each layer."""
    mix_weights: list[list[float]]
    """For each refit, each layer's share of the mix of all layers."""

    def rows_in(self, split: Split) -> TaskRows:
        return TaskRows.of(split.rows, self.name, self.classes)


class SuiteFit(Result):
    layers: list[int]
    tasks: list[TaskFit]


class TaskProbes(TaskArrays):
    """For each task and layer N: `scaling.N`, the probe `layer.N`, and the probe `mix.N` on the layers up to N."""

    result: SuiteFit

    def as_tested(self) -> Tested:
        weights = {name: sha for name, sha in self.files.items() if name.endswith(".safetensors")}
        return Tested("suite of probes", digest(weights))

    def features(self, task: int, reader: SpanReader, rows: TaskRows, layers: Sequence[int]) -> Features:
        """The rows' activations, scaled as the task's probes take them."""
        scalings = {layer: Scaling(**self.part(task, f"scaling.{layer}")) for layer in layers}
        return np.stack([scaling(reader.at(rows, layer)) for layer, scaling in scalings.items()])


def _fit_task(
    name: str, trainer: Trainer, train: SpanReader, select_rows: TaskRows, select: SpanReader, layers: Sequence[int]
) -> tuple[TaskFit, dict[str, NamedArrays]]:
    from trimtab.methods.solvers.scalar_mix import mix_weights, predict

    rows = trainer.rows
    parts: dict[str, NamedArrays] = {}
    scaled, scores = [], []
    for layer in layers:
        raw = train.at(rows, layer)
        scaling = Scaling.of(raw)
        scaled.append(scaling(raw))
        probe = trainer.refits(scaled[-1][None])
        predicted = predict(probe, scaling(select.at(select_rows, layer))[None], trainer.device)
        scores.append(float(np.mean(predicted == select_rows.targets)))
        parts |= {f"scaling.{layer}": vars(scaling), f"layer.{layer}": probe}

    features = np.stack(scaled)
    for count, layer in enumerate(layers, 1):
        parts[f"mix.{layer}"] = parts[f"layer.{layer}"] if count == 1 else trainer.refits(features[:count])
    fit = TaskFit(
        name=name,
        classes=list(rows.classes),
        spans=0 if rows.is_about_whole_texts else len(rows.spans),
        train_examples=len(rows.targets),
        layer=layers[int(np.argmax(scores))],
        select_accuracy=scores,
        mix_weights=mix_weights(parts[f"mix.{layers[-1]}"]).tolist(),
    )
    return fit, parts


@stage(TaskProbes, role="fit")
def task_probes(
    ctx: StageContext,
    folder: Path,
    model: Model,
    train: TrainSplit,
    activations: Activations,
    select: SelectSplit,
    select_activations: Activations,
    layers: Sequence[int],
    training: ProbeTraining,
    seed: int,
) -> SuiteFit:
    device = fitting_device(ctx, model)
    train_reader = SpanReader(train, activations.shards)
    select_reader = SpanReader(select, select_activations.shards)
    fits = []
    for index, name in enumerate(ctx.progress.track(task_names(train.rows), "Fitting each task's probes")):
        classes = classes_of(train.rows, name)
        trainer = Trainer(TaskRows.of(train.rows, name, classes), training, seed, device)
        select_rows = TaskRows.of(select.rows, name, classes)
        fit, parts = _fit_task(name, trainer, train_reader, select_rows, select_reader, layers)
        save_task(folder, index, parts)
        fits.append(fit)
    return SuiteFit(layers=list(layers), tasks=fits)
