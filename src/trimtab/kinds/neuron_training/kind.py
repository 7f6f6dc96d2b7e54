"""The assets of training chosen neurons, and all else that the pipeline needs to know about it."""

from functools import partial
from pathlib import Path

from trimtab.data.samples import groups_of_prompts
from trimtab.durability.assets import adapter_durability
from trimtab.durability.behaviour import scored_by
from trimtab.graph.adapter_assets import ADAPTER_FIELDS, canary_of, trained_again
from trimtab.graph.asset import VERDICT_FIELDS, Asset
from trimtab.graph.call import call
from trimtab.graph.estimate import Cost, DataSize
from trimtab.graph.groups_needed import GroupsNeeded, Limit, TestedRows, rows_of
from trimtab.graph.kind import KindAssets, StudyKind
from trimtab.graph.samples import SAMPLE_SET, sample_assets
from trimtab.graph.shared import SharedAssets
from trimtab.kinds.finetune.criteria import COHERENCE, DEGENERATE_TOLERANCE
from trimtab.kinds.finetune.kind import example
from trimtab.kinds.finetune.measuring import Task
from trimtab.kinds.neuron_set.kind import NEURON_SET
from trimtab.kinds.neuron_training.evaluate import neuron_training_verdict
from trimtab.kinds.neuron_training.fit import neuron_adapter, require_neurons
from trimtab.kinds.neuron_training.spec import NeuronTraining
from trimtab.stats.intervals import groups_to_rule_out
from trimtab.train.fit import require_no_adapter, require_trainable
from trimtab.train.spec import Lora

_SAMPLES_KEY = "neuron_training.samples"


def build(spec: NeuronTraining, shared: SharedAssets) -> KindAssets:
    model, samples = shared.model, sample_assets(_SAMPLES_KEY, spec.samples, shared, spec.reply_tokens)
    if spec.task:
        shared.uses_scorer(spec.task)
    neurons = spec.neurons or shared.section(NEURON_SET).direction.asset

    def adapter(name: str, about: str, draw: int) -> Asset:
        train = call(neuron_adapter, model, neurons, samples.train, spec.training, shared.seed, draw)
        doing = f"Training random neurons, set {draw} of {spec.random}" if draw else "Training the chosen neurons"
        return Asset(name, train, about, doing=doing, gpu=True, show=ADAPTER_FIELDS)

    chosen = adapter("neuron_adapter", "The change to the chosen neurons' weights, as a LoRA adapter.", 0)
    chosen.require(require_trainable, model, Lora())
    chosen.require(require_no_adapter, model, "`neuron_training`")
    chosen.require(require_neurons, model, spec.neurons or ())
    about = "The same training, of as many random neurons in each block."
    at_random = [adapter(f"random_neurons_{draw}", about, draw) for draw in range(1, spec.random + 1)]

    task = call(Task.of, spec.task, spec.test_samples, spec.reply_tokens)
    verdict = Asset(
        "neuron_training_verdict",
        call(neuron_training_verdict, model, chosen, at_random, samples.heldout, task, spec.random),
        "Whether the chosen neurons learned the task, and better than random ones, on held-out samples.",
        doing="Testing the trained neurons on held-out samples",
        gpu=True,
        show=VERDICT_FIELDS,
    )
    limit = Limit("neuron_training.test_samples", spec.test_samples)
    judged_on = TestedRows(_SAMPLES_KEY, rows_of(samples.rows), groups_of=groups_of_prompts, limit=limit)
    behaviour = call(scored_by, spec.task, "neuron_training.task", spec.reply_tokens)
    return KindAssets(
        verdict=verdict,
        frozen=[chosen, *at_random],
        direction=None,
        adapter=chosen,
        canary=canary_of("neuron_training", shared, chosen, verdict),
        shown=adapter_durability("neuron_training", shared, chosen, behaviour, samples),
        others=[samples.select],
        folders=["adapter"],
        replay=partial(trained_again, chosen),
        groups_needed=[GroupsNeeded(COHERENCE, groups_to_rule_out(DEGENERATE_TOLERANCE), judged_on)],
    )


def estimate(spec: NeuronTraining, size: DataSize) -> Cost:
    samples, runs = size.examples[SAMPLE_SET], spec.random + 1
    steps = spec.training.steps_for(round(samples * spec.samples.shares.train))
    tested = (
        min(spec.test_samples, samples * spec.samples.shares.heldout) * 2 * (size.prompt_tokens + spec.reply_tokens)
    )
    return Cost(tokens=size.tokens_to_train(runs * steps * spec.training.batch) + (runs + 1) * tested)


NEURON_TRAINING = StudyKind(
    "neuron_training",
    NeuronTraining,
    build,
    title="Neuron training",
    estimate=estimate,
    template=Path(__file__).with_name("section.html"),
    charts="trimtab.display.training_chart",
    example=example,
    has_own_rows=True,
)
