"""Test every task's probes on held-out rows, and compare the layers at which the tasks peak."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float

from trimtab.core.errors import BadInput
from trimtab.evaluate.probe_device import fitting_device
from trimtab.kinds.probe.controls import why_no_untrained_baseline
from trimtab.kinds.tasks.controls import CONTROL_TASK, PERMUTED, Baselines, TaskControls, control_task_targets
from trimtab.kinds.tasks.fit import TaskFit, TaskProbes
from trimtab.kinds.tasks.probes import Features, NamedArrays, Scaling
from trimtab.kinds.tasks.reading import SpanReader
from trimtab.kinds.tasks.rows import TaskRows
from trimtab.kinds.tasks.verdict import (
    Baseline,
    TaskScores,
    TasksHeadline,
    TasksVerdict,
    criteria_of,
    remarks_on_baselines,
)
from trimtab.methods.length_probe import Thresholds
from trimtab.stages.activations import Activations
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval, mean_interval, placebo_p
from trimtab.stats.layer_order import Answers, Curve, Peak, centre_of_gravity, curves_of, expected_layer, gaps_between
from trimtab.stats.scores import SCORES_FILE, Line, table_of
from trimtab.stats.verdict import judged

Correct = Bool[np.ndarray, "fits rows"]


@dataclass(frozen=True)
class _TaskAnswers:
    """Whether each of a task's probes is right on each held-out row."""

    fit: TaskFit
    rows: TaskRows
    by_layer: Bool[np.ndarray, "refits layers rows"]
    by_growing_mix: Bool[np.ndarray, "refits layers rows"]
    chosen: Correct
    baselines: dict[str, Correct]
    permuted: Correct
    control_task: Correct | None

    def accuracy(self, correct: Correct) -> Interval:
        return mean_interval(correct.mean(axis=0), self.rows.groups, bounds=(0, 1))

    def gain_over(self, correct: Correct) -> Interval:
        return mean_interval(self.chosen.mean(axis=0) - correct.mean(axis=0), self.rows.groups, bounds=(-1, 1))

    def lines(self) -> list[Line]:
        """For the table of scores: the share of the refits that are right on each row."""
        arms = {"probe": self.chosen, "mix": self.by_growing_mix[:, -1], **self.baselines}
        return [
            (self.fit.name, example, group, arm, "correct", 0, share)
            for arm, correct in arms.items()
            for example, group, share in zip(self.rows.rows["id"], self.rows.groups, correct.mean(axis=0), strict=True)
        ]


def _answers(
    probes: TaskProbes,
    controls: TaskControls,
    index: int,
    heldout: HeldoutSplit,
    reader: SpanReader,
    baselines: Baselines,
    device: str,
) -> _TaskAnswers:
    from trimtab.methods.solvers.scalar_mix import predict

    fit, layers = probes.result.tasks[index], probes.result.layers
    rows = fit.rows_in(heldout)
    if rows.rows.is_empty():
        raise BadInput(f"The task {fit.name!r} has probes, but no held-out rows any more. Run the study again.")

    def correct(probe: NamedArrays, features: Features, targets: np.ndarray = rows.targets) -> Correct:
        return predict(probe, features, device) == targets

    features = probes.features(index, reader, rows, layers)
    alone = [correct(probes.part(index, f"layer.{layer}"), features[at, None]) for at, layer in enumerate(layers)]
    mixed = [correct(probes.part(index, f"mix.{layer}"), features[: at + 1]) for at, layer in enumerate(layers)]
    at_chosen_layer = features[layers.index(fit.layer), None]

    simpler = {}
    for name, inputs in baselines.inputs(rows, fit.layer, Thresholds(**controls.part(index, "thresholds"))).items():
        scaling = Scaling(**controls.part(index, f"scaling.{name}"))
        simpler[name] = correct(controls.part(index, name), scaling(inputs)[None])
    control_task = None
    if fit.spans:
        random_classes = control_task_targets(rows, controls.part(index, "train")["targets"])
        control_task = correct(controls.part(index, CONTROL_TASK), at_chosen_layer, random_classes)
    return _TaskAnswers(
        fit=fit,
        rows=rows,
        by_layer=np.stack(alone, axis=1),
        by_growing_mix=np.stack(mixed, axis=1),
        chosen=alone[layers.index(fit.layer)],
        baselines=simpler,
        permuted=correct(controls.part(index, PERMUTED), at_chosen_layer),
        control_task=control_task,
    )


