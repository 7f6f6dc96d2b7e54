"""Probes, erasers and lenses. Each is fitted and chosen in one asset, and meets held-out rows in another."""

from typing import Any

from trimtab.assets import metadata
from trimtab.assets.fitting import aliased, cached
from trimtab.assets.graph import Run, step
from trimtab.core.artifact import Artifact
from trimtab.core.errors import BadInput
from trimtab.data_contracts.tensors import activations_contract
from trimtab.data_contracts.validation import Validation
from trimtab.evaluate.probe_dataset import task_of
from trimtab.kinds.erase import fit as erasing
from trimtab.kinds.erase.fit import Erasers
from trimtab.kinds.lens import fit as lens
from trimtab.kinds.probe import consistency, syntax, transfer
from trimtab.kinds.probe import evaluate as testing
from trimtab.kinds.probe import fit as fitting
from trimtab.kinds.probe.fit import Probes
from trimtab.methods.erasers import ERASERS, linear_method
from trimtab.methods.probes import Task
from trimtab.resources.registry import PROBE
from trimtab.stages.activations import Activations
from trimtab.stages.model import Model
from trimtab.stages.plan import checked_layers
from trimtab.stages.sets import HeldoutSplit, RowSet, SelectSplit, SideSets, TrainSplit, subjects
from trimtab.study.schema import Study


def _probed(study: Study) -> bool:
    return study.probed


def _task(run: Run, train_split: TrainSplit) -> Task:
    return task_of(train_split.rows, run.study.data.targets if run.study.data else None)


def _layers_within(run: Run, depth: int) -> list[int]:
    return checked_layers(run.study.probing.layers or range(depth + 1), depth, "probe.layers")


def _layers(run: Run, activations: Activations) -> list[int]:
    return _layers_within(run, activations.facts["layers"] - 1)


@step(gpu=True, wanted=lambda study: study.probed or bool(study.features), show=metadata.facts("examples"))
def select_activations(run: Run, model: Model, select_split: SelectSplit) -> Activations:
    """The select split's residual stream at every layer."""
    return cached(run, model, select_split)


@step(gpu=True, wanted=lambda study: study.probed or bool(study.features), show=metadata.facts("examples"))
def heldout_activations(run: Run, model: Model, heldout_split: HeldoutSplit) -> Activations:
    """The held-out split's residual stream at every layer."""
    return cached(run, model, heldout_split)


@select_activations.contract
def select_is_finite(run: Run, select_activations: Activations) -> Validation:
    """No layer holds a NaN or an infinity."""
    return activations_contract(run.ctx, select_activations)


@heldout_activations.contract
def heldout_is_finite(run: Run, heldout_activations: Activations) -> Validation:
    """No layer holds a NaN or an infinity."""
    return activations_contract(run.ctx, heldout_activations)


@step(wanted=_probed, show=metadata.facts("probe", "metric", "chosen", "expected_layer", tables=["curve"]))
def probes(
    run: Run,
    train_split: TrainSplit,
    activations: Activations,
    select_split: SelectSplit,
    select_activations: Activations,
) -> Probes:
    """A probe for each layer and position, each registered in MLflow, and the one that does best on select."""
    spec, task = run.study.probing, _task(run, train_split)
    inputs = (train_split, activations, select_split, select_activations)
    return fitting.probes(
        run.ctx, *inputs, task, spec.method or linear_method(task), _layers(run, activations), spec.train_examples
    )


@probes.precondition
def the_probed_layers_exist(run: Run, model: Model) -> None:
    _layers_within(run, model.depth)


@probes.precondition
def the_probe_suits_the_targets(run: Run, train_split: TrainSplit, select_split: SelectSplit) -> None:
    method, task = run.study.probing.method, _task(run, train_split)
    if task.numeric and method in ("logistic", "mass_mean"):
        raise BadInput(f"`probe.method: {method}` predicts classes. For `data.targets`, use ridge.")
    fitting.require_a_score(task, select_split)


@probes.publish
def register_probes(run: Run, probes: Probes) -> dict[str, Any]:
    return aliased(run, "probes", probes, probes.chosen["direction"], PROBE)


@step(gpu=True, wanted=_probed, show=metadata.facts(tables=["rows"]))
def probe_readout(run: Run, model: Model, probes: Probes) -> Artifact:
    """The tokens that the probe's direction promotes, and the neurons that align best with it."""
    names = probes.task.names[1:] if probes.task.metric == "auroc" else probes.task.names
    return lens.readout(run.ctx, model, probes, probes.chosen["direction"], list(names))


@step(gpu=True, wanted=_probed, show=metadata.VERDICT)
def probe_verdict(
    run: Run,
    model: Model,
    probes: Probes,
    train_split: TrainSplit,
    activations: Activations,
    select_split: SelectSplit,
    heldout_split: HeldoutSplit,
    heldout_activations: Activations,
) -> Artifact:
    """The frozen probe on held-out rows, against permuted labels, control tasks and three baselines."""
    if run.ctx.may_build:
        look = probes.files["probe.safetensors"]
        run.resources.home.heldout_log.record(run.file.name, look, probes.site[0], None, subjects(heldout_split.rows))
    inputs = (model, probes, train_split, activations, select_split, heldout_split, heldout_activations)
    return testing.probe_verdict(run.ctx, *inputs, run.study.probing.permutations, run.study.seed)


@step(gpu=True, wanted=lambda study: bool(study.probing.transfer), show=metadata.facts("matrix", "inverted"))
def probe_transfer(
    run: Run,
    model: Model,
    probes: Probes,
    contrast_set: RowSet,
    heldout_split: HeldoutSplit,
    heldout_activations: Activations,
    side_sets: SideSets,
) -> Artifact:
    """A probe from each data set, tested on each."""
    return transfer.probe_transfer(run.ctx, model, probes, contrast_set, heldout_split, heldout_activations, side_sets)


