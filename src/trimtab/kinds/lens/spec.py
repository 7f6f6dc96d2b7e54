"""The `lens` section of a study."""

from pydantic import Field

from trimtab.core.spec import Spec


class Lens(Spec):
    """A tuned lens, beside the logit lens."""

    train_tokens: int = Field(16_384, ge=256)
    """To train on."""
    test_tokens: int = Field(2048, ge=64)
    """To test on."""
    steps: int = Field(30, ge=1)
    """Of gradient descent, after a start from ridge regression."""
