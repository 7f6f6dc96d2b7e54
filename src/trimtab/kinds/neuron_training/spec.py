"""The `neuron_training` section of a study."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from trimtab.core.spec import Spec
from trimtab.data.samples import SampleSource
from trimtab.methods.scorers import AnyScorer, TextScorer
from trimtab.train.spec import Batching, Optimisation

Index = Annotated[int, Field(ge=0)]


class NeuronSteps(Optimisation, Batching):
    """How the neurons are trained. Each random set gets the same training."""

    rate: float = Field(2e-3, gt=0)
    """The highest learning rate."""


class NeuronTraining(Spec):
    """Train some MLP neurons on samples, and leave every other weight as it is."""

    shorthand = "samples"

    samples: SampleSource
    """What to train on. Only the replies are learned."""
    neurons: tuple[tuple[Index, Index], ...] | None = Field(None, min_length=1, max_length=100_000)
    """The block and the index of each neuron, counted from zero. By default, the study's `neuron_set` chooses them."""
    random: int = Field(19, ge=19, le=199)
    """Sets of as many random neurons, from the same blocks. Each is one training run."""
    training: NeuronSteps = NeuronSteps()
    task: AnyScorer | None = None
    """A scorer of the replies to held-out samples' prompts, which is higher where the task is done. By default, the
    words that a reply shares with the sample's own."""
    test_samples: int = Field(64, ge=2)
    """The most held-out samples to measure on."""
    reply_tokens: int = Field(32, ge=1)
    """The length of the replies to those samples' prompts."""

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.neurons and len(set(self.neurons)) < len(self.neurons):
            raise ValueError("`neurons` names a neuron twice")
        if not isinstance(self.task, TextScorer | None):
            raise ValueError("`task` must score text: a judge, a classifier, phrases, a regex or a length")
        return self