@probe_transfer.precondition
def the_transfer_sets_suit_the_probe(
    run: Run, contrast_set: RowSet, train_split: TrainSplit, side_sets: SideSets
) -> None:
    task = _task(run, train_split)
    for name, source in run.study.probing.transfer.items():
        if task.numeric and len(source.targets or ()) != len(task.names):
            raise BadInput(f"`probe.transfer.{name}.targets` must name as many columns as `data.targets` does.")
    transfer.transfer_sets(task, contrast_set, side_sets)


@step(
    gpu=True, wanted=lambda study: bool(study.probing.ccs), show=metadata.facts("accuracy", "zero_shot", "distracted")
)
def ccs(run: Run, model: Model, probes: Probes, train_split: TrainSplit, heldout_split: HeldoutSplit) -> Artifact:
    """A probe fitted with no labels, beside the zero-shot answer, and whether it follows a planted distractor."""
    assert run.study.probing.ccs
    return consistency.consistency(run.ctx, model, probes, train_split, heldout_split, run.study.probing.ccs)


@ccs.precondition
def ccs_suits_the_data(run: Run, model: Model, train_split: TrainSplit, heldout_split: HeldoutSplit) -> None:
    assert run.study.probing.ccs
    splits = (train_split, heldout_split)
    consistency.require_usable(run.ctx, model, _task(run, train_split), splits, run.study.probing.ccs)


@step(wanted=lambda study: bool(study.probing.structure), show=metadata.facts("layer", "rank", tables=["curve"]))
def structural_probe(
    run: Run,
    train_split: TrainSplit,
    activations: Activations,
    select_split: SelectSplit,
    select_activations: Activations,
) -> Artifact:
    """The map under which distance between words is most like their distance in the parse tree."""
    spec = run.study.probing.structure
    assert spec
    inputs = (train_split, activations, select_split, select_activations)
    return syntax.structural_probe(run.ctx, *inputs, _layers(run, activations), spec.ranks, run.study.seed)


@structural_probe.precondition
def the_sentences_have_trees(
    run: Run, train_split: TrainSplit, select_split: SelectSplit, heldout_split: HeldoutSplit
) -> None:
    for split in (train_split, select_split, heldout_split):
        syntax.sentences_of(split)


@step(wanted=lambda study: bool(study.probing.structure), show=metadata.facts("uuas", "chain", "gain"))
def structure_scores(
    run: Run, structural_probe: Artifact, heldout_split: HeldoutSplit, heldout_activations: Activations
) -> Artifact:
    """The share of held-out parse trees' edges that it finds, against the left-to-right chain."""
    return syntax.structure_scores(run.ctx, structural_probe, heldout_split, heldout_activations)


@step(gpu=True, wanted=lambda study: bool(study.erase), show=metadata.facts("methods"))
def erasers(
    run: Run,
    model: Model,
    probes: Probes,
    train_split: TrainSplit,
    activations: Activations,
    select_split: SelectSplit,
    select_activations: Activations,
) -> Erasers:
    """Each way to remove the concept at the probe's layer, and a scrub of every layer."""
    assert run.study.erase
    inputs = (model, probes, train_split, activations, select_split, select_activations)
    return erasing.erasers(run.ctx, *inputs, list(ERASERS), run.study.erase.scrub)


@step(gpu=True, wanted=lambda study: bool(study.erase), show=metadata.VERDICT)
def erase_verdict(
    run: Run,
    model: Model,
    probes: Probes,
    erasers: Erasers,
    train_split: TrainSplit,
    activations: Activations,
    select_split: SelectSplit,
    select_activations: Activations,
    heldout_split: HeldoutSplit,
    heldout_activations: Activations,
) -> Artifact:
    """Whether the concept is gone, and whether the model's loss rises more than under random subspaces."""
    assert run.study.erase
    splits = (train_split, activations, select_split, select_activations, heldout_split, heldout_activations)
    return erasing.erase_verdict(run.ctx, model, probes, erasers, *splits, run.study.erase, run.study.seed)


@erase_verdict.precondition
def the_loss_can_be_measured(run: Run, model: Model, train_split: TrainSplit, heldout_split: HeldoutSplit) -> None:
    assert run.study.erase
    erasing.require_a_loss(run.ctx, model, _task(run, train_split), heldout_split, run.study.erase)


@step(gpu=True, wanted=lambda study: bool(study.lens), show=metadata.facts("tokens"))
def tuned_lens(run: Run, model: Model, train_split: TrainSplit, select_split: SelectSplit) -> Artifact:
    """An affine map for each layer, trained to give the model's final prediction."""
    assert run.study.lens
    return lens.tuned_lens(run.ctx, model, train_split, select_split, run.study.lens, run.study.seed)


@tuned_lens.precondition
def the_texts_are_long_enough(
    run: Run, model: Model, train_split: TrainSplit, select_split: SelectSplit, heldout_split: HeldoutSplit
) -> None:
    assert run.study.lens
    for split in (train_split, select_split, heldout_split):
        lens.lens_tokens(run.ctx, model, split, run.study.lens.test_tokens)


@step(gpu=True, wanted=lambda study: bool(study.lens), show=metadata.VERDICT)
def lens_verdict(run: Run, model: Model, tuned_lens: Artifact, heldout_split: HeldoutSplit) -> Artifact:
    """Each lens's KL to the final prediction by layer, on held-out text."""
    assert run.study.lens
    return lens.lens_verdict(run.ctx, model, tuned_lens, heldout_split, run.study.lens.test_tokens)
