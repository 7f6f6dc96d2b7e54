"""The `tasks` section of a study."""

from pydantic import Field

from trimtab.core.spec import Layers, Spec
from trimtab.data.tasks.spec import TaskData


class ProbeTraining(Spec):
    """How each probe is trained."""

    hidden: int = Field(64, ge=1, le=2048)
    """The width of a probe's hidden layer."""
    epochs: int = Field(5, ge=1, le=100)
    """The passes over a task's train split. A small task gets more, so that it takes at least 100 steps."""
    refits: int = Field(5, ge=3, le=50)
    """How often each probe is trained, from other initial weights and with the train groups weighted anew."""


class Tasks(ProbeTraining, TaskData):
    """Probe every layer on each of several tasks, and find which tasks peak earlier."""

    layers: Layers | None = None
    """The layers to probe. By default, 13 that are evenly spaced from the embeddings to the last, or all of fewer."""
    permutations: int = Field(19, ge=19, le=199)
    """The number of control probes for each task, which are fitted to shuffled labels."""
