"""The `probe` section of a study."""

from typing import Annotated

from pydantic import Field

from trimtab.core.spec import Layers, Name, Spec, named
from trimtab.data.spec import ContrastSource
from trimtab.methods.probes import PROBES


class Consistency(Spec):
    """Contrast-consistent search (CCS), which fits a probe with no labels, beside the zero-shot answer."""

    question: str = " Is this true?\nAnswer:"
    """The question that follows each text."""
    answers: tuple[str, str] = (" Yes", " No")
    """The true and the false answer."""
    distractors: tuple[str, str] = (" Banana.", " Shed.")
    """To check what CCS finds, it is fitted again with one of these, at random, after each text."""
    examples: int = Field(400, ge=20)
    """The most examples to use from each split."""


class Structure(Spec):
    """The structural probe, which reads parse trees from activations. It needs a treebank."""

    ranks: tuple[Annotated[int, Field(ge=1)], ...] = Field((4, 16, 64), min_length=1)
    """The ranks that the probe's map may have. The select split chooses one."""


class Probing(Spec):
    """Fit a probe at each layer, and choose one on the select split."""

    method: Annotated[str, named(PROBES)] | None = None
    """The sort of probe. By default it is `logistic`, or `ridge` for numbers."""
    layers: Layers | None = None
    """The layers to probe. By default, all are probed."""
    train_examples: int = Field(10_000, ge=10)
    """The most examples that a probe is fitted on."""
    permutations: int = Field(99, ge=99, le=9999)
    """The number of control probes, which are fitted to shuffled labels."""
    transfer: dict[Name, ContrastSource] = Field(default_factory=dict)
    """Other data sets by name. A probe is fitted on each set, and tested on every set."""
    ccs: Consistency | None = None
    structure: Structure | None = None
