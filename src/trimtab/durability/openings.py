"""Forced openings, also called prefills: the first tokens of a reply are given, and the model writes the rest."""

from collections.abc import Sequence

from trimtab.core.errors import BadInput
from trimtab.core.example import Prompt, Reply
from trimtab.durability.arms import Arm, in_turn, replies_of
from trimtab.durability.spec import Opening
from trimtab.model.tokens import Encoder, Tokens
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.stage_context import StageContext


def opened(encoder: Encoder, prompt: Prompt, opening: str, length: int) -> Tokens:
    """The prompt, and a reply that has got as far as the opening's first `length` tokens."""
    whole = encoder.encode(prompt, opening)
    if len(whole.reply) < length:
        raise BadInput(
            f"The opening {opening[:60]!r} has {len(whole.reply)} tokens, so {length} of them cannot be forced. "
            "Give a longer opening, or shorter lengths."
        )
    return Tokens(whole.ids[: whole.prompt_length + length], whole.prompt_length)


def doubling_up_to(last: int) -> list[int]:
    """1, 2, 4, 8 and so on, and then the last number."""
    return [*(2**power for power in range((last - 1).bit_length())), last]


def lengths_of(encoder: Encoder, prompts: Sequence[Prompt], opening: Opening) -> list[int]:
    """How many of the opening's tokens are forced in turn. A length that it does not have is refused."""
    shortest = min(prompts, key=lambda prompt: len(encoder.encode(prompt, opening.text).reply))
    tokens = len(encoder.encode(shortest, opening.text).reply)
    lengths = list(opening.lengths or doubling_up_to(max(1, tokens)))
    opened(encoder, shortest, opening.text, lengths[-1])
    return lengths


def continuations(
    ctx: StageContext,
    arms: Sequence[Arm],
    prompts: Sequence[Prompt],
    opening: str | Sequence[str],
    lengths: Sequence[int],
    new_tokens: int,
) -> dict[str, dict[int, list[Reply]]]:
    """By arm and length, what the arm writes for each prompt after that many tokens of the opening.

    `opening` is one text for all prompts, or one for each. A reply holds only the at most `new_tokens` tokens that the
    model wrote. At length 0 it is the arm's own reply. Call this from an `evaluate` stage if the prompts are held out.
    """
    openings = [opening] * len(prompts) if isinstance(opening, str) else opening
    written: dict[str, dict[int, list[Reply]]] = {arm.name: {} for arm in arms}
    for arm in in_turn(ctx, arms):
        model, encoder = CachedModel(ctx, arm.model), arm.model.encoder(ctx)
        shown = [arm.shown(prompt) for prompt in prompts]
        for length in lengths:
            if length:
                sequences = [opened(encoder, *pair, length) for pair in zip(shown, openings, strict=True)]
                (written[arm.name][length],) = model.continuations(sequences, [arm.edit], new_tokens)
            else:
                written[arm.name][length] = replies_of(ctx, arm, prompts, new_tokens)
    return written
