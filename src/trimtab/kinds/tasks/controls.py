"""Each task's controls: the same probe on simpler inputs, and on labels that mean nothing."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int

from trimtab.core.result import Result
from trimtab.evaluate.probe_device import fitting_device
from trimtab.evaluate.probe_length import measures_of
from trimtab.kinds.probe.controls import why_no_untrained_baseline
from trimtab.kinds.tasks.fit import TaskProbes
from trimtab.kinds.tasks.probes import NamedArrays, Scaling, TaskArrays, Trainer, save_task
from trimtab.kinds.tasks.reading import SpanReader, span_shards
from trimtab.kinds.tasks.rows import TaskRows
from trimtab.kinds.tasks.spec import ProbeTraining
from trimtab.methods.length_probe import Thresholds
from trimtab.methods.probe_controls import control_targets
from trimtab.model.tokens import Encoder
from trimtab.stages.activations import Activations
from trimtab.stages.model import Model
from trimtab.stages.sets import Split, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

LENGTH, WORDS, UNTRAINED = "length", "words", "untrained"
PERMUTED, CONTROL_TASK = "permuted", "control_task"

_THRESHOLDS = 32
_WORD_SLOTS = 4096
_WORD_VALUE = 8
"""The input of a word that is present. Few are, so each must be large for a probe to learn in as few steps."""

Inputs = Float[np.ndarray, "rows inputs"]


def _lengths(encoder: Encoder, rows: TaskRows) -> Inputs:
    """The length and position of each span. For a pair, also how far the second is from the first, in every unit."""
    by_span = [np.array([measures_of(encoder, span.example) for span in spans], np.float64) for spans in rows.spans]
    if len(by_span) == 1:
        return by_span[0]
    first, second = by_span
    return np.hstack([first, second, np.maximum(second - first, 0), np.maximum(first - second, 0)])


def _bags_of_words(rows: TaskRows) -> Inputs:
    """For each span, which words it has. A word's hash gives its slot, so no vocabulary is kept."""
    from sklearn.feature_extraction.text import HashingVectorizer

    vectoriser = HashingVectorizer(
        token_pattern=r"\w+|\S", n_features=_WORD_SLOTS, binary=True, norm=None, alternate_sign=False, dtype=np.float32
    )
    bags = [vectoriser.transform([span.quoted for span in spans]).toarray() for spans in rows.spans]
    always_present = np.ones((len(rows.targets), 1))  # From this a probe learns what to say of a new word.
    return _WORD_VALUE * np.hstack([*bags, always_present], dtype=np.float16)


def control_task_targets(rows: TaskRows, train_targets: np.ndarray) -> Int[np.ndarray, " rows"]:
    """A random class for each distinct first span, which only memory can predict."""
    return control_targets([span.quoted.casefold() for span in rows.spans[0]], train_targets)


class ControlsResult(Result):
    why_no_untrained: str | None
    """Why there is no probe on an untrained model, if there is none."""


class TaskControls(TaskArrays):
    """For each task, its control probes by name, and what turns rows into their inputs."""

    result: ControlsResult

    def as_tested(self) -> None:
        """They are controls, so the held-out log does not count them."""


@dataclass(frozen=True)
class Baselines:
    """Gives the simpler inputs that a task is also probed on, for the rows of one split."""

    encoder: Encoder
    untrained: SpanReader | None

    @classmethod
    def of(cls, ctx: StageContext, model: Model, probes: TaskProbes, split: Split, untrained: bool) -> "Baselines":
        """The untrained model is read at the layers that were chosen for the tasks."""
        layers = sorted({task.layer for task in probes.result.tasks})
        reader = SpanReader(split, span_shards(ctx, model, split, layers, untrained=True)) if untrained else None
        return cls(model.encoder(ctx), reader)

    def thresholds(self, train: TaskRows) -> Thresholds:
        return Thresholds.at_quantiles(_lengths(self.encoder, train), _THRESHOLDS)

    def inputs(self, rows: TaskRows, layer: int, thresholds: Thresholds) -> dict[str, Inputs]:
        """By the baseline's name, its inputs before they are scaled."""
        found = {LENGTH: thresholds.features(_lengths(self.encoder, rows)), WORDS: _bags_of_words(rows)}
        return found | {UNTRAINED: self.untrained.at(rows, layer)} if self.untrained else found


def _scaling_of(name: str, inputs: Inputs) -> Scaling:
    """A bag of words is left as it is, since scaling would give the rarest words the most weight."""
    if name == WORDS:
        return Scaling(np.zeros((1, 1), np.float32), np.ones((1, 1), np.float32))
    return Scaling.of(inputs)


def _baseline_probes(trainer: Trainer, baselines: Baselines, layer: int) -> dict[str, NamedArrays]:
    thresholds = baselines.thresholds(trainer.rows)
    parts: dict[str, NamedArrays] = {"thresholds": vars(thresholds)}
    for name, inputs in baselines.inputs(trainer.rows, layer, thresholds).items():
        scaling = _scaling_of(name, inputs)
        parts |= {f"scaling.{name}": vars(scaling), name: trainer.refits(scaling(inputs)[None])}
    return parts


def _shuffles(targets: np.ndarray, count: int, seed: int) -> Int[np.ndarray, "count rows"]:
    return np.random.default_rng(seed).permuted(np.tile(targets, (count, 1)), axis=1)


@stage(TaskControls, role="fit")
def task_controls(
    ctx: StageContext,
    folder: Path,
    model: Model,
    probes: TaskProbes,
    train: TrainSplit,
    activations: Activations,
    training: ProbeTraining,
    permutations: int,
    seed: int,
) -> ControlsResult:
    """Every control is trained as the task's own probe was. Those that read a model read the chosen layer."""
    why_no_untrained = why_no_untrained_baseline(ctx, model)
    baselines = Baselines.of(ctx, model, probes, train, untrained=why_no_untrained is None)
    reader = SpanReader(train, activations.shards)
    device = fitting_device(ctx, model)
    for index, task in enumerate(ctx.progress.track(probes.result.tasks, "Fitting each task's controls")):
        rows = task.rows_in(train)
        trainer = Trainer(rows, training, seed, device)
        features = probes.features(index, reader, rows, [task.layer])
        parts = _baseline_probes(trainer, baselines, task.layer)
        parts[PERMUTED] = trainer.fit_each(features, _shuffles(rows.targets, permutations, seed))
        if task.spans:  # A whole text never stands in two splits, so its probe has nothing to memorise.
            parts[CONTROL_TASK] = trainer.refits(features, control_task_targets(rows, rows.targets))
            parts["train"] = {"targets": rows.targets}
        save_task(folder, index, parts)
    return ControlsResult(why_no_untrained=why_no_untrained)
