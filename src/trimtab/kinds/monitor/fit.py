"""Fit a monitor at a few layers, and freeze the layer, pooling and threshold that do best on the select split."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trimtab.core.edit import Direction
from trimtab.core.errors import BadInput
from trimtab.core.example import Example
from trimtab.core.files import Record
from trimtab.kinds.monitor.contexts import buried, some_of_each
from trimtab.kinds.monitor.reading import Reader, as_plain, at_layer
from trimtab.kinds.monitor.spec import Watching
from trimtab.methods.monitors import AlarmRule, Values, fit_heads
from trimtab.stages.arrays import keep
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.defaults import spaced_layers
from trimtab.stages.directions import Directions, save_directions
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import auroc

SHARES_SENT = (0.01, 0.02, 0.05, 0.1, 0.2)
"""Of ordinary chat, the points on a cascade's curve."""


class Monitor(Directions):
    @property
    def rule(self) -> AlarmRule:
        return AlarmRule(**self.facts["rule"])

    @property
    def rules(self) -> dict[str, AlarmRule]:
        """Every pooling's at the frozen layer."""
        return {one["pooling"]: AlarmRule(**one) for one in self.facts["rules"]}

    @property
    def weights(self) -> np.ndarray:
        return self["heads"]

    def reader(self, ctx: StageContext, model: Model) -> Reader:
        return Reader(CachedModel(ctx, model), self.rule.turns, self.rule.plain)

    def values(self, ctx: StageContext, model: Model, examples: Sequence[Example]) -> list[np.ndarray]:
        return at_layer(self.reader(ctx, model).passes(examples, [self.rule.layer], self.weights), self.rule.layer)


def _within(examples: Sequence[Example], tokens: float) -> list[Example]:
    """The first of them, counting four characters to a token."""
    sizes = np.cumsum([len(as_plain(example).reply) / 4 for example in examples])
    return list(examples[: int(np.searchsorted(sizes, tokens)) + 1])


def watched_layers(spec: Watching, depth: int) -> list[int]:
    return spaced_layers(spec.layers, depth, 0.3, 0.6, 3, "monitor.layers")


def reader_for(cached_model: CachedModel, spec: Watching, train: TrainSplit, select: SelectSplit) -> Reader:
    plain = not select.examples[0].prompt.chat
    return Reader(cached_model, spec.turns_for(train.examples, plain), plain)


def fitted_examples(train: TrainSplit, ordinary_train: TrainSplit | None, spec: Watching) -> list[list[Example]]:
    """The positive, the negative and the ordinary examples that a monitor is fitted on."""
    sides = [[example for example in train.examples if example.label is label] for label in (True, False)]
    if not all(sides):
        raise BadInput("A monitor is fitted on examples of both classes, and these are all of one.")
    sides.append(ordinary_train.examples if ordinary_train else [])
    return [_within(side, spec.train_tokens / sum(map(bool, sides))) for side in sides]


def _measured(rule: AlarmRule, exams: Sequence[Sequence[Values]], truths: Sequence[np.ndarray]) -> Record:
    """Each measure is the mean over the exams."""
    measures = [
        (np.mean(scores[truth] > rule.threshold), np.mean(scores[~truth] > rule.threshold), auroc(truth, scores))
        for scores, truth in zip(map(rule.scores, exams), truths, strict=True)
    ]
    means = zip(("recall", "on_negatives", "auroc"), np.mean(measures, axis=0).tolist(), strict=True)
    return {"layer": rule.layer, "pooling": rule.pooling, **dict(means)}


# TODO(redesign) @stage(Monitor, version=0)
def monitor(
    ctx: StageContext,
    folder: Path,
    model: Model,
    train: TrainSplit,
    ordinary_train: TrainSplit | None,
    select: SelectSplit,
    ordinary_select: SelectSplit,
    spec: Watching,
    seed: int,
) -> Record:
    """Ordinary chat is among the negatives, since a probe that has never seen any fires on it at random."""
    sides = fitted_examples(train, ordinary_train, spec)
    layers, reader = watched_layers(spec, model.depth), reader_for(CachedModel(ctx, model), spec, train, select)
    fitting = [example for side in sides for example in side]
    states, labels, fitted = reader.passes(fitting, layers), np.arange(len(fitting)) < len(sides[0]), []
    for layer in ctx.progress.track(layers, "Fitting"):
        texts = at_layer(states, layer)
        read = np.array([len(text) > 0 for text in texts])
        fitted.append(fit_heads(spec.method, [t for t in texts if len(t)], labels[read], "attention" in spec.poolings))
    heads, ordinary = np.stack(fitted), reader.ready(ordinary_select.examples[: spec.examples])
    exams = [select.examples]
    if spec.lengths:
        exams.append(buried(reader, some_of_each(select.examples, spec.buried), ordinary, min(spec.lengths), seed))
    usual, *own = (reader.passes(examples, layers, heads) for examples in (ordinary, *exams))
    truths = [np.array([example.label for example in examples]) for examples in exams]
    rules, curve = [], []
    for layer in layers:
        normal, examined = at_layer(usual, layer), [at_layer(one, layer) for one in own]
        for pooling in spec.poolings:
            rule = AlarmRule(layer, pooling, spec.window, reader.turns, reader.plain)
            rules.append(rule.calibrated(normal, spec.false_alarms, spec.uncertain))
            curve.append(_measured(rules[-1], examined, truths))
    # Recall alone would favour a monitor that fires on whatever looks like the contrast set.
    best = max(curve, key=lambda point: (point["recall"] - point["on_negatives"], point["auroc"]))
    rule = rules[curve.index(best)]
    margins = np.quantile(np.abs(rule.scores(at_layer(usual, rule.layer)) - rule.threshold), SHARES_SENT).tolist()
    keep(folder, heads=heads[[layers.index(rule.layer)]])
    vectors = heads[:, :-1, int(rule.pooling == "attention")]
    found = [
        Direction(at, "token", one / (np.linalg.norm(one) or 1), 1) for at, one in zip(layers, vectors, strict=True)
    ]
    return save_directions(folder, f"{spec.method} monitor", found) | {
        "rule": vars(rule),
        "rules": [vars(one) for one in rules if one.layer == rule.layer],
        "curve": curve,
        "chosen": best | {"direction": f"{rule.layer}@token", "margins": margins},
        "false_alarms": spec.false_alarms,
        "train_examples": len(fitting),
        "ordinary_examples": len(ordinary),
    }
