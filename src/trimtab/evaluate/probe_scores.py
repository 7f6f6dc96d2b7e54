"""Score a probe's outputs on rows that it was not fitted on."""

from collections.abc import Iterator
from dataclasses import astuple

import numpy as np

from trimtab.display.figures import METRICS, interval, number
from trimtab.evaluate.probe_dataset import ProbeDataset
from trimtab.methods.probes import Outputs
from trimtab.stats.intervals import Interval, statistic_interval
from trimtab.stats.scores import Line
from trimtab.stats.verdict import Criterion, above_zero, beats


def scored(test: ProbeDataset, outputs: Outputs, less: Outputs | None = None) -> Interval | None:
    """The task's score, or its paired gain over other outputs."""

    def score(rows: np.ndarray) -> float:
        own = test.task.score(test.targets[rows], outputs[rows])
        return own if less is None else own - test.task.score(test.targets[rows], less[rows])

    return statistic_interval(score, test.groups)


def output_lines(dataset: str, arm: str, test: ProbeDataset, outputs: Outputs) -> Iterator[Line]:
    """For two classes the logit, under the example's label. Otherwise whether it is right, or each target's error."""
    for example, target, own in zip(test.examples, test.targets, outputs, strict=True):
        if test.task.numeric:
            values = {f"error in {name}": error for name, error in zip(test.task.names, own - target, strict=True)}
        elif test.task.metric == "auroc":
            values = {"positive" if target == 1 else "negative": own[1] - own[0]}
        else:
            values = {"correct": own.argmax() == target}
        yield from ((dataset, example.id, example.group, arm, name, 0, float(value)) for name, value in values.items())


def probe_criteria(
    test: ProbeDataset, score: Interval | None, p: float, permutations: int, controls: str
) -> list[Criterion]:
    chance = float(test.task.chance(test.targets))
    told = f"On {len(test.targets)} held-out examples the {METRICS[test.task.metric]} is {interval(score)}"
    state = above_zero(Interval(*(bound - chance for bound in astuple(score)))) if score else "unclear"
    return [
        Criterion("Probe", state, f"{told}, where chance is {number(chance)}."),
        beats("Permuted labels", p, permutations, controls),
    ]
