"""Score a probe's outputs on rows that it was not fitted on."""

from collections.abc import Iterator

import numpy as np

from trimtab.display.figures import METRICS, interval, number
from trimtab.evaluate.probe_dataset import ProbeDataset
from trimtab.methods.probes import Outputs, Task
from trimtab.stats.intervals import Interval, statistic_interval
from trimtab.stats.scores import Line
from trimtab.stats.verdict import Criterion, State, above_zero, beats


def scored(test: ProbeDataset, outputs: Outputs, less: Outputs | None = None) -> Interval | None:
    """The task's score for a probe's outputs, or None where the score is not defined.

    With `less`, which holds another probe's outputs on the same rows, the result is the gain over that probe.
    """

    def score(rows: np.ndarray) -> float:
        own = test.task.score(test.targets[rows], outputs[rows])
        if less is None:
            return own
        return own - test.task.score(test.targets[rows], less[rows])

    return statistic_interval(score, test.groups)


def _example_scores(task: Task, target: np.ndarray, output: np.ndarray) -> dict[str, float]:
    if task.numeric:
        return {f"error in {name}": error for name, error in zip(task.names, output - target, strict=True)}
    if task.metric == "auroc":
        label = "positive" if target == 1 else "negative"
        return {label: output[1] - output[0]}
    return {"correct": output.argmax() == target}


def output_lines(dataset: str, arm: str, test: ProbeDataset, outputs: Outputs) -> Iterator[Line]:
    """The lines of the scores table for a probe's outputs.

    With two classes, an example's line holds the probe's logit, under the name of the example's label. With more
    classes, the line says whether the probe was right. With numbers, there is a line for each target's error.
    """
    for example, target, output in zip(test.examples, test.targets, outputs, strict=True):
        for name, value in _example_scores(test.task, target, output).items():
            yield dataset, example.id, example.group, arm, name, 0, float(value)


def above_chance(test: ProbeDataset, score: Interval | None) -> State:
    """Whether a score on these rows is better than can be had without looking at them."""
    if score is None:
        return "unclear"
    chance = float(test.task.chance(test.targets))
    return above_zero(Interval(score.value - chance, score.low - chance, score.high - chance))


def probe_criteria(
    test: ProbeDataset, score: Interval | None, p: float, permutations: int, controls: str
) -> list[Criterion]:
    """A probe must score above chance, and beat the probes that were fitted to permuted labels.

    `controls` is what the report calls those probes.
    """
    chance = float(test.task.chance(test.targets))
    reason = (
        f"On {len(test.targets)} held-out examples the {METRICS[test.task.metric]} is {interval(score)}, "
        f"where chance is {number(chance)}."
    )
    return [Criterion("Probe", above_chance(test, score), reason), beats("Permuted labels", p, permutations, controls)]