def _chance(rows: TaskRows) -> float:
    return float(np.unique_counts(rows.rows["target"].to_numpy()).counts.max() / len(rows.targets))


def _scores(answers: _TaskAnswers, layers: list[int], alone: Curve, growing: Curve) -> TaskScores:
    """A task that is not read above chance has no peak, since its curve may be all noise."""
    fit = answers.fit
    accuracy = answers.accuracy(answers.chosen)
    chance = _chance(answers.rows)
    peak = Peak.of(layers, alone) if accuracy.low > chance else None
    mix_weights: Float[np.ndarray, "refits layers"] = np.array(fit.mix_weights)
    return TaskScores(
        spans=fit.spans,
        classes=len(fit.classes),
        train_examples=fit.train_examples,
        heldout_examples=len(answers.rows.targets),
        layer=fit.layer,
        accuracy=accuracy,
        chance=chance,
        p=placebo_p(accuracy.value, answers.permuted.mean(axis=1).tolist()),
        baselines={
            name: Baseline(accuracy=answers.accuracy(correct), gain=answers.gain_over(correct))
            for name, correct in answers.baselines.items()
        },
        selectivity=None if answers.control_task is None else answers.gain_over(answers.control_task),
        by_layer=alone.scores.tolist(),
        by_growing_mix=growing.scores.tolist(),
        mix_accuracy=answers.accuracy(answers.by_growing_mix[:, -1]),
        mix_weights=mix_weights.mean(axis=0).tolist(),
        peak=peak.interval if peak else None,
        expected_layer=expected_layer(layers, growing),
        centre_of_gravity=centre_of_gravity(layers, mix_weights),
    )


def _headline(tasks: dict[str, _TaskAnswers], layers: list[int]) -> TasksHeadline:
    alone = curves_of({name: Answers(one.by_layer, one.rows.groups) for name, one in tasks.items()})
    growing = curves_of({name: Answers(one.by_growing_mix, one.rows.groups) for name, one in tasks.items()})
    scores = {name: _scores(one, layers, alone[name], growing[name]) for name, one in tasks.items()}
    peaks = {name: peak for name in tasks if scores[name].peak and (peak := Peak.of(layers, alone[name]))}
    gaps = gaps_between(layers, peaks)
    earliest_first = sorted(tasks, key=lambda name: peaks[name].value if name in peaks else np.inf)
    return TasksHeadline(
        layers=layers,
        tasks={name: scores[name] for name in earliest_first},
        order=[gap for gap in gaps if gap.layers.low > 0],
        pairs=len(gaps),
    )


@stage(role="evaluate")
def tasks_verdict(
    ctx: StageContext,
    folder: Path,
    model: Model,
    probes: TaskProbes,
    controls: TaskControls,
    heldout: HeldoutSplit,
    heldout_activations: Activations,
) -> TasksVerdict:
    """The suite is supported if every task's probe beats chance, permuted labels and text length."""
    why_no_untrained = controls.result.why_no_untrained or why_no_untrained_baseline(ctx, model)
    baselines = Baselines.of(ctx, model, probes, heldout, untrained=why_no_untrained is None)
    reader = SpanReader(heldout, heldout_activations.shards)
    device = fitting_device(ctx, model)
    tasks = {
        fit.name: _answers(probes, controls, index, heldout, reader, baselines, device)
        for index, fit in enumerate(ctx.progress.track(probes.result.tasks, "Testing each task's probes"))
    }
    table_of(line for one in tasks.values() for line in one.lines()).write_parquet(folder / SCORES_FILE)

    headline = _headline(tasks, probes.result.layers)
    permutations = len(next(iter(tasks.values())).permuted)
    criteria = criteria_of(headline.tasks, permutations)
    groups = min(len(set(one.rows.groups)) for one in tasks.values())
    outcome, criteria = judged(criteria, groups, by_chance=[criterion.name for criterion in criteria])
    return TasksVerdict(
        outcome=outcome,
        criteria=criteria,
        headline=headline,
        remarks=[*remarks_on_baselines(headline.tasks), *filter(None, [why_no_untrained])],
        figure=float(np.mean([task.accuracy.value for task in headline.tasks.values()])),
    )
