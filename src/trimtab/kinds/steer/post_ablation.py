"""Fit new probes on an ablated model, to see how much of the concept its later layers still hold."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trimtab.core.edit import ORIGINAL, Edit
from trimtab.core.result import Result
from trimtab.evaluate.probe_dataset import ProbeDataset
from trimtab.evaluate.probe_device import fitting_device
from trimtab.evaluate.probe_scores import scored
from trimtab.kinds.steer.selection import Choice
from trimtab.methods.probes import BINARY, PROBES, ByLayer
from trimtab.stages.activations import Activations, Capture, Shard, column, shards_of
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval

_MOST_EXAMPLES = 256
_LAYERS_PROBED = 4
_PENALTY = 10


class LayerAuroc(Result):
    """A probe's AUROC at one layer, in the original model and in the ablated one."""

    layer: int
    before: Interval | None
    after: Interval | None


class PostAblationProbes(Result):
    layers: list[LayerAuroc]


def _last_position(shards: Sequence[Shard], layers: Sequence[int]) -> ByLayer:
    return np.stack([column(shards, f"layer.{layer}")[:, -1] for layer in layers])


@stage(role="fit", name="leftover")
def post_ablation_probes(
    ctx: StageContext,
    folder: Path,
    model: Model,
    choice: Choice,
    train: TrainSplit,
    activations: Activations,
    select: SelectSplit,
) -> PostAblationProbes:
    """Each probe is fitted on train rows and tested on select rows, both under the same edit."""
    if choice.chosen is None:
        return PostAblationProbes(layers=[])
    evenly_spaced = np.linspace(choice.direction.layer, model.depth, _LAYERS_PROBED)
    layers = np.unique(evenly_spaced.round().astype(int)).tolist()
    train_set = ProbeDataset(train.rows.head(_MOST_EXAMPLES), BINARY)
    select_set = ProbeDataset(select.rows.head(_MOST_EXAMPLES), BINARY)
    device = fitting_device(ctx, model)

    def aurocs_under(edit: Edit) -> list[Interval | None]:
        how = Capture(activations.reading, tuple(layers), edit)
        train_states = _last_position(shards_of(ctx, model, train_set.examples, how), layers)
        select_states = _last_position(shards_of(ctx, model, select_set.examples, how), layers)
        fitted = PROBES["logistic"].fit_many(train_states, train_set.targets[None], BINARY, [_PENALTY], device)
        return [scored(select_set, outputs) for outputs in fitted.outputs(select_states, device)[:, 0, 0]]

    by_layer = zip(layers, aurocs_under(ORIGINAL), aurocs_under(choice.edit), strict=True)
    return PostAblationProbes(
        layers=[LayerAuroc(layer=layer, before=before, after=after) for layer, before, after in by_layer]
    )
