"""The `neurons` section of a study."""

from pydantic import Field

from trimtab.core.spec import Layers, Spec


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
    """The share of steering neurons by depth. `null` skips it."""
