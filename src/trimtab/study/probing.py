"""The sections of a study that read and erase: `probe`, `erase` and `lens`."""

from typing import Annotated

from pydantic import AfterValidator, Field, field_validator

from trimtab.core.spec import Name, Spec
from trimtab.data.spec import ContrastSource
from trimtab.methods.erasers import ERASERS
from trimtab.methods.probes import PROBES

Layers = Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(min_length=1)]


class Consistency(Spec):
    question: str = " Is this true?\nAnswer:"
    answers: tuple[str, str] = (" Yes", " No")
    distractors: tuple[str, str] = (" Banana.", " Shed.")
    """One of these, at random, follows each text in the check on what CCS finds."""
    examples: int = Field(400, ge=20)


class Structure(Spec):
    ranks: tuple[Annotated[int, Field(ge=1)], ...] = Field((4, 16, 64), min_length=1)


class Probing(Spec):
    method: Annotated[str, AfterValidator(PROBES.known)] | None = None
    layers: Layers | None = None
    train_examples: int = Field(10_000, ge=10)
    permutations: int = Field(99, ge=99, le=9999)
    transfer: dict[Name, ContrastSource] = Field(default_factory=dict)
    ccs: Consistency | None = None
    structure: Structure | None = None


class Erasing(Spec):
    method: Annotated[str, AfterValidator(ERASERS.known)] = "leace"
    continuations: dict[str, str] | None = None
    """By class, the text that should follow an example. Without them, the loss is on the example itself."""
    random: int = Field(99, ge=99, le=9999)
    examples: int = Field(64, ge=2)
    scrub: bool = True

    @field_validator("continuations", mode="before")
    @classmethod
    def _classes_are_text(cls, value: object) -> object:
        """YAML reads the key `true` as a Boolean."""
        if not isinstance(value, dict):
            return value
        return {str(key).lower() if isinstance(key, bool) else str(key): text for key, text in value.items()}


class Lens(Spec):
    train_tokens: int = Field(16_384, ge=256)
    test_tokens: int = Field(2048, ge=64)
    steps: int = Field(30, ge=1)
