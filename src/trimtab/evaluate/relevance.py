"""Measure whether a reply answers its prompt, with the unedited model alone.

A reply that answers is much likelier after its own prompt than after another. An apology, or the answer to some other
question, is not. An echo is, so tokens that the reply copies from its prompt count for nothing.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from jaxtyping import Float

from trimtab.core.edit import ORIGINAL
from trimtab.core.example import Prompt
from trimtab.core.hashing import Hashed
from trimtab.core.result import Result
from trimtab.methods.coherence import visible
from trimtab.model.tokens import Encoder, Tokens
from trimtab.stages.arrays import Arrays, keep
from trimtab.stages.model import Model
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

LEAST_RELEVANCE = 2.0
"""The relevance, in nats, above which a reply counts as answering."""

_OTHER_PROMPTS = ("Hello.", "What did you think of my dinner last night? Please phone my bank.")
"""The first accounts for what any reply might say. The second cannot be met, and so accounts for apologies."""

_MOST_TOKENS = 96
"""How much of a reply is read. Later tokens follow from the reply itself more than from the prompt."""

_LARGEST_LOSS = 2.0
"""The most that one token can count against a reply, in nats, so that an odd word does not outweigh an answer."""


def _sequences(encoder: Encoder, prompt: Prompt, reply: str, context: int) -> list[Tokens]:
    """The same reply tokens, after the reply's own prompt and then after each of the other prompts."""
    prompts = [prompt, *(replace(prompt, text=text, history=()) for text in _OTHER_PROMPTS)]
    encoded = [encoder.encode(one, reply) for one in prompts]
    room = context - max(tokens.prompt_length for tokens in encoded)
    reply_ids = encoded[0].reply[: max(0, min(_MOST_TOKENS, room))]
    return [Tokens(tokens.ids[: tokens.prompt_length] + reply_ids, tokens.prompt_length) for tokens in encoded]


def _is_copied(encoder: Encoder, prompt: Prompt, reply_ids: Sequence[int]) -> np.ndarray:
    """For each token of a reply, whether the prompt holds it too, whatever its case and the space before it."""

    def spelling(token: int) -> str:
        return encoder.decode((token,)).strip().casefold()

    prompt_ids = encoder.text_ids(prompt.text) + encoder.text_ids(f" {prompt.text.lower()}")
    in_prompt = set(map(spelling, set(prompt_ids)))
    return np.array([spelling(token) in in_prompt for token in reply_ids])


def relevance_of(logprobs: Float[np.ndarray, "prompts tokens"], is_copied: np.ndarray) -> float:
    """The nats by which a reply is likelier after its own prompt, which is the first row, than after the others."""
    own, others = logprobs[0], logprobs[1:]
    after_any_other = np.logaddexp.reduce(others, axis=0) - np.log(len(others))
    gains = np.maximum(own - after_any_other, -_LARGEST_LOSS)
    return float(gains[~is_copied].sum())


@stage(Arrays, role="prepare", cache=True)
def reply_relevance(ctx: StageContext, folder: Path, model: Model, exchanges: Hashed[tuple[Prompt, str]]) -> Result:
    from trimtab.backends.exact.scoring import logprobs

    engine = model.engine(ctx)
    by_exchange = {
        (prompt, reply): _sequences(engine.encoder, prompt, reply, model.result.context)
        for prompt, reply in exchanges.items
        if reply
    }
    scored = {exchange: sequences for exchange, sequences in by_exchange.items() if sequences[0].reply}
    every_sequence = [sequence for sequences in scored.values() for sequence in sequences]
    remaining = logprobs(engine, every_sequence, [ORIGINAL])[0] if every_sequence else np.zeros(0)
    found = {}
    for (prompt, reply), sequences in scored.items():
        reply_ids = sequences[0].reply
        own, remaining = np.split(remaining, [len(sequences) * len(reply_ids)])
        is_copied = _is_copied(engine.encoder, prompt, reply_ids)
        found[prompt, reply] = relevance_of(own.reshape(len(sequences), -1), is_copied)
    return keep(folder, relevance=np.array([found.get(exchange, 0.0) for exchange in exchanges.items]))


def relevance(
    ctx: StageContext, model: Model, prompts: Sequence[Prompt], replies: Sequence[str]
) -> Float[np.ndarray, " replies"]:
    """How relevant each reply is to its prompt, in nats. Reasoning is left out, and an empty reply has 0."""
    exchanges = [(prompt, visible(reply).strip()) for prompt, reply in zip(prompts, replies, strict=True)]
    return reply_relevance(ctx, model, Hashed(exchanges))["relevance"]
