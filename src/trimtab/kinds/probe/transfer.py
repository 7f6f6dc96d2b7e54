"""Fit a probe on each data set, and test it on each other."""

from pathlib import Path

from trimtab.core.artifact import Artifact
from trimtab.core.errors import BadInput, listing
from trimtab.core.files import Record
from trimtab.data.examples import take
from trimtab.data.splitting import aligned
from trimtab.display.figures import interval
from trimtab.evaluate.probe_dataset import ProbeDataset
from trimtab.evaluate.probe_scores import scored
from trimtab.kinds.probe.fit import Probes
from trimtab.methods.probes import PROBES, Task
from trimtab.stages.activations import Activations, Capture
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit, RowSet, SideSets
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

PREFIX, OWN = "probe.", "this study's data"


def transfer_sets(task: Task, rows: RowSet, sets: SideSets) -> dict[str, tuple[ProbeDataset, ProbeDataset]]:
    """By name, each transfer set's train and held-out rows. A set that the task cannot be fitted on is refused."""
    found = {}
    for name in (name.removeprefix(PREFIX) for name in sets.names if name.startswith(PREFIX)):
        table = aligned(sets.table(PREFIX + name), rows.rows)
        train, test = (ProbeDataset(take(table, split, balance=False), task) for split in ("train", "heldout"))
        if not (train.table.height and test.table.height):
            raise BadInput(f"`probe.transfer.{name}` needs rows in both the train and the held-out split.")
        if not task.numeric and (unknown := {*train.classes} - {*task.names}):
            raise BadInput(
                f"`probe.transfer.{name}` has classes that the study's data lacks: {listing(sorted(unknown))}."
            )
        found[name] = train, test
    return found


# TODO(redesign) @stage(Artifact, version=0)
def probe_transfer(
    ctx: StageContext,
    folder: Path,
    model: Model,
    probes: Probes,
    rows: RowSet,
    heldout: HeldoutSplit,
    heldout_activations: Activations,
    sets: SideSets,
) -> Record:
    """All at the frozen probe's layer and penalty."""
    task, (layer, position) = probes.task, probes.site
    how, hidden = (
        Capture(heldout_activations.reading, (layer,)),
        ProbeDataset(heldout.rows, task, heldout_activations),
    )
    fitted, tests = {OWN: probes.probe}, {OWN: (hidden, hidden.at(layer, position))}
    for name, (train, test) in transfer_sets(task, rows, sets).items():
        own = train.read(ctx, model, how, position)
        fitted[name] = PROBES[probes.facts["probe"]](own.features, own.targets, task, probes.chosen["penalty"])
        tests[name] = test, test.read(ctx, model, how, position)
    matrix = {
        source: {name: scored(test, probe(read.features)) for name, (test, read) in tests.items()}
        for source, probe in fitted.items()
    }
    inverted = {
        name: score for name, score in matrix[OWN].items() if task.metric == "auroc" and score and score.high < 0.5
    }
    remarks = [
        f"The transfer set “{name}” inverts the probe: its AUROC there is {interval(score)}. "
        "The probe reads something that goes with the concept in this study's data, and not the concept itself."
        for name, score in inverted.items()
    ]
    return {"matrix": matrix, "inverted": list(inverted), "remarks": remarks}
