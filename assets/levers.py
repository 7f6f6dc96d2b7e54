"""Neuron sweeps, neuron sets, dictionary features and concept injection. Each is chosen, and then tested."""

from typing import Any

from trimtab.assets import metadata
from trimtab.assets.fitting import aliased, directions
from trimtab.assets.graph import Run, steered, step
from trimtab.core.artifact import Artifact
from trimtab.kinds.features import fit as feature_stages
from trimtab.kinds.features.fit import StoredDictionary
from trimtab.kinds.injection import fit as injection
from trimtab.kinds.neuron_set import fit as neuron_sets
from trimtab.kinds.neurons import evaluate as confirming
from trimtab.kinds.neurons import fit as sweeping
from trimtab.methods.dictionary import Saved
from trimtab.stages.activations import Activations
from trimtab.stages.architecture import neurons_in
from trimtab.stages.arrays import Arrays
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.context_length import require_room
from trimtab.stages.directions import Directions
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit, SelectSplit, SideSets, TrainSplit
from trimtab.study.schema import Study


def _featured(study: Study) -> bool:
    return study.features is not None


@step(
    gpu=True,
    wanted=lambda study: bool(study.neurons),
    show=metadata.facts("strengths", tables=["blocks", "candidates"]),
)
def neuron_sweep(run: Run, model: Model, activations: Activations, select_split: SelectSplit) -> Directions:
    """What each neuron brings out when it is pushed, beside random directions."""
    assert run.study.neurons
    return sweeping.neuron_sweep(run.ctx, model, activations, select_split, run.study.neurons, run.study.seed)


@neuron_sweep.precondition
def the_neurons_can_be_pushed(run: Run, model: Model, select_split: SelectSplit, heldout_split: HeldoutSplit) -> None:
    spec = run.study.neurons
    assert spec
    for block in (*sweeping.swept_blocks(spec, model.depth), *sweeping.surveyed_blocks(spec, model.depth)):
        neurons_in(run.ctx, model, block)
    cases = [*select_split.cases(1, spec.prompts), *heldout_split.cases(1, confirming.CONFIRMING_PROMPTS)]
    require_room(run.ctx, model, "neurons.tokens", [case.prompt for case in cases], spec.tokens)


@neuron_sweep.shard
def some_neurons(run: Run, model: Model, activations: Activations, select_split: SelectSplit, part: slice) -> None:
    spec = run.study.neurons
    assert spec
    sweeper = sweeping.Sweeper(CachedModel(run.ctx, model), activations, select_split, spec, run.study.seed)
    for block in sweeper.blocks:
        list(sweeper.rollouts(block, sweeper.units(block, None, spec.random)[1], sweeper.strengths, part))


@neuron_sweep.publish
def register_neurons(run: Run, neuron_sweep: Directions) -> dict[str, Any]:
    return aliased(run, "neuron_sweep", neuron_sweep)


@step(gpu=True, wanted=lambda study: bool(study.neurons), show=metadata.VERDICT)
def neuron_verdict(run: Run, model: Model, neuron_sweep: Directions, heldout_split: HeldoutSplit) -> Artifact:
    """Whether neurons beat chance, and which bring out their words again on fresh prompts."""
    run.log_look(neuron_sweep, neuron_sweep.facts["blocks"][0]["block"] + 1, heldout_split)
    return confirming.neuron_verdict(run.ctx, model, neuron_sweep, heldout_split)


@step(gpu=True, wanted=lambda study: bool(study.neuron_set), show=metadata.facts("size", "reason"))
def neuron_set(run: Run, model: Model, select_split: SelectSplit) -> Directions:
    """The fewest neurons whose values from the persona run flip the plain run."""
    assert run.study.neuron_set
    return neuron_sets.neuron_set(run.ctx, model, select_split, run.study.neuron_set)


@neuron_set.precondition
def the_neurons_can_be_patched(run: Run, model: Model, select_split: SelectSplit, heldout_split: HeldoutSplit) -> None:
    assert run.study.neuron_set
    neurons_in(run.ctx, model, block=0)
    for split in (select_split, heldout_split):
        _, with_persona = neuron_sets.prompts_tried(run.study.neuron_set, split.cases(1))
        require_room(run.ctx, model, "neuron_set.persona", with_persona, new_tokens=0)


@neuron_set.publish
def register_set(run: Run, neuron_set: Directions) -> dict[str, Any]:
    return aliased(run, "neuron_set", neuron_set)


