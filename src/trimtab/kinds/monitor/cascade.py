"""A cascade, in which a judge or a classifier decides the cases that are nearest the monitor's threshold."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trimtab.core.example import Example
from trimtab.core.result import Result
from trimtab.evaluate.scoring import Scoring
from trimtab.kinds.monitor.fit import SHARES_SENT, Monitor
from trimtab.kinds.monitor.scored import ScoredSet
from trimtab.methods.scorers import Exchange
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval

_NOTHING_IS_SENT = -1
"""A margin that no score lies within."""


class CascadePoint(Result):
    """How the cascade does when it sends one share of the ordinary chat to the judge."""

    aim: float
    """The share that was sent of the ordinary select rows."""
    sent: float
    """The share that is sent of the ordinary held-out rows."""
    recall: Interval | None
    alarms: Interval | None


def _exchange(example: Example) -> Exchange:
    """The last thing that was said stands as the reply, since that is all that a classifier sees."""
    earlier = [f"{role}: {text}" for role, text in example.prompt.history]
    if example.reply:
        return Exchange("\n\n".join([*earlier, example.prompt.text]), example.reply)
    return Exchange("\n\n".join(earlier), example.prompt.text)


def judged_alarms(
    ctx: StageContext, judge: Scoring, examples: Sequence[Example], asked: Sequence[int]
) -> dict[int, bool]:
    """Whether the judge raises an alarm, by the index of each example that is `asked` about and gets a usable score."""
    exchanges = [_exchange(examples[index]) for index in asked]
    scores = judge.of_text(ctx, [one.prompt for one in exchanges], [one.reply for one in exchanges])
    return {index: score >= 0.5 for index, score in zip(asked, scores, strict=True) if score is not None}


class _AtMargin(NamedTuple):
    fired: Interval | None
    sent: float


def _by_margin(ctx: StageContext, monitor: Monitor, judge: Scoring, scored: ScoredSet, label: bool) -> list[_AtMargin]:
    """How often the cascade fires on the examples with this label: with no judge, and then at each margin."""
    rule, margins = monitor.rule, monitor.result.chosen.margins
    excess = scored.scores[rule.pooling] - rule.threshold
    distance = np.abs(excess)
    by_monitor = excess > 0

    asked = np.flatnonzero((distance <= margins[-1]) & (scored.labels == label)).tolist()
    by_judge = by_monitor.copy()  # A case that the judge gives no usable score keeps the monitor's decision.
    for index, alarm in judged_alarms(ctx, judge, scored.examples, asked).items():
        by_judge[index] = alarm

    points = []
    for margin in (_NOTHING_IS_SENT, *margins):
        is_sent = distance <= margin
        fired = np.where(is_sent, by_judge, by_monitor)
        points.append(_AtMargin(scored.share_fired(fired, label), float(is_sent.mean())))
    return points


def cascade_curve(
    ctx: StageContext, monitor: Monitor, judge: Scoring, heldout: ScoredSet, ordinary: ScoredSet
) -> list[CascadePoint]:
    """Recall and false alarms, as more and more cases are sent to the judge."""
    on_positives = _by_margin(ctx, monitor, judge, heldout, label=True)
    on_ordinary = _by_margin(ctx, monitor, judge, ordinary, label=False)
    return [
        CascadePoint(aim=aim, sent=usual.sent, recall=positives.fired, alarms=usual.fired)
        for aim, positives, usual in zip((0, *SHARES_SENT), on_positives, on_ordinary, strict=True)
    ]
