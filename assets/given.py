"""The assets of a study whose direction is not fitted to a contrast set, and of an edit's gate."""

from typing import Any

from trimtab.assets import metadata
from trimtab.assets.data import fits, preview
from trimtab.assets.fitting import activations, aliased, directions
from trimtab.assets.graph import Run, step
from trimtab.core.artifact import Artifact
from trimtab.core.hashing import Hashed
from trimtab.data.rows import read_contrast
from trimtab.data.spec import Shares
from trimtab.data_contracts.rows import gate_contract, rows_contract
from trimtab.data_contracts.validation import Validation
from trimtab.evaluate.probe_dataset import task_of
from trimtab.export.importing import read_vectors
from trimtab.kinds.probe import fit as fitting
from trimtab.kinds.probe.fit import Probes
from trimtab.kinds.steer import given
from trimtab.model.spec import Reading
from trimtab.stages import sets
from trimtab.stages.activations import Activations, Capture, cache_activations
from trimtab.stages.directions import Directions
from trimtab.stages.model import Model
from trimtab.stages.plan import middle_layers
from trimtab.stages.sets import RowSet, SelectSplit
from trimtab.study.schema import Study

_GATE_SHARES = Shares(train=0.75, select=0.25, heldout=0)


def _gated(study: Study) -> bool:
    return bool(study.steer and study.steer.gate)


@activations.variant(wanted=lambda study: bool(study.direction or study.neurons))
def activations_of_prompts(run: Run, model: Model, select_split: SelectSplit) -> Activations:
    """The select prompts' residual stream, which gives the unit of strength and the placebos' distribution."""
    return cache_activations(run.ctx, model, select_split, Capture(Reading(pool="text")))


@step(
    source=True,
    show=metadata.facts(tables=["files"]),
    wanted=lambda study: bool(study.direction and study.direction.files),
)
def imported(run: Run) -> Artifact:
    """The vectors in the files that the study names."""
    spec = run.study.direction
    assert spec and spec.files
    files = [
        read_vectors(one.path, spec.layer, counts_outputs=spec.counts == "outputs") for one in spec.files if one.path
    ]
    return given.imported(run.ctx, Hashed(files))


@directions.variant(wanted=lambda study: bool(study.direction), gpu=True)
def given_directions(run: Run, model: Model, imported: Artifact | None, activations: Activations) -> Directions:
    """From one pair of texts, a neuron, or the imported vectors. Each is registered in MLflow."""
    if imported:
        return given.imported_directions(run.ctx, model, imported, activations, run.study.steering.edit == "ablate")
    assert run.study.direction
    if run.study.direction.neuron:
        return given.neuron_direction(run.ctx, model, activations, run.study.direction.neuron)
    assert run.study.direction.pair
    return given.pair_directions(run.ctx, model, run.study.direction.pair)


@step(source=True, show=preview, wanted=_gated)
def gate_set(run: Run) -> RowSet:
    """Prompts that the edit should act on, and prompts that it should leave alone."""
    source = run.study.steering.gate
    assert source
    return sets.row_set(run.ctx, read_contrast(source, source.shares or _GATE_SHARES))


@gate_set.contract
def gate_is_sound(run: Run, gate_set: RowSet) -> Validation:
    """No empty text, leak or contradiction, and both classes and enough groups in each split."""
    return rows_contract(run.ctx, gate_set, ("train", "select"))


@gate_set.contract
def gate_is_not_held_out(
    run: Run, gate_set: RowSet, contrast_set: RowSet | None, prompt_set: RowSet | None, neutral_set: RowSet
) -> Validation:
    """The rows are prompts alone, and none is held out."""
    return gate_contract(run.ctx, gate_set, [one for one in (prompt_set or contrast_set, neutral_set) if one])


@gate_set.contract
def gate_fits_the_model(run: Run, gate_set: RowSet, model: Model) -> Validation:
    """Every row fits the model's context."""
    return fits(run, model, gate_set, None)


@step(gpu=True, wanted=_gated, show=metadata.facts("chosen", tables=["curve"]))
def gate(run: Run, model: Model, gate_set: RowSet) -> Probes:
    """The probe, on a prompt's last token, that decides whether the edit acts."""
    train, select = sets.train_split(run.ctx, gate_set, False), sets.select_split(run.ctx, gate_set, False)
    own, other = (cache_activations(run.ctx, model, one, Capture(Reading(pool="last"))) for one in (train, select))
    task, layers = task_of(train.rows, None), middle_layers(model.depth)
    return fitting.probes(run.ctx, train, own, select, other, task, "logistic", layers, train.rows.height)


@gate.publish
def register_gate(run: Run, gate: Probes) -> dict[str, Any]:
    return aliased(run, "gate", gate, gate.chosen["direction"])
