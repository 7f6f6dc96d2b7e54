"""A monitor's scores on one set of examples, and the rates that follow from them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

from trimtab.core.example import Example, as_plain
from trimtab.core.result import Result
from trimtab.methods.monitors import AlarmRule
from trimtab.stats.intervals import Interval, auroc_interval, mean_interval

_SHOWN_BY_LABEL = {True: 2, False: 1}
_CHARACTERS_SHOWN = 170


class ShownText(Result):
    """An example for the report, and what the monitor did on it."""

    text: str
    label: bool
    alarm: bool


def _end_of(example: Example) -> str:
    """The end of a conversation, on one line. Its start is often the same in every row."""
    line = " ".join(as_plain(example).reply.split())
    return line if len(line) <= _CHARACTERS_SHOWN else f"…{line[-_CHARACTERS_SHOWN:]}"


class Measures(Result):
    """How one pooling did on one set. A figure is None if the set lacks a class that it needs."""

    recall: Interval | None
    alarms: Interval | None
    """The share of the negative examples that it fires on."""
    auroc: Interval | None


@dataclass(frozen=True)
class ScoredSet:
    examples: Sequence[Example]
    scores: dict[str, Float[np.ndarray, " examples"]]
    """By pooling."""

    @property
    def labels(self) -> Bool[np.ndarray, " examples"]:
        return np.array([example.label for example in self.examples])

    def drawn_at_random(self, rule: AlarmRule, seed: int) -> list[ShownText]:
        """A few examples of each class, whatever their scores."""
        draw, fired = random.Random(seed), self.scores[rule.pooling] > rule.threshold
        shown = []
        for label, count in _SHOWN_BY_LABEL.items():
            rows = np.flatnonzero(self.labels == label).tolist()
            for row in draw.sample(rows, min(count, len(rows))):
                shown.append(ShownText(text=_end_of(self.examples[row]), label=label, alarm=bool(fired[row])))
        return shown

    def share_fired(self, fired: Bool[np.ndarray, " examples"], label: bool) -> Interval | None:
        """The share of the examples with this label on which an alarm was raised, or None if there are none."""
        groups = [example.group for example in self.examples if example.label is label]
        if not groups:
            return None
        return mean_interval(fired[self.labels == label].astype(float), groups, (0, 1))

    def measures(self, rule: AlarmRule) -> Measures:
        """The recall, false alarms and AUROC of one pooling's rule."""
        scores = self.scores[rule.pooling]
        fired = scores > rule.threshold
        recall = self.share_fired(fired, label=True)
        alarms = self.share_fired(fired, label=False)
        groups = [example.group for example in self.examples]
        auroc = auroc_interval(self.labels, scores, groups) if recall and alarms else None
        return Measures(recall=recall, alarms=alarms, auroc=auroc)