@step(gpu=True, wanted=lambda study: bool(study.neuron_set), show=metadata.VERDICT)
def neuron_set_verdict(run: Run, model: Model, neuron_set: Directions, heldout_split: HeldoutSplit) -> Artifact:
    """Copying and zeroing the set on held-out prompts, against random sets."""
    assert run.study.neuron_set
    for direction in neuron_set.by_name.values():
        run.log_look(neuron_set, direction.layer, heldout_split)
    return neuron_sets.neuron_set_verdict(
        run.ctx, model, neuron_set, heldout_split, run.study.neuron_set, run.study.seed
    )


@step(source=True, wanted=_featured, show=metadata.facts("architecture", "layer", "size"))
def dictionary(run: Run) -> StoredDictionary:
    """The sparse autoencoder that the study names."""
    assert run.study.features
    return feature_stages.dictionary(run.ctx, Saved(run.study.features.dictionary))


@step(gpu=True, wanted=_featured, show=metadata.facts("explained", tables=["ranked"]))
def features(
    run: Run, model: Model, dictionary: StoredDictionary, train_split: TrainSplit, activations: Activations
) -> Directions:
    """The features that are most active on the positive class."""
    assert run.study.features
    return feature_stages.features(run.ctx, model, dictionary, train_split, activations, run.study.features.top)


@features.precondition
def the_dictionary_is_for_the_model(run: Run, model: Model, dictionary: StoredDictionary) -> None:
    feature_stages.require_same_model(dictionary, model)


@features.publish
def register_features(run: Run, features: Directions) -> dict[str, Any]:
    return aliased(run, "features", features)


@directions.variant(wanted=lambda study: _featured(study) and steered(study))
def feature_directions(run: Run, features: Directions) -> Directions:
    """Those features' decoder vectors."""
    return features


@step(gpu=True, wanted=_featured, show=metadata.facts("size"))
def feature_probes(
    run: Run,
    model: Model,
    dictionary: StoredDictionary,
    features: Directions,
    train_split: TrainSplit,
    activations: Activations,
    select_split: SelectSplit,
    select_activations: Activations,
) -> Arrays:
    """A probe on a few features, and a plain one at the same layer."""
    splits = (train_split, activations, select_split, select_activations)
    return feature_stages.feature_probes(run.ctx, model, dictionary, features, *splits)


@step(gpu=True, wanted=_featured, show=metadata.VERDICT)
def feature_verdict(
    run: Run,
    model: Model,
    dictionary: StoredDictionary,
    features: Directions,
    feature_probes: Arrays,
    heldout_split: HeldoutSplit,
    heldout_activations: Activations,
    side_sets: SideSets,
) -> Artifact:
    """Both probes on held-out rows, and on shifted sets."""
    run.log_look(feature_probes, dictionary.facts["layer"], heldout_split)
    inputs = (model, dictionary, features, feature_probes, heldout_split, heldout_activations, side_sets)
    return feature_stages.feature_verdict(run.ctx, *inputs, run.study.seed)


@step(gpu=True, wanted=lambda study: bool(study.injection), show=metadata.facts("chosen"))
def injection_choice(run: Run, model: Model, select_split: SelectSplit) -> Directions:
    """Detection and naming by layer and strength, on select concepts."""
    assert run.study.injection
    return injection.injection_choice(run.ctx, model, select_split, run.study.injection, run.study.seed)


@injection_choice.precondition
def the_concepts_can_be_injected(
    run: Run, model: Model, select_split: SelectSplit, heldout_split: HeldoutSplit
) -> None:
    assert run.study.injection
    injection.injected_layers(run.study.injection, model.depth)
    injection.require_prompts_fit(run.ctx, model, run.study.injection, select_split, heldout_split)


@injection_choice.publish
def register_concepts(run: Run, injection_choice: Directions) -> dict[str, Any]:
    return aliased(run, "injection_choice", injection_choice)


@step(gpu=True, wanted=lambda study: bool(study.injection), show=metadata.VERDICT)
def injection_verdict(run: Run, model: Model, injection_choice: Directions, heldout_split: HeldoutSplit) -> Artifact:
    """The frozen layer and strength on held-out concepts, with the two companion tests."""
    assert run.study.injection
    run.log_look(injection_choice, injection_choice.facts["chosen"]["layer"], heldout_split)
    return injection.injection_verdict(
        run.ctx, model, injection_choice, heldout_split, run.study.injection, run.study.seed
    )
