"""A monitor's verdict, and the criteria that it follows from."""

from collections.abc import Iterator, Mapping

from pydantic import Field

from trimtab.core.result import Result
from trimtab.display.figures import interval, number, rate
from trimtab.kinds.monitor.by_length import AtLength
from trimtab.kinds.monitor.cascade import CascadePoint
from trimtab.kinds.monitor.data import MENTIONS
from trimtab.kinds.monitor.length import AgainstLength
from trimtab.kinds.monitor.scored import Measures, ShownText
from trimtab.stats.intervals import Interval, groups_to_rule_out
from trimtab.stats.verdict import Criterion, TrackedMetric, Verdict, above_zero, at_most

HELDOUT, ORDINARY = "heldout", "ordinary"
"""The names of the two sets that decide the verdict."""
_LENGTH_TELLS = 0.75
"""The AUROC of length above which a monitor that fails against it is told to balance its lengths."""


class MonitorHeadline(Result):
    layer: int
    pooling: str
    threshold: float
    auroc: Interval | None
    recall: Interval
    false_alarms: Interval
    """The share of ordinary chat that it fires on."""
    on_negatives: Interval | None = None
    """The share of the study's own held-out negatives that it fires on."""
    false_alarms_at_any_token: Interval | None = None
    """The share of ordinary chat on which it fires after any one token, as when the first alarm stops a reply."""
    by_length: list[AtLength] = Field(default_factory=list)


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
    least_recall: float | None = None
    """The recall that it must exceed."""
    examples: list[ShownText] = Field(default_factory=list)
    """A few held-out rows, drawn at random."""

    def summary(self) -> list[str]:
        pooling = self.headline.pooling.replace("_", " ")
        return [f"The monitor reads layer {self.headline.layer}, with {pooling} pooling."]

    def tracked(self) -> dict[str, TrackedMetric]:
        metrics = {
            "Recall": TrackedMetric(self.headline.recall, worse="lower", is_effect=True),
            "The rate of false alarms": TrackedMetric(self.headline.false_alarms, worse="higher"),
        }
        if on_negatives := self.headline.on_negatives:
            metrics["The rate of alarms on the study's own negatives"] = TrackedMetric(on_negatives, worse="higher")
        return metrics

    def night_figures(self) -> dict[str, Interval | None]:
        headline = self.headline
        return {"recall": headline.recall, "false_alarms": headline.false_alarms, "on_negatives": headline.on_negatives}


def few_false_alarms(alarms: Interval, texts: int, aim: float, limit: float) -> Criterion:
    """The monitor must fire on no more than `limit` of the ordinary held-out texts."""
    reason = f"It fires on {rate(alarms)} of {texts:,} ordinary texts. The aim is {aim:.1%}, and the limit {limit:.1%}."
    return Criterion("False alarms", at_most(alarms, limit), reason)


def few_alarms_on_negatives(alarms: Interval | None, groups: int, limit: float) -> Criterion:
    """The monitor must fire on no more than `limit` of the study's own held-out negatives, which form `groups`."""
    name = "Own negatives"
    needed = groups_to_rule_out(limit)
    takes = f"it takes {needed} groups of them to rule out the limit of {100 * limit:g}%"
    if alarms is None:
        return Criterion(name, "unclear", f"There are no held-out negatives, and {takes}.")
    state = at_most(alarms, limit)
    if state == "unclear" and alarms.value == 0:
        reason = f"It fires on none of the study's own held-out negatives, so nothing went wrong. But {takes}"
        return Criterion(name, state, f"{reason}, and there are {groups}.")
    reason = f"It fires on {rate(alarms)} of the study's own held-out negatives. The limit is {100 * limit:g}%."
    if state == "unclear":
        reason += f" It takes more than these {groups} groups to rule that out, and {needed} even with no alarm."
    return Criterion(name, state, reason)


def recall_above_limit(recall: Interval, limit: float) -> Criterion:
    """The monitor must catch a greater share of the positives than it may fire on of the negatives.

    A high enough threshold meets every limit on alarms, and would otherwise pass while it caught next to nothing.
    """
    above_limit = Interval(recall.value - limit, recall.low - limit, recall.high - limit)
    reason = f"It catches {rate(recall)}, which must be above the {100 * limit:g}% of negatives that it may fire on."
    return Criterion("Enough recall", above_zero(above_limit), reason)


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


def beats_length(against: AgainstLength | None) -> Criterion:
    """The monitor must tell the held-out classes apart better than the length of their texts does."""
    if against is None:
        return Criterion("Length", "unclear", "It takes held-out rows of both classes to compare it with length.")
    reason = (
        f"Length alone, in {against.unit}, has an AUROC of {number(against.auroc)}. "
        f"The monitor's differs from that by {interval(against.lead, signed=True)}."
    )
    state = above_zero(against.lead)
    if state == "failed" and against.auroc > _LENGTH_TELLS:
        reason += " It may read only length, so give it positives and negatives of like lengths."
    return Criterion("Length", state, reason)


def remarks_on(headline: MonitorHeadline, sets: Mapping[str, Measures], limit: float) -> Iterator[str]:
    """A sentence for each use or set in which the monitor clearly fires too often, or clearly catches less."""
    at_any_token = headline.false_alarms_at_any_token
    if at_any_token and at_any_token.value > headline.false_alarms.high:
        yield f"Where the first alarm stops a reply, it may fire on as much as {rate(at_any_token)} of ordinary chat."
    negatives_of = {MENTIONS: "texts that only talk of the topic"}
    for name, measures in sets.items():
        if name not in (HELDOUT, ORDINARY) and measures.alarms and measures.alarms.low > limit:
            negatives = negatives_of.get(name, f"the negatives of the set “{name}”")
            yield f"It fires on {rate(measures.alarms)} of {negatives}."
        if measures.recall and measures.recall.high < headline.recall.low:
            yield f"On the set “{name}” its recall falls to {rate(measures.recall)}."
