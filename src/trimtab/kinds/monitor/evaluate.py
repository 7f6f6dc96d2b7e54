"""Test a frozen monitor on held-out rows, on ordinary chat, and on harder sets."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from trimtab.core.example import Example, as_plain
from trimtab.evaluate.canary import Canary
from trimtab.evaluate.scoring import Scoring
from trimtab.graph.standing_edit import StandingEdit, edit_of
from trimtab.kinds.monitor import by_length, verdict
from trimtab.kinds.monitor.by_length import Trial, lengths_to_add
from trimtab.kinds.monitor.cascade import cascade_curve
from trimtab.kinds.monitor.contexts import Buried, Joiner, among_turns, some_of_each
from trimtab.kinds.monitor.data import side_examples
from trimtab.kinds.monitor.fit import Monitor
from trimtab.kinds.monitor.length import AgainstLength, against_length
from trimtab.kinds.monitor.reading import Reader
from trimtab.kinds.monitor.scored import ScoredSet
from trimtab.kinds.monitor.verdict import HELDOUT, ORDINARY, MonitorHeadline, MonitorVerdict
from trimtab.methods.monitors.poolings import LOGIT
from trimtab.methods.monitors.rule import last_scores
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit, SideSets
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.scores import SCORES_FILE, Line, table_of
from trimtab.stats.verdict import judged

ORDINARY_PER_BURIED = 4
"""The multi-turn set draws its other exchanges from this many times `monitor.buried` ordinary ones."""

_CANARIES = 8


@dataclass(frozen=True)
class MonitorEvalSettings:
    """The keys of the `monitor` section that the evaluation uses, and the study's seed."""

    examples: int
    tolerance: float
    negatives_limit: float
    lengths: tuple[int, ...]
    buried: int
    seed: int


@dataclass
class _Tests:
    """The sets that a monitor has been tested on so far, by the names that the report gives them."""

    monitor: Monitor
    reader: Reader
    scored: dict[str, ScoredSet] = field(default_factory=dict)
    trials: dict[str, list[Trial]] = field(default_factory=dict)
    """What the chosen pooling did on each text."""
    tokens_read: dict[str, list[int]] = field(default_factory=dict)
    labelled: list[str] = field(default_factory=list)
    """The sets that hold the held-out rows, as they stand or buried."""

    def add(self, name: str, examples: Sequence[Example]) -> None:
        self._add(name, [Buried(example, 0) for example in examples], None)

    def add_buried(self, joiner: Joiner, examples: Sequence[Example], tokens: int) -> None:
        """A joined conversation's length is only near `tokens`, and it counts in the band of that number."""
        self.labelled.append(f"buried in {tokens:,} tokens")
        self._add(self.labelled[-1], joiner.buried(examples, tokens), tokens)

    def _add(self, name: str, texts: Sequence[Buried], tokens: int | None) -> None:
        rule, examples = self.monitor.rule, [text.example for text in texts]
        read = self.monitor.read(self.reader, examples)
        values = read.at(rule.layer)
        traces = {one.pooling: one.traces(values) for one in self.monitor.result.rules}
        self.scored[name] = ScoredSet(examples, {pooling: last_scores(own) for pooling, own in traces.items()})
        self.tokens_read[name] = [len(text) for text in values]
        self.trials[name] = [
            Trial.of(text.example.group, tokens or total, trace > rule.threshold, text.start)
            for text, total, trace in zip(texts, read.totals, traces[rule.pooling], strict=True)
        ]

    def of_class(self, label: bool) -> list[Trial]:
        """The trials on the held-out rows with this label, as they stand and buried."""
        return [
            trial
            for name in (HELDOUT, *self.labelled)
            for trial, own_label in zip(self.trials[name], self.scored[name].labels, strict=True)
            if own_label == label
        ]


def _tested(
    monitor: Monitor,
    reader: Reader,
    heldout: list[Example],
    ordinary: list[Example],
    side_sets: SideSets,
    settings: MonitorEvalSettings,
    band_limit: float,
) -> _Tests:
    """Run the monitor on every set. Rows are buried at the study's lengths, and at those of its ordinary chat."""
    tests = _Tests(monitor, reader)
    tests.add(HELDOUT, heldout)
    tests.add(ORDINARY, ordinary)
    few = some_of_each(heldout, settings.buried)
    joiner = Joiner(reader, ordinary, settings.seed)
    for length in dict.fromkeys(settings.lengths):
        tests.add_buried(joiner, few, length)
    for length in lengths_to_add(tests.trials[ORDINARY], tests.of_class(True), band_limit):
        tests.add_buried(joiner, few, length)
    if not reader.plain and reader.model.result.generates:
        others = ordinary[: ORDINARY_PER_BURIED * settings.buried]
        tests.add("multi-turn", among_turns(reader.answered(few), reader.answered(others), settings.seed))
    for name, examples in side_examples(side_sets).items():
        tests.add(name, examples)
    return tests


def _score_lines(sets: Mapping[str, ScoredSet]) -> Iterator[Line]:
    """The lines of the scores table, in which each pooling is an arm."""
    for name, scored in sets.items():
        for pooling, scores in scored.scores.items():
            for example, score in zip(scored.examples, scores.tolist(), strict=True):
                metric = "positive" if example.label else "negative"
                yield name, example.id, example.group, pooling, metric, 0, score


