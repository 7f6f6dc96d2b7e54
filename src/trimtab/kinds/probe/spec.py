"""The `probe` section of a study."""

from typing import Annotated

from pydantic import Field

from trimtab.core.spec import Layers, Name, Spec, named
from trimtab.data.spec import ContrastSource
from trimtab.methods.probes import PROBES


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
