"""The `diff` section of a study."""

from pydantic import Field

from trimtab.core.spec import Name, Spec, StudyPath
from trimtab.model.spec import ModelLocation


class Diff(Spec):
    """Compare a fine-tune with the study's `model`, on `prompts` that need no labels."""

    shorthand = "tuned"

    tuned: ModelLocation
    """The fine-tune: a whole model, or an adapter for the study's model. It is run with that model's settings."""
    prompts: int = Field(128, ge=2)
    """The most prompts to use from each half."""
    tokens: int = Field(48, ge=1)
    """The length of the replies."""
    along: dict[Name, StudyPath] = Field(default_factory=dict)
    """Files of directions by name, as `direction.files` takes them. The shift along each is reported."""
