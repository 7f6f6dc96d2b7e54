"""Sequences to train on, for methods that need only prompts."""

from collections.abc import Sequence

from trimtab.core.edit import ORIGINAL
from trimtab.core.example import Prompt
from trimtab.model.tokens import Tokens
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.stage_context import StageContext


def with_own_replies(ctx: StageContext, model: Model, prompts: Sequence[Prompt], tokens: int) -> list[Tokens]:
    """Each prompt, followed by the model's own reply of at most this many tokens."""
    (replies,) = CachedModel(ctx, model).replies(prompts, [ORIGINAL], tokens)
    encoder = model.encoder(ctx)
    return [encoder.encode(prompt).answered(reply.tokens) for prompt, reply in zip(prompts, replies, strict=True)]
