"""Train one set of neurons: the chosen one, or a random one of the same size."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.core.artifact import Tested
from trimtab.core.errors import BadInput
from trimtab.kinds.neuron_set.fit import ChosenSet
from trimtab.kinds.neuron_training.spec import NeuronSteps
from trimtab.stages.architecture import neurons_in
from trimtab.stages.model import Model
from trimtab.stages.sets import TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.train.batches import batches_of
from trimtab.train.fit import Adapter, AdapterResult, sequences_of
from trimtab.train.spec import Training

Neurons = Sequence[tuple[int, int]]
"""The block and the index of each."""


def require_neurons(ctx: StageContext, model: Model, neurons: Neurons) -> None:
    """Refuse a neuron that the model lacks."""
    for block, index in dict(sorted(neurons)).items():  # This is each block's highest index.
        count = neurons_in(ctx, model, block)
        if index >= count:
            raise BadInput(f"There is no neuron {index} in block {block}: its neurons are 0 to {count - 1}.")


def _members(chosen: ChosenSet) -> Neurons:
    if chosen.result.reason:
        return []
    return [(block, index) for block, index in np.argwhere(chosen.members).tolist()]


def _at_random(ctx: StageContext, model: Model, like: Neurons, seed: int, draw: int) -> Neurons:
    """As many neurons in each block."""
    generator = np.random.default_rng([seed, draw])
    return [
        (block, index)
        for block, count in sorted(Counter(block for block, _ in like).items())
        for index in generator.choice(neurons_in(ctx, model, block), count, replace=False).tolist()
    ]


class NeuronResult(AdapterResult):
    neurons: int
    """It is 0 where `neuron_set` found none. Nothing was trained then, and there are no files."""


class NeuronAdapter(Adapter):
    result: NeuronResult

    def as_tested(self) -> Tested | None:
        return super().as_tested() if self.result.neurons else None


@stage(NeuronAdapter, role="fit")
def neuron_adapter(
    ctx: StageContext,
    folder: Path,
    model: Model,
    chosen: ChosenSet | Neurons,
    samples: TrainSplit,
    training: NeuronSteps,
    seed: int,
    draw: int = 0,
) -> NeuronResult:
    """A `draw` above 0 trains that random set in place of the chosen one. All get the samples in the same order."""
    from trimtab.train.adapter_training import train_adapter
    from trimtab.train.neurons import with_trainable_neurons
    from trimtab.train.objectives import ReplyLoss

    neurons = _members(chosen) if isinstance(chosen, ChosenSet) else chosen
    if not neurons:
        return NeuronResult(samples=0, steps=0, reply_tokens=0, parameters=0, first_loss=0, last_loss=0, neurons=0)
    if draw:
        neurons = _at_random(ctx, model, neurons, seed, draw)
    family = model.source(ctx).family

    def adapt(base: Any, *_: object) -> Any:
        return with_trainable_neurons(base, neurons, family)

    batches = batches_of(sequences_of(ctx, model, samples), training, seed)
    identity = [neuron_adapter.code_hash(), neurons, samples]
    settings = Training(**dict(training))
    curve, parameters = train_adapter(ctx, folder, model, settings, seed, batches, ReplyLoss, identity, adapt)
    result = AdapterResult.of(curve, parameters, len(samples.examples), chain.from_iterable(batches))
    return NeuronResult(**dict(result), neurons=len(neurons))
