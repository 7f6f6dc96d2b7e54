"""The `lorra` section of a study."""

from typing import Self

from pydantic import Field, model_validator

from trimtab.core.bundled import BUNDLED_DATA
from trimtab.core.example import Where
from trimtab.core.spec import Layers, Spec, Words
from trimtab.data.spec import RowSource
from trimtab.methods.scorers import AnyScorer, TextScorer
from trimtab.train.spec import Training


class LorraTraining(Training):
    """How a LoRRA adapter is trained. Its control gets the same training."""

    rate: float = Field(3e-4, gt=0)
    """The highest learning rate."""
    steps: int | None = Field(70, ge=1, le=1_000_000)
    """The number of steps. With `null`, `epochs` applies."""
    rank: int = Field(8, ge=1, le=1024)
    """The rank of the change to each matrix."""


class Lorra(Spec):
    """Train a LoRA adapter to move the activations as one instruction does beside another (Zou et al. 2023)."""

    positive: Words
    """An instruction that asks for the behaviour."""
    negative: Words
    """An instruction that asks for its opposite."""
    behaviour: AnyScorer
    """A scorer of text, which is higher where a reply shows the behaviour."""
    control: tuple[Words, Words] = ("Write in a formal style.", "Write in a casual style.")
    """Two instructions that have nothing to do with the behaviour. The control is trained on them."""
    where: Where = "user"
    """Put the instructions in the system prompt, or in the user's turn."""
    layers: Layers | None = None
    """The layers whose activations are moved. By default, every second one from a third to two thirds of the depth."""
    strength: float = Field(5, gt=0)
    """In training, the activations move by this multiple of the difference between the two instructions."""
    training: LorraTraining = LorraTraining()
    kl_budget: float = Field(0.1, gt=0)
    """The most mean KL on the select half of `neutral`. Each trained adapter is scaled to come close to it."""
    neutral: RowSource = RowSource(path=BUNDLED_DATA / "neutral.csv")
    """Prompts that KL is measured on, split in half. By default, 200 bundled ones."""
    smallest_effect: float = Field(0.1, ge=0)
    """The least change that counts, in the scorer's units. The default is for a share of replies."""
    prompts: int = Field(256, ge=2)
    """The most prompts to train on, and the most to judge on."""
    reply_tokens: int = Field(32, ge=1)
    """The length of the replies that are trained on, and of those that are judged."""

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if not isinstance(self.behaviour, TextScorer):
            raise ValueError("`behaviour` must score text: a judge, a classifier, phrases, a regex or a length")
        if self.behaviour.bounds is None and "smallest_effect" not in self.model_fields_set:
            raise ValueError("this `behaviour` is no share of replies, so give `smallest_effect` in its own units")
        if self.positive == self.negative or self.control[0] == self.control[1]:
            raise ValueError("the two instructions of a pair must differ")
        return self
