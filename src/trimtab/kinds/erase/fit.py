"""Fit erasers, which remove the probe's concept from the residual stream."""

from pathlib import Path

from trimtab.core.artifact import Artifact
from trimtab.core.edit import Edit
from trimtab.core.errors import BadInput
from trimtab.core.result import Result
from trimtab.evaluate.probe_dataset import ProbeDataset
from trimtab.evaluate.probe_device import fitting_device
from trimtab.kinds.probe.fit import Probes
from trimtab.methods.erasers import ERASERS, Erasure
from trimtab.model.spec import Reading
from trimtab.stages.activations import Activations, sided, tokens_read
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

SCRUB = "scrub"
"""The name of the edit that erases the concept at every layer."""

SCRUB_EXAMPLES = 512


class EraserFit(Result):
    """How much one eraser removes."""

    rank: int
    rounds: list[float]
    """For a method that repeats, a new probe's select score before each round, and after the last."""


class ErasersResult(Result):
    """The eraser of each method, and whether a scrub of every layer was fitted too."""

    methods: dict[str, EraserFit]
    scrub: bool


def _file(name: str) -> str:
    return f"{name}.safetensors"


class Erasers(Artifact):
    """An edit for each method's eraser, and perhaps one for the scrub."""

    result: ErasersResult

    def edit(self, name: str) -> Edit:
        """The edit of one method, or of the scrub."""
        return Edit.load(self.folder / _file(name))

    def edit_hash(self, name: str) -> str:
        return self.files[_file(name)]

    def erasure(self, method: str) -> Erasure:
        """One method's eraser, as a function of cached activations."""
        (step,) = self.edit(method).steps
        return Erasure(step.read, step.write, step.centre)


def _scrub(ctx: StageContext, model: Model, train: ProbeDataset, reading: Reading, position: str) -> Edit:
    """The edit that erases the concept at every layer, fitted where this reading and position read each example."""
    from trimtab.kinds.erase.scrub import fit_scrub

    engine = model.engine(ctx)
    encoded = [tokens_read(engine.encoder, *example, reading) for example in sided(train.examples, reading)]
    sequences = [sequence for sequence, _ in encoded]
    spans = [by_position[reading.positions.index(position)] for _, by_position in encoded]
    return fit_scrub(engine, sequences, spans, train.targets, train.task, fitting_device(ctx, model))


@stage(Erasers, role="fit")
def erasers(
    ctx: StageContext,
    folder: Path,
    model: Model,
    probes: Probes,
    train: TrainSplit,
    activations: Activations,
    select: SelectSplit,
    select_activations: Activations,
    methods: list[str],
    scrub: bool,
) -> ErasersResult:
    """Fit each method's eraser at the chosen probe's layer, and with `scrub`, one for every layer."""
    layer, position = probes.site
    fitting = probes.training(train, activations).at(layer, position)
    choosing = ProbeDataset(select.rows, probes.task, select_activations).at(layer, position)
    device = fitting_device(ctx, model)
    fits = {}
    for method in ctx.progress.track(methods, "Fitting erasers"):
        erasure = ERASERS[method](fitting, choosing, probes.task, probes.chosen.penalty, device)
        if not erasure.rank:
            raise BadInput(f"There is nothing to erase: at layer {layer} the classes have the same mean.")
        Edit((erasure.step(layer),)).save(folder / _file(method))
        fits[method] = EraserFit(rank=erasure.rank, rounds=list(erasure.rounds))
    if scrub:
        first_rows = ProbeDataset(train.rows.head(SCRUB_EXAMPLES), probes.task)
        _scrub(ctx, model, first_rows, activations.reading, position).save(folder / _file(SCRUB))
    return ErasersResult(methods=fits, scrub=scrub)
