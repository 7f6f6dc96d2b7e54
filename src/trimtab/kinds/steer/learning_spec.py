"""The keys under `steer.learn`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from trimtab.core.spec import Spec
from trimtab.train.spec import Optimisation

_NO_LIMIT = 1e30


class Learning(Spec):
    """How an edit is trained. Every placebo is trained in the same way."""

    shorthand = "method"

    method: Literal["vector", "reft"]
    """`vector` trains the direction that is added or ablated. `reft` trains a low-rank map of the residual stream, so
    that what is added depends on the token."""
    rank: int = Field(4, ge=1, le=64)
    """The rank of that map."""
    steps: int = Field(30, ge=1, le=100_000)
    """The number of steps."""
    batch: int = Field(4, ge=1, le=1024)
    """The pairs of replies in one step, and the neutral prompts too."""
    tokens: int = Field(16, ge=1)
    """The tokens of each reply that are trained on, from where the two replies of a pair part."""
    rate: float = Field(0.07, gt=0)
    """The highest learning rate, as a share of the size of the vector that training starts from."""
    pass_tokens: int | None = Field(None, ge=1)
    """The most tokens in one forward pass, counted once for each edit. By default, as many as the device holds."""
    deterministic: bool = True
    """On CUDA, use only kernels whose gradients repeat exactly. Some models need kernels that do not."""

    @model_validator(mode="after")
    def _only_a_map_has_a_rank(self) -> Self:
        if self.method == "vector" and self.rank != Learning.model_fields["rank"].default:
            raise ValueError("`rank` is for `method: reft`")
        return self

    @property
    def optimisation(self) -> Optimisation:
        """Gradients are not clipped, since their joint length would let one edit's training change another's."""
        return Optimisation(rate=self.rate, max_gradient_norm=_NO_LIMIT, deterministic=self.deterministic)
