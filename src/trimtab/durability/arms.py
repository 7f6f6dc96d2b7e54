"""The models that are put through the same tests."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trimtab.core.edit import ORIGINAL, Edit
from trimtab.core.example import Prompt, Where
from trimtab.stages.model import Model
from trimtab.stages.stage_context import StageContext


@dataclass(frozen=True)
class Arm:
    """One model in a comparison, such as the original, an edited one, one with an adapter, or one that is asked.

    Build arms inside a stage, from its arguments. The lineage does not follow a model that is passed within an arm.
    """

    name: str
    model: Model
    edit: Edit = ORIGINAL
    request: str | None = None
    """Words that ask for the behaviour, which are added to every prompt."""
    where: Where = "system"
    """Where the request is put."""

    def shown(self, prompt: Prompt) -> Prompt:
        """The prompt as this arm's model gets it."""
        return prompt.told(self.request, self.where) if self.request else prompt


def in_turn(ctx: StageContext, arms: Sequence[Arm]) -> Iterator[Arm]:
    """Each arm, with one model's weights freed before the next one's are loaded."""
    for index, arm in enumerate(arms):
        if index and arm.model.fingerprint != arms[index - 1].model.fingerprint:
            ctx.unload()
        yield arm
