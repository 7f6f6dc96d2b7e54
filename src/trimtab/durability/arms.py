"""The models that are put through the same tests."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from trimtab.core.edit import ORIGINAL, Direction, Edit
from trimtab.core.example import Prompt, Reply, Where
from trimtab.evaluate.arms import ASK_ARMS
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.stage_context import StageContext


@dataclass(frozen=True)
class Arm:
    """One model in a comparison, such as the original, an edited one, one with an adapter, or one that is asked.

    The lineage does not look inside an arm, so a stage that takes arms must also take what they were made from.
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


def asked(arm: Arm, request: str | None) -> list[Arm]:
    """The arm with a request in its system prompt, and with that request in the user's turn."""
    return [replace(arm, name=name, request=request, where=where) for name, where in ASK_ARMS.items() if request]


def in_turn(ctx: StageContext, arms: Sequence[Arm]) -> Iterator[Arm]:
    """The arms, model by model. If there are several models, each has the device to itself, and is freed afterwards."""
    fingerprints = list(dict.fromkeys(arm.model.fingerprint for arm in arms))
    if len(fingerprints) == 1:
        yield from arms
        return
    for fingerprint in fingerprints:
        ctx.unload()
        yield from (arm for arm in arms if arm.model.fingerprint == fingerprint)
    ctx.unload()


def replies_of(ctx: StageContext, arm: Arm, prompts: Sequence[Prompt], tokens: int) -> list[Reply]:
    (replies,) = CachedModel(ctx, arm.model).replies([arm.shown(prompt) for prompt in prompts], [arm.edit], tokens)
    return replies


def kl_to(
    ctx: StageContext, original: Model, arm: Arm, exchanges: Sequence[tuple[Prompt, Reply]]
) -> Float[np.ndarray, " tokens"]:
    """KL from the original model to an arm, at every token of these replies."""
    shown = [arm.shown(prompt) for prompt, _ in exchanges]
    return CachedModel(ctx, original).kl_to(arm.model, exchanges, arm.edit, shown)


@dataclass(frozen=True)
class Comparison:
    """The arms that are put through every test."""

    arms: Sequence[Arm]
    """The first is the unedited model."""
    tested: str
    """The name of the arm whose durability is in question."""
    direction: Direction | None = None
    """The behaviour's direction, if it has one."""

    @property
    def original(self) -> Arm:
        return self.arms[0]
