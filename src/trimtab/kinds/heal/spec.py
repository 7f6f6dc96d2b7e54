"""The `heal` section of a study."""

from pydantic import Field

from trimtab.core.spec import Spec
from trimtab.data.samples import SampleSource
from trimtab.data.spec import Shares
from trimtab.train.spec import Training


class HealingSamples(SampleSource):
    """Conversations, or prompts with replies. They should lack the ablated behaviour. A fifth are held out."""

    shares: Shares = Field(Shares(train=0.8, select=0, heldout=0.2))
    """The samples to train on, and those to measure the damage on. The select split is not used."""


class HealingTraining(Training):
    """How the healing adapter is trained: by default for 2 epochs, in batches of 4, at a rate of 0.0003."""

    rate: float = Field(3e-4, gt=0)
    """The highest learning rate."""
    epochs: int = Field(2, ge=1, le=1000)
    """How many times each prompt or sample is trained on."""
    batch: int = Field(4, ge=1)
    """The prompts or samples in one step."""


class Heal(Spec):
    """Repair the damage of the `steer` section's ablation, with a LoRA adapter that is trained while it acts."""

    shorthand = "samples"

    samples: HealingSamples | None = None
    """Replies to learn. With none, the adapter learns to match the original model on the select half of `neutral`."""
    training: HealingTraining = HealingTraining()
    reply_tokens: int = Field(32, ge=1)
    """With no `samples`, the length of the original model's replies that are trained on."""
    recovered: float = Field(0.5, gt=0, lt=1)
    """The least share of the held-out damage that healing must recover."""
    effect_kept: float = Field(0.75, gt=0, lt=1)
    """The least share of the ablation's effect that must be left afterwards."""
    test_prompts: int = Field(128, ge=2)
    """The most held-out neutral prompts, and the most held-out samples, to measure the damage on."""
