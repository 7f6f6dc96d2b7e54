"""Fit a monitor at a few layers, and freeze the layer, pooling and threshold that do best on the select split."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from pydantic import Field
from safetensors.numpy import load_file

from trimtab.core.artifact import Tested
from trimtab.core.edit import ORIGINAL, Direction, Edit
from trimtab.core.errors import BadInput
from trimtab.core.example import Example, as_plain
from trimtab.core.result import Result
from trimtab.evaluate.probe_device import fitting_device
from trimtab.kinds.monitor.contexts import buried, some_of_each
from trimtab.kinds.monitor.reading import Reader
from trimtab.kinds.monitor.spec import FitSettings
from trimtab.methods.monitors import POOLINGS, AlarmRule, MonitorHeads, Values
from trimtab.methods.monitors.fitting import fit_heads
from trimtab.methods.monitors.poolings import ATTENTION_LOGIT, LOGIT
from trimtab.methods.monitors.rule import PooledTexts
from trimtab.methods.monitors.thresholds import threshold_between, threshold_for
from trimtab.stages.arrays import keep
from trimtab.stages.defaults import spaced_layers
from trimtab.stages.directions import Directions, DirectionsResult, save_directions
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import auroc

if TYPE_CHECKING:
    import torch

SHARES_SENT = (0.01, 0.02, 0.05, 0.1, 0.2)
"""The shares of ordinary chat that a cascade is tried with sending to its judge."""

_CHARACTERS_PER_TOKEN = 4


class Candidate(Result):
    """How one layer and pooling did on the select rows. Each figure is the mean of the rows as they are and buried."""

    layer: int
    pooling: str
    recall: float
    on_negatives: float
    """The share of the negative rows that it fires on."""
    auroc: float


class Chosen(Candidate):
    """The candidate that was frozen."""

    direction: str
    """The name of its direction."""
    margins: list[float]
    """For each of SHARES_SENT, the distance from the threshold within which that share of ordinary chat lies."""


class MonitorResult(DirectionsResult):
    rule: AlarmRule
    rules: list[AlarmRule]
    """Every pooling's rule at the chosen layer."""
    candidates: list[Candidate] = Field(alias="curve")
    chosen: Chosen
    false_alarms: float
    """The share of ordinary chat that the threshold was set to fire on, at most."""
    raised_for_negatives: bool = False
    """Whether the select split's own negatives took a higher threshold than the ordinary chat did."""
    train_examples: int
    ordinary_examples: int


class Monitor(Directions):
    """A frozen monitor: its rule, and its heads at the chosen layer. Its directions are each layer's probe."""

    result: MonitorResult

    @property
    def rule(self) -> AlarmRule:
        return self.result.rule

    @cached_property
    def weights(self) -> MonitorHeads:
        """The heads of the chosen layer."""
        return MonitorHeads.from_arrays(load_file(self.folder / self.file))

    def token_heads(self, device: "torch.device | str") -> "torch.nn.Module":
        """Maps float32 activations at the rule's layer to the values that the rule scores."""
        return self.weights.module(device)

    def as_tested(self) -> Tested:
        return Tested("monitor", self.identity, self.rule.layer)

    def reader(self, ctx: StageContext, model: Model, edit: Edit = ORIGINAL) -> Reader:
        """Reads examples as the monitor's own training examples were read."""
        return Reader(ctx, model, self.rule.turns, self.rule.plain, edit)

    def values(
        self, ctx: StageContext, model: Model, examples: Sequence[Example], edit: Edit = ORIGINAL
    ) -> list[Values]:
        """What the heads give at each token of each example."""
        layer = self.rule.layer
        return self.reader(ctx, model, edit).read(examples, [layer], [self.weights]).at(layer)


def watched_layers(spec: FitSettings, depth: int) -> list[int]:
    """The layers to choose from."""
    return spaced_layers(spec.layers, depth, 0.3, 0.6, 3, "monitor.layers")


def reader_for(ctx: StageContext, model: Model, spec: FitSettings, train: TrainSplit, select: SelectSplit) -> Reader:
    """The reader of a monitor that is fitted and chosen on these splits."""
    plain = not select.examples[0].prompt.chat
    return Reader(ctx, model, spec.turns_for(train.examples, plain), plain)


def _first_within(examples: Sequence[Example], tokens: float) -> list[Example]:
    """The first examples, up to the one with which they reach about this many tokens."""
    totals = np.cumsum([len(as_plain(example).reply) / _CHARACTERS_PER_TOKEN for example in examples])
    count = int(np.searchsorted(totals, tokens)) + 1
    return list(examples[:count])


class TrainingExamples(NamedTuple):
    positives: list[Example]
    negatives: list[Example]


def training_examples(train: TrainSplit, ordinary_train: TrainSplit | None, spec: FitSettings) -> TrainingExamples:
    """What a monitor is fitted on. The two classes and the ordinary chat get equal shares of `train_tokens`.

    Ordinary chat is among the negatives, since a probe that has never seen any fires on it at random.
    """
    positives = [example for example in train.examples if example.label]
    negatives = [example for example in train.examples if not example.label]
    if not (positives and negatives):
        raise BadInput("A monitor is fitted on examples of both classes, and these are all of one.")
    ordinary = ordinary_train.examples if ordinary_train else []
    shares = 3 if ordinary else 2
    tokens = spec.train_tokens / shares
    all_negatives = _first_within(negatives, tokens) + _first_within(ordinary, tokens)
    return TrainingExamples(_first_within(positives, tokens), all_negatives)


