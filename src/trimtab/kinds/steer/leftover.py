"""After an ablation, ask fresh probes what is left of the concept in later layers."""

from pathlib import Path

import numpy as np

from trimtab.core.artifact import Artifact
from trimtab.core.edit import ORIGINAL
from trimtab.core.files import Record
from trimtab.evaluate.probe_dataset import ProbeDataset
from trimtab.evaluate.probe_scores import scored
from trimtab.kinds.steer.selection import Choice
from trimtab.methods.probes import BINARY, PROBES
from trimtab.stages.activations import Activations, Capture, column, shards_of
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

_EXAMPLES, _LAYERS = 256, 4


# TODO(redesign) @stage(Artifact, version=0)
def leftover(
    ctx: StageContext,
    folder: Path,
    model: Model,
    choice: Choice,
    train: TrainSplit,
    activations: Activations,
    select: SelectSplit,
) -> Record:
    """Each probe is fitted on train rows and tested on select rows, under the same edit."""
    if not choice.chosen:
        return {"layers": []}
    layers = np.unique(np.linspace(choice.direction.layer, model.depth, _LAYERS).round().astype(int)).tolist()
    own, other = (ProbeDataset(split.rows.head(_EXAMPLES), BINARY) for split in (train, select))
    found: list[Record] = [{"layer": layer} for layer in layers]
    for arm, edit in (("before", ORIGINAL), ("after", choice.edit)):
        how = Capture(activations.reading, tuple(layers), edit)
        shards = [shards_of(ctx, model, side.examples, how) for side in (own, other)]
        for line in found:
            fitting, testing = (column(side, f"layer.{line['layer']}")[:, -1] for side in shards)
            line[arm] = scored(other, PROBES["logistic"](fitting, own.targets, BINARY, 10)(testing))
    return {"layers": found}
