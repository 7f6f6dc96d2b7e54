"""The `erase` section of a study."""

from typing import Annotated

from pydantic import Field, field_validator

from trimtab.core.spec import Spec, named
from trimtab.methods.erasers import ERASERS


def _class_name(key: object) -> str:
    """A class is named by text, but YAML reads the key `true` as a Boolean and the key `1` as a number."""
    return str(key).lower() if isinstance(key, bool) else str(key)


class Erasing(Spec):
    """Erase the probe's concept, and test whether the model then does worse."""

    method: Annotated[str, named(ERASERS)] = "leace"
    """The eraser that gives the verdict. The others are reported beside it."""
    continuations: dict[str, str] | None = None
    """By class, the text that should follow an example. Without them, the loss is on the example itself."""
    random: int = Field(99, ge=99, le=9999)
    """The number of controls, each of which removes at least as much as the eraser from a random subspace."""
    examples: int = Field(64, ge=2)
    """The number of held-out examples that the loss is measured on."""
    scrub: bool = True
    """Whether to erase at every layer in turn as well. Recorded activations get no scrub."""

    @field_validator("continuations", mode="before")
    @classmethod
    def _classes_are_text(cls, value: object) -> object:
        if not isinstance(value, dict):
            return value
        return {_class_name(key): text for key, text in value.items()}
