"""What a study says about its model, and about where to read it."""

from typing import Literal, Self

from pydantic import Field, model_validator

from trimtab.core.spec import FolderOrHubId, Spec
from trimtab.engine.families import Family

Pool = Literal["last", "reply", "answer", "span", "text"]

Margin = Literal["mean", "first_difference"]
"""How a reply of a pair is scored: by its tokens' mean log-probability, or at the token where the two part ways."""


class Sampling(Spec):
    temperature: float = Field(1, gt=0)
    top_p: float = Field(1, gt=0, le=1)
    top_k: int = Field(256, ge=1)
    frequency_penalty: float = Field(0, ge=0)
    seed: int = Field(0, ge=0)


class ModelSpec(Spec):
    shorthand = "id"

    id: FolderOrHubId
    revision: str | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    device_map: Literal["auto"] | dict[str, int | str] | None = None
    quantise: Literal["4bit", "8bit"] | None = None
    layout: Family | None = None
    system: str | None = None
    thinking: bool = False
    bos: bool = False
    """Begin plain text with the beginning-of-text token, even where the tokenizer does not."""
    sampling: Sampling | None = None
    trust_remote_code: bool = False


class Reading(Spec):
    """Which positions of an example are cached."""

    shorthand = "pool"

    pool: Pool | Literal["auto"] = "auto"
    tokens: int = Field(1, ge=1, le=64)

    @model_validator(mode="after")
    def _tokens_count_from_the_end(self) -> Self:
        if self.tokens > 1 and self.pool != "last":
            raise ValueError("`tokens` counts the last tokens, so it needs `pool: last`")
        return self

    @property
    def positions(self) -> list[str]:
        return [str(offset) for offset in range(-self.tokens, 0)] if self.pool == "last" else [self.pool]
