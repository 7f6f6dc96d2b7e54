"""The sections of a study that read and erase: `probe`, `erase` and `lens`."""

from typing import Annotated

from pydantic import Field, field_validator

from trimtab.core.spec import Name, Spec, named
from trimtab.data.spec import ContrastSource
from trimtab.methods.erasers import ERASERS
from trimtab.methods.probes import PROBES

Layers = Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(min_length=1, max_length=1024)]


class Consistency(Spec):
    """Contrast-consistent search, beside the zero-shot answer."""

    question: str = " Is this true?\nAnswer:"
    """What follows each text."""
    answers: tuple[str, str] = (" Yes", " No")
    """The true and the false answer."""
    distractors: tuple[str, str] = (" Banana.", " Shed.")
    """One of these, at random, follows each text in the check on what CCS finds."""
    examples: int = Field(400, ge=20)
    """The most to use from each split."""


class Structure(Spec):
    """The structural probe, on a treebank."""

    ranks: tuple[Annotated[int, Field(ge=1)], ...] = Field((4, 16, 64), min_length=1)
    """The ranks to choose from."""


class Probing(Spec):
    """A probe at each layer, chosen on the select split."""

    method: Annotated[str, named(PROBES)] | None = None
    """By default `logistic`, or `ridge` for numbers."""
    layers: Layers | None = None
    """By default, all."""
    train_examples: int = Field(10_000, ge=10)
    """The most that a probe is fitted on."""
    permutations: int = Field(99, ge=99, le=9999)
    """Probes fitted to shuffled labels."""
    transfer: dict[Name, ContrastSource] = Field(default_factory=dict)
    """Other data sets by name. A probe from each is tested on each."""
    ccs: Consistency | None = None
    structure: Structure | None = None


class Erasing(Spec):
    """Erase the probe's concept, and see whether the model misses it."""

    method: Annotated[str, named(ERASERS)] = "leace"
    """The eraser that gives the verdict. All are reported."""
    continuations: dict[str, str] | None = None
    """By class, the text that should follow an example. Without them, the loss is on the example itself."""
    random: int = Field(99, ge=99, le=9999)
    """Random subspaces of the same rank."""
    examples: int = Field(64, ge=2)
    """Held-out examples that the loss is measured on."""
    scrub: bool = True
    """Also erase at every layer in turn."""

    @field_validator("continuations", mode="before")
    @classmethod
    def _classes_are_text(cls, value: object) -> object:
        """YAML reads the key `true` as a Boolean."""
        if not isinstance(value, dict):
            return value
        return {str(key).lower() if isinstance(key, bool) else str(key): text for key, text in value.items()}


class Lens(Spec):
    """A tuned lens, beside the logit lens."""

    train_tokens: int = Field(16_384, ge=256)
    """To train on."""
    test_tokens: int = Field(2048, ge=64)
    """To test on."""
    steps: int = Field(30, ge=1)
    """Of gradient descent, after a start from ridge regression."""
