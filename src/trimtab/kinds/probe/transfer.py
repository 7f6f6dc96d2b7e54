"""Fit a probe on each of several data sets, and test each probe on the held-out rows of every set."""

from collections.abc import Mapping
from pathlib import Path

import polars as pl

from trimtab.core.artifact import Tested
from trimtab.core.errors import BadInput, listing
from trimtab.core.result import Result
from trimtab.data.examples import take
from trimtab.data.spec import ContrastSource
from trimtab.data.splitting import aligned
from trimtab.display.figures import interval
from trimtab.evaluate.probe_dataset import ProbeDataset
from trimtab.evaluate.probe_device import fitting_device
from trimtab.evaluate.probe_scores import scored
from trimtab.kinds.probe.fit import Probes
from trimtab.methods.probes import PROBES, Linear, Task
from trimtab.stages.activations import Activations, Capture
from trimtab.stages.arrays import Arrays, keep
from trimtab.stages.model import Model
from trimtab.stages.sets import ROWS, HeldoutSplit, RowSet, SideSets, SplitResult, TrainSplit, layout
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval

OWN_DATA = "this study's data"


class TransferFit(Result):
    """The transfer sets that a probe was fitted on, and the layer that those probes read."""

    names: list[str]
    layer: int


class TransferProbes(Arrays):
    """A probe from each transfer set."""

    result: TransferFit

    def probe(self, name: str) -> Linear:
        return Linear(self[f"weights.{name}"], self[f"bias.{name}"])

    def as_tested(self) -> Tested:
        """The probes are tested together and none is chosen, so they are one entry in the held-out log."""
        return Tested("transfer test", self.identity, self.result.layer)


class TransferScores(Result):
    """How the probe from each data set does on each data set."""

    matrix: dict[str, dict[str, Interval | None]]
    """Held-out scores, by the set that the probe was fitted on and then by the set that it was tested on."""
    inverted: list[str]
    """The transfer sets on which the study's own probe is significantly worse than chance."""
    remarks: list[str]


def table_name(name: str) -> str:
    """The name of a transfer set among the study's side sets."""
    return f"probe.{name}"


def _split_of(rows: RowSet, sets: SideSets, name: str, split: str) -> pl.DataFrame:
    """One split of a transfer set. A group or text that the study's own `rows` have too keeps its split there."""
    table = aligned(sets.table(table_name(name)), rows.rows)
    return take(table, split, balance=False)


def require_suitable_sets(task: Task, sources: Mapping[str, ContrastSource], rows: RowSet, sets: SideSets) -> None:
    """Refuse a transfer set on which a probe for this task cannot be fitted or tested."""
    for name, source in sources.items():
        key = f"probe.transfer.{name}"
        if task.numeric and len(source.targets or ()) != len(task.names):
            raise BadInput(f"`{key}.targets` must name as many columns as `data.targets` does.")
        train = _split_of(rows, sets, name, "train")
        heldout = _split_of(rows, sets, name, "heldout")
        if train.is_empty() or heldout.is_empty():
            raise BadInput(f"`{key}` needs rows in both the train and the held-out split.")
        if not task.numeric:
            unknown = set(ProbeDataset(train, task).classes) - set(task.names)
            if unknown:
                raise BadInput(f"`{key}` has classes that the study's data lacks: {listing(sorted(unknown))}.")


@stage(TrainSplit, role="prepare")
def transfer_train_split(ctx: StageContext, folder: Path, rows: RowSet, sets: SideSets, name: str) -> SplitResult:
    """Cut out the train rows of one transfer set."""
    train = _split_of(rows, sets, name, "train")
    train.write_parquet(folder / ROWS)
    return SplitResult(
        split="train", rows=train["id"].n_unique(), groups=train["group"].n_unique(), **dict(layout(train))
    )


@stage(TransferProbes, role="fit")
def transfer_probes(
    ctx: StageContext,
    folder: Path,
    model: Model,
    probes: Probes,
    activations: Activations,
    train_splits: dict[str, TrainSplit],
) -> TransferFit:
    """Fit a probe on each transfer set, with the chosen probe's method, layer, position and penalty."""
    chosen = probes.chosen
    how = Capture(activations.reading, (chosen.layer,))
    fit_probe = PROBES[probes.result.probe_method]
    device = fitting_device(ctx, model)
    arrays = {}
    for name, split in train_splits.items():
        train = ProbeDataset(split.rows, probes.task).read(ctx, model, how, chosen.position)
        probe = fit_probe(train.features, train.targets, probes.task, chosen.penalty, device)
        arrays[f"weights.{name}"] = probe.weights
        arrays[f"bias.{name}"] = probe.bias
    keep(folder, **arrays)
    return TransferFit(names=sorted(train_splits), layer=chosen.layer)


def _inversion_remark(name: str, score: Interval | None) -> str:
    return (
        f"The transfer set “{name}” inverts the probe: its AUROC there is {interval(score)}. "
        "The probe reads something that goes with the concept in this study's data, and not the concept itself."
    )


@stage(role="evaluate")
def probe_transfer(
    ctx: StageContext,
    folder: Path,
    model: Model,
    probes: Probes,
    others: TransferProbes,
    rows: RowSet,
    heldout: HeldoutSplit,
    heldout_activations: Activations,
    sets: SideSets,
) -> TransferScores:
    """Test the study's own probe, and the probe from each transfer set, on the held-out rows of every set."""
    task = probes.task
    layer, position = probes.site
    how = Capture(heldout_activations.reading, (layer,))
    fitted = {OWN_DATA: probes.probe}
    tests = {OWN_DATA: ProbeDataset(heldout.rows, task)}
    features = {OWN_DATA: heldout_activations.at(layer, position)}
    for name in others.result.names:
        fitted[name] = others.probe(name)
        tests[name] = ProbeDataset(_split_of(rows, sets, name, "heldout"), task)
        features[name] = tests[name].read(ctx, model, how, position).features

    matrix = {}
    for fitted_on, probe in fitted.items():
        matrix[fitted_on] = {name: scored(test, probe(features[name])) for name, test in tests.items()}

    own_scores = matrix[OWN_DATA]
    inverted = []
    if task.metric == "auroc":
        inverted = [name for name, score in own_scores.items() if score and score.high < 0.5]
    remarks = [_inversion_remark(name, own_scores[name]) for name in inverted]
    return TransferScores(matrix=matrix, inverted=inverted, remarks=remarks)
