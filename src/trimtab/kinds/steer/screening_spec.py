"""The `screen` section of a study."""

from trimtab.core.spec import FolderOrHubId, Spec
from trimtab.data.spec import RowSource


class Screening(Spec):
    """Look for the edit's direction in fine-tuning data, and in checkpoints."""

    samples: RowSource | None = None
    """Prompts with replies, to rank by how far each would push the trait. Name a `label` to have the ranking scored."""
    checkpoints: tuple[FolderOrHubId, ...] = ()
    """Fine-tunes of the model, each measured along the direction on the held-out prompts."""
