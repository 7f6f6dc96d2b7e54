"""Open the held-out rows for the frozen monitor."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import numpy as np

from trimtab.core.artifact import Artifact
from trimtab.core.example import Example
from trimtab.core.files import Record
from trimtab.data.examples import examples_of, take
from trimtab.display.figures import interval, rate
from trimtab.evaluate.scoring import Scoring
from trimtab.kinds.monitor.contexts import among_turns, buried, some_of_each
from trimtab.kinds.monitor.fit import SHARES_SENT, Monitor
from trimtab.kinds.monitor.reading import for_a_judge
from trimtab.stages.model import Model
from trimtab.stages.sets import MENTIONS, SHIFTED, HeldoutSplit, SideSets
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval, auroc_interval, mean_interval
from trimtab.stats.scores import SCORES_FILE, Line, table_of
from trimtab.stats.verdict import Criterion, above_zero, at_most, judged

_HELDOUT, _ORDINARY = "heldout", "ordinary"
_CANARIES = 8


@dataclass(frozen=True)
class MonitorEvalSettings:
    examples: int
    tolerance: float
    lengths: Sequence[int]
    buried: int
    seed: int


@dataclass(frozen=True)
class _Scored:
    examples: Sequence[Example]
    scores: dict[str, np.ndarray]
    """By pooling."""

    @property
    def labels(self) -> np.ndarray:
        return np.array([example.label for example in self.examples])

    def share(self, fired: np.ndarray, label: bool) -> Interval | None:
        groups = [example.group for example in self.examples if example.label is label]
        return mean_interval(fired[self.labels == label].astype(float), groups, (0, 1)) if groups else None

    def measures(self, pooling: str, threshold: float) -> Record:
        scores, groups = self.scores[pooling], [example.group for example in self.examples]
        shares = {name: self.share(scores > threshold, label) for name, label in (("recall", True), ("alarms", False))}
        return shares | {"auroc": auroc_interval(self.labels, scores, groups) if all(shares.values()) else None}


def _sets(
    ctx: StageContext,
    model: Model,
    monitor: Monitor,
    own: list[Example],
    usual: list[Example],
    sets: SideSets,
    exam: MonitorEvalSettings,
) -> Iterator[tuple[str, list[Example]]]:
    yield from ((_HELDOUT, own), (_ORDINARY, usual))
    reader = monitor.reader(ctx, model)
    few = some_of_each(own, exam.buried)
    for length in exam.lengths:
        yield f"buried in {length:,} tokens", buried(reader, few, usual, length, exam.seed)
    if not monitor.rule.plain and model.facts["generates"]:
        yield "multi-turn", among_turns(reader.answered(few), reader.answered(usual[: 4 * exam.buried]), exam.seed)
    for name in sets.names:
        if name.startswith((SHIFTED, MENTIONS)):
            yield name.replace(".", ": "), examples_of(take(sets.table(name), None, balance=False))


def _cascade(ctx: StageContext, monitor: Monitor, found: dict[str, _Scored], judge: Scoring) -> list[Record]:
    """A case that the judge gives no usable score keeps the monitor's decision."""
    rule, margins = monitor.rule, monitor.facts["chosen"]["margins"]
    curve: list[Record] = [{"aim": aim} for aim in (0, *SHARES_SENT)]
    for name, measure, label in ((_HELDOUT, "recall", True), (_ORDINARY, "alarms", False)):
        lead, examples = found[name].scores[rule.pooling] - rule.threshold, found[name].examples
        asked = np.flatnonzero((np.abs(lead) <= margins[-1]) & (found[name].labels == label))
        exchanges = [for_a_judge(examples[index]) for index in asked.tolist()]
        answers = judge.of_text(ctx, [one.prompt for one in exchanges], [one.reply for one in exchanges])
        said = lead > 0
        said[asked] = [usual if one is None else one >= 0.5 for one, usual in zip(answers, said[asked], strict=True)]
        for point, margin in zip(curve, (-1, *margins), strict=True):
            point[measure] = found[name].share(np.where(sent := np.abs(lead) <= margin, said, lead > 0), label)
            point["sent"] = float(sent.mean())
    return curve


