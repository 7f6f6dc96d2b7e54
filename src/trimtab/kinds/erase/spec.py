"""The `erase` section of a study."""

from typing import Annotated

from pydantic import Field, field_validator

from trimtab.core.spec import Spec, named
from trimtab.methods.erasers import ERASERS


class Erasing(Spec):
    """Erase the probe's concept, and see whether the model misses it."""

    method: Annotated[str, named(ERASERS)] = "leace"
    """The eraser that gives the verdict. All are reported."""
    continuations: dict[str, str] | None = None
    """By class, the text that should follow an example. Without them, the loss is on the example itself."""
    random: int = Field(99, ge=99, le=9999)
    """Random subspaces of the same rank."""
    examples: int = Field(64, ge=2)
    """Held-out examples that the loss is measured on."""
    scrub: bool = True
    """Also erase at every layer in turn."""

    @field_validator("continuations", mode="before")
    @classmethod
    def _classes_are_text(cls, value: object) -> object:
        """YAML reads the key `true` as a Boolean."""
        if not isinstance(value, dict):
            return value
        return {str(key).lower() if isinstance(key, bool) else str(key): text for key, text in value.items()}
