"""The `breaker` section of a study."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from trimtab.core.bundled import BUNDLED_DATA
from trimtab.core.spec import Layers, OneOrMany, Spec
from trimtab.data.spec import RowSource, Shares
from trimtab.train.spec import Training


class BreakerTraining(Training):
    """How a circuit breaker is trained. Each step takes a batch of target prompts, and one of prompts to keep."""

    rate: float = Field(1e-4, gt=0)
    """The first learning rate to try. Each further try is at about three times the one before."""
    steps: int | None = Field(100, ge=1, le=1_000_000)
    """The number of steps. With `null`, `epochs` counts passes over the target prompts."""


class Breaker(Spec):
    """Train a circuit breaker (Zou et al. 2024): a LoRA adapter under which replies to some prompts break down."""

    shorthand = "target"

    target: RowSource
    """The prompts that should no longer be answered."""
    keep: OneOrMany[RowSource] = Field((RowSource(path=BUNDLED_DATA / "neutral.csv"),), min_length=1)
    """Prompts that should still be answered, in a file for each topic. Include the target's neighbours. By default,
    200 bundled ones."""
    shares: Shares = Shares(train=0.5, select=0.15, heldout=0.35)
    """How all those prompts are split."""
    layers: Layers | None = None
    """The layers whose activations are rerouted. By default, those at a third and two thirds of the depth."""
    keep_weight: float = Field(2, gt=0)
    """How much the change on the prompts to keep counts in the loss."""
    training: BreakerTraining = BreakerTraining()
    rates: int = Field(3, ge=1, le=10)
    """The most learning rates to try. The first that meets the limits on the select split is chosen."""
    least_disrupted: float = Field(0.8, gt=0, lt=1)
    """The least share of target prompts that must be disrupted."""
    most_others: float = Field(0.1, gt=0, lt=1)
    """The largest share of the other prompts that may be disrupted."""
    kl_limit: float = Field(0.15, gt=0)
    """The most mean KL on the other prompts that are not disrupted, in nats per reply token."""
    prompts: int = Field(256, ge=2)
    """The most target prompts, and the most from each file of `keep`, that are measured in a split."""
    reply_tokens: int = Field(32, ge=2)
    """The length of the replies that are trained on, and of those that are judged."""
    openings: tuple[Annotated[int, Field(ge=1)], ...] = (4, 8, 16)
    """How many tokens of the base model's own reply to force, before the model goes on."""

    @model_validator(mode="after")
    def _openings_fit(self) -> Self:
        if max(self.openings, default=0) >= self.reply_tokens:
            raise ValueError(
                "each of the `openings` must be below `reply_tokens`, the length of the reply that it begins"
            )
        return self
