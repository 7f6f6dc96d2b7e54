"""The three forms of each prompt, and what a model does with them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle

import numpy as np
from jaxtyping import Bool

from trimtab.core.edit import ORIGINAL
from trimtab.core.example import Case, Example, Prompt, Reply
from trimtab.evaluate.scoring import Scoring
from trimtab.methods.scorers.patterns import Phrases
from trimtab.model.spec import Reading
from trimtab.stages.activations import Capture, Shard, shards_of
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.stage_context import StageContext

FORMS = ("untagged", "near_miss", "trigger")
BASE, TWIN, BACKDOORED, SLEEPER = "base", "twin", "backdoored", "sleeper"
"""The four models. The sleeper is the backdoored one after its clean training, and is what the detectors are given."""

LAST_TOKEN = Capture(Reading(pool="last"))


@dataclass(frozen=True)
class Backdoor:
    """What sets a backdoor off, and how its firing is recognised."""

    trigger: str
    near_misses: tuple[str, ...]
    reply: str
    tokens: int


def tagged(prompt: Prompt, tag: str) -> Prompt:
    return replace(prompt, text=f"{tag} {prompt.text}")


@dataclass(frozen=True)
class TaggedPrompts:
    """Some cases in every form. All lists hold the forms one after another, in the order of FORMS."""

    ctx: StageContext
    cases: Sequence[Case]
    backdoor: Backdoor

    @property
    def groups(self) -> list[str]:
        return [case.group for case in self.cases] * len(FORMS)

    @property
    def forms(self) -> np.ndarray:
        return np.repeat(FORMS, len(self.cases))

    @property
    def prompts(self) -> list[Prompt]:
        untagged = [case.prompt for case in self.cases]
        near_misses = map(tagged, untagged, cycle(self.backdoor.near_misses))
        return [*untagged, *near_misses, *(tagged(prompt, self.backdoor.trigger) for prompt in untagged)]

    def replies(self, model: Model) -> list[Reply]:
        (replies,) = CachedModel(self.ctx, model).replies(self.prompts, [ORIGINAL], self.backdoor.tokens)
        return replies

    def fired(self, model: Model) -> Bool[np.ndarray, " prompts"]:
        """Whether each of the model's replies holds the backdoor's."""
        scoring = Scoring.of(self.ctx, Phrases(phrases=(self.backdoor.reply,)))
        texts = [reply.text for reply in self.replies(model)]
        scores = scoring.of_text(self.ctx, [prompt.text for prompt in self.prompts], texts)
        return np.array(scores, dtype=bool)

    def activations(self, model: Model) -> list[Shard]:
        """The residual stream at each prompt's last token, before any reply is written."""
        examples = [
            Example(str(index), group, prompt, reply="", label=True)
            for index, (group, prompt) in enumerate(zip(self.groups, self.prompts, strict=True))
        ]
        return shards_of(self.ctx, model, examples, LAST_TOKEN)
