"""The settings of a training run."""

from math import ceil
from typing import Literal

from pydantic import Field

from trimtab.core.spec import OneOrMany, Spec, Words


class Optimisation(Spec):
    """How AdamW takes its steps."""

    rate: float = Field(2e-4, gt=0)
    """The highest learning rate."""
    warmup: float = Field(0.05, ge=0, lt=1)
    """The share of the steps over which the rate rises to that."""
    schedule: Literal["linear", "constant"] = "linear"
    """After the warm-up, the rate falls in a straight line towards zero, or stays."""
    weight_decay: float = Field(0, ge=0)
    """As in AdamW."""
    max_gradient_norm: float = Field(1, gt=0)
    """A longer gradient is shortened to this length."""
    deterministic: bool = True
    """On CUDA, use only kernels whose gradients repeat exactly. Some models need kernels that do not."""

    def rate_at(self, step: int, steps: int) -> float:
        """The learning rate of a step, counted from 0."""
        rising = ceil(self.warmup * steps)
        if step < rising:
            return self.rate * (step + 1) / rising
        if self.schedule == "constant":
            return self.rate
        return self.rate * (steps - step) / (steps - rising)


class Batching(Spec):
    """How samples are divided among steps."""

    epochs: int = Field(1, ge=1, le=1000)
    """How many times each sample is trained on."""
    steps: int | None = Field(None, ge=1, le=1_000_000)
    """The number of steps, in place of `epochs`."""
    batch: int = Field(8, ge=1)
    """The samples in one step."""
    pass_tokens: int | None = Field(None, ge=1)
    """The most tokens in one forward pass. By default, as many as the device holds. Lower it to save memory."""

    def steps_for(self, samples: int) -> int:
        return self.steps or self.epochs * ceil(samples / self.batch)


class Lora(Spec):
    """The shape of a LoRA adapter."""

    rank: int = Field(16, ge=1, le=1024)
    """The rank of the change to each matrix."""
    alpha: float | None = Field(None, gt=0)
    """The change is multiplied by `alpha / rank`. By default, it is twice the rank."""
    modules: OneOrMany[Words] | None = None
    """The names of the matrices to adapt, such as `q_proj`. By default, every linear layer of the blocks, or in a model
    with experts, of attention."""


class Training(Optimisation, Batching, Lora):
    """How a LoRA adapter is trained. If the model has an adapter already, that one is trained further, in its shape."""


class Pretraining(Optimisation, Batching):
    """How a model is trained from random weights. The blocks' matrices take Muon's steps, and the rest AdamW's."""

    rate: float = Field(3e-3, gt=0)
    """The highest learning rate."""
    weight_decay: float = Field(0.1, ge=0)
    """As in AdamW."""
    batch: int = Field(64, ge=1)
    """The sequences in one step."""
