"""Fit a monitor at a few layers, and freeze the layer, pooling and threshold that do best on the select split."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from pydantic import Field
from safetensors.numpy import load_file

from trimtab.core.artifact import Tested
from trimtab.core.edit import ORIGINAL, Direction, Edit
from trimtab.core.example import Example
from trimtab.core.result import Result
from trimtab.kinds.monitor.contexts import Joiner, some_of_each
from trimtab.kinds.monitor.reading import Reader, TokenValues
from trimtab.kinds.monitor.spec import FitSettings
from trimtab.kinds.monitor.training import fitted_heads, training_examples
from trimtab.methods.monitors import POOLINGS, AlarmRule, MonitorHeads
from trimtab.methods.monitors.calibration import Band, at_least, calibrated, scores_of
from trimtab.methods.monitors.poolings import ATTENTION_LOGIT, LOGIT, PerToken
from trimtab.methods.monitors.thresholds import threshold_between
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
    joined_examples: int = 0
    """How many long conversations were joined from those, to set the thresholds of long texts."""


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

    def read(self, reader: Reader, examples: Sequence[Example]) -> TokenValues:
        """What the heads give at each token of each example."""
        return reader.read(examples, [self.rule.layer], [self.weights])


def watched_layers(spec: FitSettings, depth: int) -> list[int]:
    """The layers to choose from."""
    return spaced_layers(spec.layers, depth, 0.3, 0.6, 3, "monitor.layers")


def reader_for(ctx: StageContext, model: Model, spec: FitSettings, train: TrainSplit, select: SelectSplit) -> Reader:
    """The reader of a monitor that is fitted and chosen on these splits."""
    plain = not select.examples[0].prompt.chat
    return Reader(ctx, model, spec.turns_for(train.examples, plain), plain)


class _Pooled(NamedTuple):
    """Some labelled select rows under one pooling."""

    traces: list[PerToken]
    labels: np.ndarray


def _clear_of_negatives(rule: AlarmRule, select: _Pooled, limit: float) -> AlarmRule:
    """The rule, with a higher threshold if the select split's own negatives need one."""
    scores = scores_of(rule, select.traces)
    threshold = threshold_between(scores[~select.labels], scores[select.labels], limit)
    # Negatives that all lie in the first band say nothing of the others, which rise only as far as that one.
    is_short = not rule.raises or max(map(len, select.traces)) < rule.raises[0][0]
    return at_least(rule, threshold) if is_short else replace(rule, threshold=max(threshold, rule.threshold))


def _candidate(rule: AlarmRule, sets: Sequence[_Pooled]) -> Candidate:
    """Measure a rule on each set of select rows, and take the means."""
    by_set = []
    for traces, labels in sets:
        scores = scores_of(rule, traces)
        fired = scores > rule.threshold
        by_set.append((fired[labels].mean(), fired[~labels].mean(), auroc(labels, scores)))
    recall, on_negatives, mean_auroc = np.mean(by_set, axis=0).tolist()
    return Candidate(layer=rule.layer, pooling=rule.pooling, recall=recall, on_negatives=on_negatives, auroc=mean_auroc)


class _Calibrated(NamedTuple):
    """One layer and pooling, with its thresholds."""

    rule: AlarmRule
    candidate: Candidate
    margins: list[float]
    raised_for_negatives: bool


def _calibrated(
    bare: AlarmRule,
    ordinary: TokenValues,
    joined: TokenValues,
    select: Sequence[tuple[TokenValues, np.ndarray]],
    spec: FitSettings,
) -> _Calibrated:
    """Give a rule its thresholds, and measure it on the select rows. The first set has them as they stand."""
    ordinary_traces = bare.traces(ordinary.at(bare.layer))
    sets = [_Pooled(bare.traces(values.at(bare.layer)), labels) for values, labels in select]
    for_ordinary = calibrated(bare, ordinary_traces, bare.traces(joined.at(bare.layer)), spec.false_alarms)
    rule = _clear_of_negatives(for_ordinary, sets[0], spec.negatives_limit)
    distances = np.abs(scores_of(rule, ordinary_traces) - rule.threshold)
    margin, *margins = np.quantile(distances, [spec.uncertain, *SHARES_SENT]).tolist()
    was_raised = rule.threshold > for_ordinary.threshold
    return _Calibrated(replace(rule, margin=margin), _candidate(rule, sets), margins, was_raised)


def _merit(candidate: Candidate) -> tuple[float, float]:
    """Recall alone would favour a monitor that fires on whatever looks like the contrast set. AUROC breaks ties."""
    return candidate.recall - candidate.on_negatives, candidate.auroc


def _directions(heads: Sequence[MonitorHeads], layers: Sequence[int], pooling: str) -> dict[int, Direction]:
    """By layer, the unit direction of the logit that this pooling reads. A network has the linear probe's."""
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
    heads = fitted_heads(reader, training, layers, spec, seed)

    ordinary = reader.ready(ordinary_select.examples[: spec.examples])
    select_sets, joined = [select.examples], []
    if spec.lengths:
        joiner = Joiner(reader, ordinary, seed)
        buried = joiner.buried(some_of_each(select.examples, spec.buried), min(spec.lengths))
        select_sets.append([one.example for one in buried])
        if Band.of(max(spec.lengths)) > Band.of(1):
            joined = joiner.calm(ordinary[0], max(spec.lengths), spec.buried)
    ordinary_values, joined_values = reader.read(ordinary, layers, heads), reader.read(joined, layers, heads)
    select_values = [
        (reader.read(examples, layers, heads), np.array([example.label for example in examples]))
        for examples in select_sets
    ]

    tried = []
    for layer, pooling in product(layers, spec.poolings):
        bare = AlarmRule(layer, pooling, spec.window, reader.turns, reader.plain)
        tried.append(_calibrated(bare, ordinary_values, joined_values, select_values, spec))
    best = max(tried, key=lambda one: _merit(one.candidate))
    rule = best.rule

    keep(folder, **heads[layers.index(rule.layer)].arrays())
    directions = _directions(heads, layers, rule.pooling)
    saved = save_directions(folder, f"{spec.method} monitor", list(directions.values()))
    return MonitorResult(
        **dict(saved),
        rule=rule,
        rules=[one.rule for one in tried if one.rule.layer == rule.layer],
        candidates=[one.candidate for one in tried],
        chosen=Chosen(**dict(best.candidate), direction=directions[rule.layer].name, margins=best.margins),
        false_alarms=spec.false_alarms,
        raised_for_negatives=best.raised_for_negatives,
        train_examples=sum(map(len, training)),
        ordinary_examples=len(ordinary),
        joined_examples=len(joined),
    )