def _gates(recall: Interval, alarms: Interval, texts: int, aim: float, tolerance: float) -> Iterator[Criterion]:
    told = f"It fires on {rate(alarms)} of {texts:,} ordinary texts. "
    told += f"The aim is {aim:.1%}, and the limit {aim * tolerance:.1%}."
    yield Criterion("False alarms", at_most(alarms, aim * tolerance), told)
    chance = max(aim, alarms.value)
    lead = Interval(recall.value - chance, recall.low - max(aim, alarms.high), recall.high - chance)
    yield Criterion(
        "Recall", above_zero(lead), f"It catches {rate(recall)} of held-out cases, where chance is {chance:.1%}."
    )


def _contrast_gate(found: Record) -> Criterion:
    """Recall alone would pass a probe that only tells the contrast set's style from ordinary chat."""
    lead = found["auroc"] and Interval(*(bound - 0.5 for bound in astuple(found["auroc"])))
    told = f"Against the held-out negatives its AUROC is {interval(found['auroc'])}, where chance is 0.50."
    return Criterion("Contrast", above_zero(lead) if lead else "unclear", told)


def _remarks(measures: dict[str, Record], limit: float) -> Iterator[str]:
    for name, found in measures.items():
        if (alarms := found["alarms"]) and name != _ORDINARY and alarms.low > limit:
            where = {_HELDOUT: "the contrast set's own negatives", MENTIONS: "texts that only talk of the topic"}
            yield f"It fires on {rate(alarms)} of {where.get(name, f'the negatives of the set “{name}”')}."
        if found["recall"] and found["recall"].high < measures[_HELDOUT]["recall"].low:
            yield f"On the set “{name}” its recall falls to {rate(found['recall'])}."


def _lines(found: dict[str, _Scored]) -> Iterator[Line]:
    for name, scored in found.items():
        for arm, scores in scored.scores.items():
            for one, score in zip(scored.examples, scores.tolist(), strict=True):
                yield name, one.id, one.group, arm, "positive" if one.label else "negative", 0, score


# TODO(redesign) @stage(Artifact, version=0)
def monitor_verdict(
    ctx: StageContext,
    folder: Path,
    model: Model,
    monitor: Monitor,
    heldout: HeldoutSplit,
    ordinary: HeldoutSplit,
    sets: SideSets,
    exam: MonitorEvalSettings,
    judge: Scoring | None,
) -> Record:
    """Every pooling is shown at the frozen layer, with its own threshold. Only the frozen one decides."""
    rule, rules, aim, found = monitor.rule, monitor.rules, monitor.facts["false_alarms"], {}
    usual = [replace(one, label=False) for one in ordinary.examples[: exam.examples]]
    for name, examples in _sets(
        ctx, model, monitor, heldout.examples, monitor.reader(ctx, model).ready(usual), sets, exam
    ):
        values = monitor.values(ctx, model, examples)
        found[name] = _Scored(examples, {pooling: own.scores(values) for pooling, own in rules.items()})
    table_of(_lines(found)).write_parquet(folder / SCORES_FILE)
    table = {name: {how: one.measures(how, rules[how].threshold) for how in rules} for name, one in found.items()}
    frozen = {name: measures[rule.pooling] for name, measures in table.items()}
    recall, alarms = frozen[_HELDOUT]["recall"], frozen[_ORDINARY]["alarms"]
    gates = [*_gates(recall, alarms, len(usual), aim, exam.tolerance), _contrast_gate(frozen[_HELDOUT])]
    headline = {"layer": rule.layer, "pooling": rule.pooling, "threshold": rule.threshold}
    headline |= {"auroc": frozen[_HELDOUT]["auroc"], "recall": recall, "false_alarms": alarms}
    return (
        judged(gates, len({one.group for one in heldout.examples if one.label}), ["Recall", "Contrast"])
        | {"headline": headline, "figure": recall.value, "remarks": list(_remarks(frozen, aim * exam.tolerance))}
        | {
            "lead": monitor.facts["chosen"]["direction"],
            "sets": table,
            "sizes": {name: len(one.examples) for name, one in found.items()},
        }
        | {"cascade": judge and _cascade(ctx, monitor, found, judge), "judge": judge and judge.scorer.description}
    )


# TODO(redesign) @stage(Artifact, version=0)
def monitor_canary(ctx: StageContext, folder: Path, model: Model, monitor: Monitor, heldout: HeldoutSplit) -> Record:
    """A few conversations' values, in units of their own spread, for each night to measure afresh."""
    values = np.concatenate(monitor.values(ctx, model, heldout.examples[:_CANARIES]))[:, 0]
    return {"readings": (values / (values.std() or 1)).tolist()}
