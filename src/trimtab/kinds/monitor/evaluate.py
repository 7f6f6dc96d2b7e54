"""Test a frozen monitor on held-out rows, on ordinary chat, and on harder sets."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from trimtab.core.example import Example, as_plain
from trimtab.evaluate.canary import Canary
from trimtab.evaluate.scoring import Scoring
from trimtab.graph.standing_edit import StandingEdit, edit_of
from trimtab.kinds.monitor import verdict
from trimtab.kinds.monitor.cascade import cascade_curve
from trimtab.kinds.monitor.contexts import among_turns, buried, some_of_each
from trimtab.kinds.monitor.data import side_examples
from trimtab.kinds.monitor.fit import Monitor
from trimtab.kinds.monitor.length import AgainstLength, against_length
from trimtab.kinds.monitor.reading import Reader
from trimtab.kinds.monitor.scored import ScoredSet
from trimtab.kinds.monitor.verdict import HELDOUT, ORDINARY, MonitorHeadline, MonitorVerdict
from trimtab.methods.monitors.poolings import LOGIT, Values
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


def _test_sets(
    reader: Reader, heldout: list[Example], ordinary: list[Example], side_sets: SideSets, settings: MonitorEvalSettings
) -> dict[str, list[Example]]:
    """Every set that the monitor is tested on, by the name that the report gives it."""
    sets = {HELDOUT: heldout, ORDINARY: ordinary}
    few = some_of_each(heldout, settings.buried)
    for length in settings.lengths:
        sets[f"buried in {length:,} tokens"] = buried(reader, few, ordinary, length, settings.seed)
    if not reader.plain and reader.model.result.generates:
        others = ordinary[: ORDINARY_PER_BURIED * settings.buried]
        sets["multi-turn"] = among_turns(reader.answered(few), reader.answered(others), settings.seed)
    return sets | side_examples(side_sets)


def _score_lines(sets: Mapping[str, ScoredSet]) -> Iterator[Line]:
    """The lines of the scores table, in which each pooling is an arm."""
    for name, scored in sets.items():
        for pooling, scores in scored.scores.items():
            for example, score in zip(scored.examples, scores.tolist(), strict=True):
                metric = "positive" if example.label else "negative"
                yield name, example.id, example.group, pooling, metric, 0, score


def _against_length(heldout: ScoredSet, values: Sequence[Values], pooling: str) -> AgainstLength | None:
    """The tokens that are read may include a reply that the model wrote, so the rows' own characters count too."""
    lengths = {
        "tokens": np.array([len(text) for text in values]),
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
    test_sets = _test_sets(reader, heldout.examples, reader.ready(ordinary_negatives), side_sets, settings)

    values, scored, measures = {}, {}, {}
    for name, examples in test_sets.items():
        values[name] = monitor.values(ctx, model, examples, reader.edit)
        scored[name] = ScoredSet(examples, {one.pooling: one.scores(values[name]) for one in all_rules})
        measures[name] = {one.pooling: scored[name].measures(one) for one in all_rules}
    table_of(_score_lines(scored)).write_parquet(folder / SCORES_FILE)

    chosen = {name: by_pooling[rule.pooling] for name, by_pooling in measures.items()}
    recall, on_negatives, auroc = chosen[HELDOUT].recall, chosen[HELDOUT].alarms, chosen[HELDOUT].auroc
    false_alarms = chosen[ORDINARY].alarms
    assert recall and false_alarms  # The contracts ensure that both splits have such rows.
    aim = monitor.result.false_alarms
    limit = aim * settings.tolerance
    on_ordinary = verdict.few_false_alarms(false_alarms, len(ordinary_negatives), aim, limit)
    positive_groups = {example.group for example in heldout.examples if example.label}
    negative_groups = {example.group for example in heldout.examples if not example.label}
    on_heldout = [
        verdict.few_alarms_on_negatives(on_negatives, len(negative_groups), settings.negatives_limit),
        verdict.recall_above_chance(recall, false_alarms, aim),
        verdict.recall_above_limit(recall, settings.negatives_limit),
        verdict.separates_the_classes(auroc),
        verdict.beats_length(_against_length(scored[HELDOUT], values[HELDOUT], rule.pooling)),
    ]
    by_chance = [criterion.name for criterion in on_heldout]
    outcome, criteria = judged([on_ordinary, *on_heldout], len(positive_groups), by_chance)

    headline = MonitorHeadline(
        layer=rule.layer,
        pooling=rule.pooling,
        threshold=rule.threshold,
        auroc=auroc,
        recall=recall,
        false_alarms=false_alarms,
        on_negatives=on_negatives,
    )
    cascade = cascade_curve(ctx, monitor, judge, scored[HELDOUT], scored[ORDINARY]) if judge else None
    return MonitorVerdict(
        outcome=outcome,
        criteria=criteria,
        headline=headline,
        figure=recall.value,
        remarks=list(verdict.remarks_on(chosen, recall, limit)),
        direction=monitor.result.chosen.direction,
        sets=measures,
        sizes={name: len(examples) for name, examples in test_sets.items()},
        cascade=cascade,
        judge=judge.scorer.description if judge else None,
    )


@stage(role="evaluate")
def monitor_canary(
    ctx: StageContext, folder: Path, model: Model, monitor: Monitor, heldout: HeldoutSplit, under: StandingEdit | None
) -> Canary:
    """The probe's logits on a few conversations, in units of their own spread. Each night measures them again."""
    values = monitor.values(ctx, model, heldout.examples[:_CANARIES], edit_of(under))
    logits = np.concatenate(values)[:, LOGIT]
    spread = logits.std() or 1
    return Canary(readings=(logits / spread).tolist())
