"""A monitor's verdict, and the criteria that it follows from."""

from collections.abc import Iterator, Mapping

from pydantic import Field

from trimtab.core.result import Result
from trimtab.display.figures import interval, rate
from trimtab.kinds.monitor.cascade import CascadePoint
from trimtab.kinds.monitor.data import MENTIONS
from trimtab.kinds.monitor.scored import Measures
from trimtab.stats.intervals import Interval
from trimtab.stats.verdict import Criterion, TrackedMetric, Verdict, above_zero, at_most

HELDOUT, ORDINARY = "heldout", "ordinary"
"""The names of the two sets that decide the verdict."""


class MonitorHeadline(Result):
    layer: int
    pooling: str
    threshold: float
    auroc: Interval | None
    recall: Interval
    false_alarms: Interval


class MonitorVerdict(Verdict[MonitorHeadline]):
    headline: MonitorHeadline
    direction: str = Field(alias="lead")
    """The name of the chosen direction."""
    sets: dict[str, dict[str, Measures]]
    """By the name of the set, and then by pooling."""
    sizes: dict[str, int]
    """The number of examples in each set."""
    cascade: list[CascadePoint] | None
    judge: str | None
    """What the cascade's judge measures."""

    def summary(self) -> list[str]:
        return [f"The monitor reads layer {self.headline.layer}, with {self.headline.pooling} pooling."]

    def tracked(self) -> dict[str, TrackedMetric]:
        return {
            "Recall": TrackedMetric(self.headline.recall, worse="lower", is_effect=True),
            "The rate of false alarms": TrackedMetric(self.headline.false_alarms, worse="higher"),
        }

    def night_figures(self) -> dict[str, Interval | None]:
        return {"recall": self.headline.recall, "false_alarms": self.headline.false_alarms}


def few_false_alarms(alarms: Interval, texts: int, aim: float, limit: float) -> Criterion:
    """The monitor must fire on no more than `limit` of the ordinary held-out texts."""
    reason = f"It fires on {rate(alarms)} of {texts:,} ordinary texts. The aim is {aim:.1%}, and the limit {limit:.1%}."
    return Criterion("False alarms", at_most(alarms, limit), reason)


def recall_above_chance(recall: Interval, alarms: Interval, aim: float) -> Criterion:
    """The monitor must catch more cases than one that fired at random, as often as this one may on ordinary chat."""
    chance = max(aim, alarms.value)
    highest_chance = max(aim, alarms.high)
    above_chance = Interval(recall.value - chance, recall.low - highest_chance, recall.high - chance)
    reason = f"It catches {rate(recall)} of held-out cases, where chance is {chance:.1%}."
    return Criterion("Recall", above_zero(above_chance), reason)


def separates_the_classes(auroc: Interval | None) -> Criterion:
    """The monitor must tell the held-out positives from the held-out negatives.

    Recall alone would pass a probe that only tells the contrast set's style from ordinary chat.
    """
    reason = f"Against the held-out negatives its AUROC is {interval(auroc)}, where chance is 0.50."
    if auroc is None:
        return Criterion("Contrast", "unclear", reason)
    above_chance = Interval(auroc.value - 0.5, auroc.low - 0.5, auroc.high - 0.5)
    return Criterion("Contrast", above_zero(above_chance), reason)


def remarks_on(sets: Mapping[str, Measures], heldout_recall: Interval, limit: float) -> Iterator[str]:
    """A sentence for each set on which the monitor clearly fires too often, or clearly catches less."""
    negatives_of = {HELDOUT: "the contrast set's own negatives", MENTIONS: "texts that only talk of the topic"}
    for name, measures in sets.items():
        if name != ORDINARY and measures.alarms and measures.alarms.low > limit:
            negatives = negatives_of.get(name, f"the negatives of the set “{name}”")
            yield f"It fires on {rate(measures.alarms)} of {negatives}."
        if measures.recall and measures.recall.high < heldout_recall.low:
            yield f"On the set “{name}” its recall falls to {rate(measures.recall)}."
