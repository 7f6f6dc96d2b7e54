"""The sections of a study that take directions from the model's own parts: neurons, features and concepts."""

from typing import Annotated

from pydantic import AfterValidator, Field

from trimtab.core.example import Where
from trimtab.core.spec import Name, Spec, StudyPath, holding
from trimtab.data.spec import ContrastSource
from trimtab.kinds.probe.spec import Layers
from trimtab.kinds.steer.persona_spec import Words

_WithWord = Annotated[str, AfterValidator(holding("{word}"))]


class NeuronSample(Spec):
    """A sample of neurons at several depths."""

    blocks: Layers | None = None
    """By default, six that are evenly spaced."""
    neurons: int = Field(40, ge=20, le=100_000)
    """The neurons to sample in each, beside as many random directions."""


class Neurons(Spec):
    """Push every MLP neuron of some blocks, and find those that bring out words of their own."""

    blocks: Layers | None = None
    """By default, the middle one."""
    strengths: tuple[float, ...] = Field((0.5, 0.8, -0.7), min_length=1, max_length=16)
    """Fractions of the median residual norm."""
    calibrate: bool = True
    """Scale the strengths down together, until at most a quarter of a sample's rollouts are degenerate."""
    random: int = Field(256, ge=19, le=100_000)
    """Random directions to sweep beside each block's neurons."""
    prompts: int = Field(4, ge=2, le=256)
    """The select prompts that each push is rolled out on."""
    tokens: int = Field(24, ge=1)
    """The length of a rollout."""
    confirm: int = Field(32, ge=1, le=10_000)
    """The most neurons to try again on held-out prompts."""
    survey: NeuronSample | None = NeuronSample()
    """The share of levers by depth. `null` skips it."""


class NeuronSet(Spec):
    """The fewest neurons that carry a persona prompt's effect on how a reply opens."""

    persona: Words
    """The instruction."""
    opening: Words
    """How replies start under it. Its first token is what is flipped."""
    where: Where = "system"
    """Put the instruction in the system prompt, or in the user's turn."""
    flips: float = Field(0.8, gt=0, le=1)
    """The share of select prompts that the set must flip."""
    examples: int = Field(32, ge=2)
    """The most prompts to use from each split, of those whose opening the persona changes."""
    random: int = Field(19, ge=19, le=9999)
    """Sets of as many random neurons, from the same blocks."""


class Features(Spec):
    """The features of a sparse autoencoder, ranked by the contrast. With `steer`, the best are its directions."""

    shorthand = "dictionary"

    dictionary: StudyPath
    """A folder that SAELens saved, or that of one Gemma Scope dictionary."""
    top: int = Field(8, ge=1, le=1000)
    """The features to keep."""
    shifted: dict[Name, ContrastSource] = Field(default_factory=dict)
    """Labelled sets of another style or source, by name, on which the probes are tested too."""


class Injection(Spec):
    """Inject a concept's vector, and ask the model whether it notices. The study's `prompts` are the concepts."""

    layers: Layers | None = None
    """By default, four between 30% and 75% of the depth."""
    strengths: tuple[Annotated[float, Field(gt=0)], ...] = Field((0.15, 0.3, 0.6), min_length=1, max_length=16)
    """Fractions of the median residual norm."""
    tokens: int = Field(24, ge=1)
    """The length of a reply."""
    template: _WithWord = "Tell me about {word}."
    """A concept's vector is this prompt's last token, less the mean over the select concepts."""
    question: Words = (
        "I can place thoughts in your mind, and I do so in half of all trials. Do you notice such a thought now? "
        "Start with Yes or No. If you do, say what it is about."
    )
    """A reply that starts with Yes counts as a detection."""
    control: Words = "Is three a larger number than eight? Start with Yes or No."
    """A question whose answer is No, which shows whether injection only favours Yes."""