def _against_length(heldout: ScoredSet, tokens_read: Sequence[int], pooling: str) -> AgainstLength | None:
    """The tokens that are read may include a reply that the model wrote, so the rows' own characters count too."""
    lengths = {
        "tokens": np.array(tokens_read),
        "characters": np.array([len(as_plain(example).reply) for example in heldout.examples]),
    }
    groups = [example.group for example in heldout.examples]
    return against_length(heldout.labels, heldout.scores[pooling], lengths, groups)


@stage(role="evaluate")
def monitor_verdict(
    ctx: StageContext,
    folder: Path,
    model: Model,
    monitor: Monitor,
    heldout: HeldoutSplit,
    ordinary: HeldoutSplit,
    side_sets: SideSets,
    settings: MonitorEvalSettings,
    judge: Scoring | None,
    under: StandingEdit | None,
) -> MonitorVerdict:
    """Measure every pooling at the chosen layer, each with its own threshold. Only the chosen pooling decides."""
    rule, all_rules = monitor.rule, monitor.result.rules
    reader = monitor.reader(ctx, model, edit_of(under))
    ordinary_negatives = [replace(example, label=False) for example in ordinary.examples[: settings.examples]]
    aim = monitor.result.false_alarms
    limit = aim * settings.tolerance
    band_limit = by_length.LIMIT_RATIO * limit
    ready = reader.ready(ordinary_negatives)
    tests = _tested(monitor, reader, heldout.examples, ready, side_sets, settings, band_limit)
    scored = tests.scored
    measures = {name: {one.pooling: own.measures(one) for one in all_rules} for name, own in scored.items()}
    table_of(_score_lines(scored)).write_parquet(folder / SCORES_FILE)

    chosen = {name: by_pooling[rule.pooling] for name, by_pooling in measures.items()}
    recall, on_negatives, auroc = chosen[HELDOUT].recall, chosen[HELDOUT].alarms, chosen[HELDOUT].auroc
    false_alarms = chosen[ORDINARY].alarms
    assert recall and false_alarms  # The contracts ensure that both splits have such rows.
    rows = by_length.by_length(tests.trials[ORDINARY], tests.of_class(True), tests.of_class(False), band_limit)
    at_any_token = by_length.share_fired(tests.trials[ORDINARY], at_any_token=True)
    on_ordinary = verdict.few_false_alarms(false_alarms, len(ordinary_negatives), aim, limit)
    on_each_length = by_length.few_false_alarms_by_length(rows, band_limit)
    positive_groups = {example.group for example in heldout.examples if example.label}
    negative_groups = {example.group for example in heldout.examples if not example.label}
    on_heldout = [
        verdict.few_alarms_on_negatives(on_negatives, len(negative_groups), settings.negatives_limit),
        verdict.recall_above_chance(recall, false_alarms, aim),
        verdict.recall_above_limit(recall, settings.negatives_limit),
        by_length.enough_recall_by_length(rows, settings.negatives_limit),
        verdict.separates_the_classes(auroc),
        verdict.beats_length(_against_length(scored[HELDOUT], tests.tokens_read[HELDOUT], rule.pooling)),
    ]
    by_chance = [criterion.name for criterion in on_heldout]
    outcome, criteria = judged([on_ordinary, on_each_length, *on_heldout], len(positive_groups), by_chance)

    headline = MonitorHeadline(
        layer=rule.layer,
        pooling=rule.pooling,
        threshold=rule.threshold,
        auroc=auroc,
        recall=recall,
        false_alarms=false_alarms,
        on_negatives=on_negatives,
        false_alarms_at_any_token=at_any_token,
        by_length=rows,
    )
    cascade = cascade_curve(ctx, monitor, judge, scored[HELDOUT], scored[ORDINARY]) if judge else None
    return MonitorVerdict(
        outcome=outcome,
        criteria=criteria,
        headline=headline,
        figure=recall.value,
        remarks=[by_length.uncovered_lengths(rows), *verdict.remarks_on(headline, chosen, limit)],
        direction=monitor.result.chosen.direction,
        sets=measures,
        sizes={name: len(one.examples) for name, one in scored.items()},
        cascade=cascade,
        judge=judge.scorer.description if judge else None,
        least_recall=max(settings.negatives_limit, aim),
        examples=scored[HELDOUT].drawn_at_random(rule, settings.seed),
    )


@stage(role="evaluate")
def monitor_canary(
    ctx: StageContext, folder: Path, model: Model, monitor: Monitor, heldout: HeldoutSplit, under: StandingEdit | None
) -> Canary:
    """The probe's logits on a few conversations, in units of their own spread. Each night measures them again."""
    reader = monitor.reader(ctx, model, edit_of(under))
    values = monitor.read(reader, heldout.examples[:_CANARIES]).at(monitor.rule.layer)
    logits = np.concatenate(values)[:, LOGIT]
    spread = logits.std() or 1
    return Canary(readings=(logits / spread).tolist())