def _fitted_heads(
    reader: Reader, training: TrainingExamples, layers: Sequence[int], spec: FitSettings
) -> list[MonitorHeads]:
    examples = training.positives + training.negatives
    labels = np.arange(len(examples)) < len(training.positives)
    activations = reader.read(examples, layers)
    attention = any(POOLINGS[name].probe == "attention" for name in spec.poolings)
    device = fitting_device(reader.ctx, reader.model)
    heads = []
    for layer in reader.ctx.progress.track(layers, "Fitting"):
        texts = activations.at(layer)
        was_read = np.array([len(text) > 0 for text in texts])
        read_texts = [text for text in texts if len(text)]
        heads.append(MonitorHeads(fit_heads(spec.method, read_texts, labels[was_read], attention, device)))
    return heads


def _clear_of_negatives(
    rule: AlarmRule, select: PooledTexts, labels: np.ndarray, ordinary: PooledTexts, spec: FitSettings
) -> AlarmRule:
    """The rule, with a higher threshold if the select split's own negatives need one."""
    scores = rule.adjusted(select)
    threshold = threshold_between(scores[~labels], scores[labels], spec.negatives_limit)
    return rule.with_threshold(max(threshold, rule.threshold), ordinary, spec.uncertain)


def _candidate(rule: AlarmRule, sets: Sequence[PooledTexts], labels_by_set: Sequence[np.ndarray]) -> Candidate:
    """Measure a rule on each set of select rows, and take the means."""
    by_set = []
    for texts, labels in zip(sets, labels_by_set, strict=True):
        scores = rule.adjusted(texts)
        fired = scores > rule.threshold
        by_set.append((fired[labels].mean(), fired[~labels].mean(), auroc(labels, scores)))
    recall, on_negatives, mean_auroc = np.mean(by_set, axis=0).tolist()
    return Candidate(layer=rule.layer, pooling=rule.pooling, recall=recall, on_negatives=on_negatives, auroc=mean_auroc)


def _merit(candidate: Candidate) -> tuple[float, float]:
    """Recall alone would favour a monitor that fires on whatever looks like the contrast set. AUROC breaks ties."""
    return candidate.recall - candidate.on_negatives, candidate.auroc


def _directions(heads: Sequence[MonitorHeads], layers: Sequence[int], pooling: str) -> dict[int, Direction]:
    """By layer, the unit direction of the logit that this pooling reads."""
    head = ATTENTION_LOGIT if POOLINGS[pooling].probe == "attention" else LOGIT
    directions = {}
    for layer, own in zip(layers, heads, strict=True):
        vector = own.linear[:-1, head]
        unit = vector / (np.linalg.norm(vector) or 1)
        directions[layer] = Direction(layer, "token", unit, 1)
    return directions


@stage(Monitor, role="fit", name="monitor")
def fit_monitor(
    ctx: StageContext,
    folder: Path,
    model: Model,
    train: TrainSplit,
    ordinary_train: TrainSplit | None,
    select: SelectSplit,
    ordinary_select: SelectSplit,
    spec: FitSettings,
    seed: int,
) -> MonitorResult:
    """Fit heads at each layer, give each layer and pooling a threshold that few negatives pass, and choose one."""
    training = training_examples(train, ordinary_train, spec)
    layers = watched_layers(spec, model.depth)
    reader = reader_for(ctx, model, spec, train, select)
    heads = _fitted_heads(reader, training, layers, spec)

    ordinary = reader.ready(ordinary_select.examples[: spec.examples])
    select_sets = [select.examples]
    if spec.lengths:
        few = some_of_each(select.examples, spec.buried)
        select_sets.append(buried(reader, few, ordinary, min(spec.lengths), seed))
    ordinary_values = reader.read(ordinary, layers, heads)
    select_values = [reader.read(examples, layers, heads) for examples in select_sets]
    select_labels = [np.array([example.label for example in examples]) for examples in select_sets]

    rules, candidates, ordinary_by_rule = [], [], []
    for layer in layers:
        ordinary_texts = ordinary_values.at(layer)
        select_texts = [values.at(layer) for values in select_values]
        for pooling in spec.poolings:
            uncalibrated = AlarmRule(layer, pooling, spec.window, reader.turns, reader.plain)
            pooled_ordinary = uncalibrated.pool(ordinary_texts)
            pooled_select = [uncalibrated.pool(texts) for texts in select_texts]
            for_ordinary = uncalibrated.calibrated(pooled_ordinary, spec.false_alarms, spec.uncertain)
            rule = _clear_of_negatives(for_ordinary, pooled_select[0], select_labels[0], pooled_ordinary, spec)
            rules.append(rule)
            candidates.append(_candidate(rule, pooled_select, select_labels))
            ordinary_by_rule.append(pooled_ordinary)
    best = max(candidates, key=_merit)
    best_index = candidates.index(best)
    rule = rules[best_index]

    ordinary_scores = rule.adjusted(ordinary_by_rule[best_index])
    distances = np.abs(ordinary_scores - rule.threshold)
    margins = np.quantile(distances, SHARES_SENT).tolist()
    keep(folder, **heads[layers.index(rule.layer)].arrays())
    directions = _directions(heads, layers, rule.pooling)
    saved = save_directions(folder, f"{spec.method} monitor", list(directions.values()))
    return MonitorResult(
        **dict(saved),
        rule=rule,
        rules=[one for one in rules if one.layer == rule.layer],
        candidates=candidates,
        chosen=Chosen(**dict(best), direction=directions[rule.layer].name, margins=margins),
        false_alarms=spec.false_alarms,
        raised_for_negatives=rule.threshold > threshold_for(ordinary_scores, spec.false_alarms),
        train_examples=len(training.positives) + len(training.negatives),
        ordinary_examples=len(ordinary),
    )
