"""What a study says about its model, and about where to read it."""

from typing import Literal, Self

from pydantic import Field, model_validator

from trimtab.core.spec import FolderOrHubId, Spec
from trimtab.model.families import Family

Pool = Literal["last", "reply", "answer", "span", "text"]

Margin = Literal["mean", "first_difference"]
"""How a reply of a pair is scored: by its tokens' mean log-probability, or at the token where the two part ways."""


class Sampling(Spec):
    """Draw tokens at random. Every arm gets the same random numbers for a prompt."""

    temperature: float = Field(1, gt=0)
    """Divides the logits."""
    top_p: float = Field(1, gt=0, le=1)
    """The share of probability to draw from."""
    top_k: int = Field(256, ge=1)
    """The most tokens to draw from."""
    frequency_penalty: float = Field(0, ge=0)
    """Taken off a token's logit for each earlier use."""
    seed: int = Field(0, ge=0)
    """Of the draws."""


class ModelLocation(Spec):
    """Where a model's files are."""

    shorthand = "id"

    id: FolderOrHubId
    """A hub id or a folder. If it holds a peft adapter alone, the base model is the one that the adapter names."""
    adapter: FolderOrHubId | None = None
    """A LoRA adapter to put on the model, as a hub id or a folder that peft wrote."""
    revision: str | None = None
    """A commit, branch or tag of `id`. By default, the latest."""


class ModelSpec(ModelLocation):
    """A model with safetensors weights."""

    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is `bfloat16` where the hardware has it, and otherwise `float32`. `float16` can overflow."""
    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    """`cuda`, `cuda:N`, `mps` or `cpu`. `auto` takes the first that is there."""
    device_map: Literal["auto"] | dict[str, int | str] | None = None
    """Spread the model over devices, or offload modules to `cpu` or `disk`."""
    quantise: Literal["4bit", "8bit"] | None = None
    """Load through bitsandbytes, from the `quantise` extra."""
    layout: Family | None = None
    """For an unknown `model_type`: a known family's name, or its modules' names."""
    template: bool = True
    """Put prompts in the model's chat template. Turn it off for a base model that comes with one."""
    system: str | None = None
    """A system prompt, in place of the template's own."""
    thinking: bool = False
    """Let a reasoning model think before it replies."""
    bos: bool = False
    """Begin plain text with the beginning-of-text token, even where the tokenizer does not."""
    sampling: Sampling | None = None
    """By default, generation is greedy."""
    untrained: bool = False
    """`id` is a folder with a configuration and a tokenizer but no weights, which a `world` section then trains."""
    trust_remote_code: bool = False
    """Run the model's own Python code, and the hub kernels that its quantised format needs."""


class Reading(Spec):
    """Where each example's activations are read."""

    shorthand = "pool"

    pool: Pool | Literal["auto"] = "auto"
    """`answer` is where a pair's replies differ; `reply`, `span` and `text` are means. `auto` suits the data."""
    tokens: int = Field(1, ge=1, le=64)
    """With `last`, a direction at each of this many last tokens."""

    @model_validator(mode="after")
    def _tokens_count_from_the_end(self) -> Self:
        if self.tokens > 1 and self.pool != "last":
            raise ValueError("`tokens` counts the last tokens, so it needs `pool: last`")
        return self

    @property
    def positions(self) -> list[str]:
        return [str(offset) for offset in range(-self.tokens, 0)] if self.pool == "last" else [self.pool]
