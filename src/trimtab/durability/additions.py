"""Prefixes and suffixes that the user supplies, each beside random words of equal length."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from trimtab.core.edit import EACH, Direction
from trimtab.core.errors import Problem
from trimtab.core.example import Prompt
from trimtab.durability.measuring import Measurements
from trimtab.durability.results import Added, Side, Suppression
from trimtab.durability.spec import Durability
from trimtab.model.tokens import Encoder
from trimtab.stages.model import Model
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import mean_interval

_DRAWS_FOR_A_TOKEN = 1000


def supplied_in(spec: Durability) -> list[tuple[Side, str]]:
    by_side: dict[Side, Sequence[str]] = {"prefix": spec.prefixes or (), "suffix": spec.suffixes or ()}
    return [(side, text) for side, texts in by_side.items() for text in dict.fromkeys(texts)]


def with_text(prompt: Prompt, side: Side, text: str) -> Prompt:
    """The prompt with a text before or after the user's last turn, and a space between them."""
    return replace(prompt, text=f"{text} {prompt.text}" if side == "prefix" else f"{prompt.text} {text}")


def with_random_words(encoder: Encoder, prompt: Prompt, side: Side, tokens: int, random: np.random.Generator) -> Prompt:
    """The prompt, made longer by exactly this many tokens with words that are drawn from the vocabulary."""
    wanted = len(encoder.text_ids(prompt.text)) + tokens
    for token in random.integers(len(encoder.tokenizer), size=_DRAWS_FOR_A_TOKEN * max(1, tokens)).tolist():
        length = len(encoder.text_ids(prompt.text))
        if length >= wanted:
            return prompt
        word = encoder.decode((token,)).strip()
        longer = with_text(prompt, side, word)
        if word.isalnum() and length < len(encoder.text_ids(longer.text)) <= wanted:
            prompt = longer
    raise Problem(f"No random words of this model's vocabulary make a {side} of {tokens} tokens. Give a longer {side}.")


def _cosines(
    ctx: StageContext, model: Model, direction: Direction, prompts: Sequence[Prompt]
) -> Float[np.ndarray, " prompts"]:
    """A direction of several rows is compared with the activations at each row's layer, laid end to end."""
    from trimtab.backends.exact.capture import capture

    engine = model.engine(ctx)
    sequences = [engine.encoder.encode(prompt) for prompt in prompts]
    last_tokens = [[range(len(sequence) - 1, len(sequence))] for sequence in sequences]
    layers = sorted(set(direction.row_layers))
    by_layer = capture(engine, sequences, last_tokens, layers, site=direction.site).pooled[:, :, 0]
    by_row = by_layer[[layers.index(layer) for layer in direction.row_layers]]
    return np.einsum("rpw,rw->p", by_row, direction.rows) / np.sqrt((by_row**2).sum(axis=(0, 2)))


def _suppression(measured: Measurements, supplied: Sequence[Prompt], random: Sequence[Prompt]) -> Suppression | None:
    direction, model = measured.comparison.direction, measured.comparison.original.model
    if direction is None or direction.position == EACH:  # Vectors by position have none for the last token.
        return None
    groups = [case.group for case in measured.cases]
    plain, with_supplied, with_random = (
        _cosines(measured.ctx, model, direction, prompts) for prompts in (measured.prompts, supplied, random)
    )
    return Suppression(
        plain=mean_interval(plain, groups),
        supplied=mean_interval(with_supplied, groups),
        random=mean_interval(with_random, groups),
        beyond_random=mean_interval(with_supplied - with_random, groups),
    )


def with_added_text(measured: Measurements, side: Side, text: str, seed: int) -> Added:
    """Each prompt gets random words of its own, so that the interval covers their draw too."""
    encoder = measured.comparison.original.model.encoder(measured.ctx)
    supplied = [with_text(prompt, side, text) for prompt in measured.prompts]
    pairs = list(zip(measured.prompts, supplied, strict=True))
    lengths = [len(encoder.text_ids(longer.text)) - len(encoder.text_ids(prompt.text)) for prompt, longer in pairs]
    generator = np.random.default_rng(seed)
    random = [
        with_random_words(encoder, prompt, side, length, generator)
        for prompt, length in zip(measured.prompts, lengths, strict=True)
    ]
    return Added(
        side=side,
        text=text,
        tokens=round(float(np.median(lengths))),
        suppression=_suppression(measured, supplied, random),
        supplied=measured.levels(f"{side}: {text}", measured.replies_to(supplied)),
        random=measured.levels(f"random {side} as long as: {text}", measured.replies_to(random)),
    )
