"""The `features` section of a study."""

from pydantic import Field

from trimtab.core.spec import Name, Spec, StudyPath
from trimtab.data.spec import ContrastSource


class Features(Spec):
    """The features of a sparse autoencoder, ranked by the contrast. With `steer`, the best are its directions."""

    shorthand = "dictionary"

    dictionary: StudyPath
    """A folder that SAELens saved, or that of one Gemma Scope dictionary."""
    top: int = Field(8, ge=1, le=1000)
    """The features to keep."""
    shifted: dict[Name, ContrastSource] = Field(default_factory=dict)
    """Labelled sets of another style or source, by name, on which the probes are tested too."""
