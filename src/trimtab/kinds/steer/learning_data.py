"""What a learned edit and its placebos are trained on. The edit is the first of them, and has the index 0."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trimtab.core.edit import ORIGINAL, Edit
from trimtab.core.example import Example, Prompt
from trimtab.kinds.steer.learning_spec import Learning
from trimtab.kinds.steer.sides import LabelledReplies
from trimtab.methods.coherence import flaws
from trimtab.model.tokens import Encoder, Tokens
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.sets import TrainSplit
from trimtab.train.comparison import Comparison

_MOST_REPLIES = 20_000
_PROMPTS_FOR_WRITTEN_PAIRS = 64

TrainingRow = list[Comparison]
"""One comparison for the edit and one for each placebo, on the same prompt. Several may share theirs."""


def _cut(first: Tokens, second: Tokens, tokens: int) -> tuple[Tokens, Tokens]:
    """Both replies, up to this many tokens after they part."""
    shared = first.shared_length(second)
    first, second = (replace(one, ids=one.ids[: max(shared, one.prompt_length) + tokens]) for one in (first, second))
    return first, second


def _matched(wanted: Sequence[Example], others: Sequence[Example]) -> list[tuple[Example, Example]]:
    """Each wanted reply, with the other side's reply to the same prompt if there is one, and otherwise with any."""
    by_id = {other.id: other for other in others}
    return [(one, by_id.get(one.id, others[index % len(others)])) for index, one in enumerate(wanted)]


def given_pairs(
    encoder: Encoder, train: TrainSplit, side: int, placebos: int, learning: Learning, seed: int
) -> list[TrainingRow]:
    """Rows from the data's own replies, or none if it has no replies. `side` is 1 if the positive ones are wanted.

    A placebo's pair holds two replies from the side that is not wanted, and a coin picks the one to prefer. Shuffled
    labels would not do, since half of the preferred replies would still show the behaviour.
    """
    replies = LabelledReplies.of(train, _MOST_REPLIES)
    if not replies.has_both_sides:
        return []
    wanted, others = replies.side(side > 0).examples, replies.side(side < 0).examples
    random = np.random.default_rng(seed)

    def encoded(example: Example, reply: str) -> Tokens:
        is_a_turn = example.prompt.chat  # A plain text is not over where the data cuts it.
        return encoder.finished(example.prompt, reply) if is_a_turn else encoder.encode(example.prompt, reply)

    rows = []
    for winner, loser in _matched(wanted, others)[: learning.steps * learning.batch]:
        unwanted = encoded(loser, loser.reply)
        stand_in = encoded(winner, others[random.integers(len(others))].reply)
        coins = dict(enumerate(random.choice([-1, 1], placebos).tolist(), start=1))
        real = Comparison(*_cut(encoded(winner, winner.reply), unwanted, learning.tokens), {0: 1})
        control = Comparison(*_cut(stand_in, unwanted, learning.tokens), coins)
        if all(pair.first.reply and pair.second.reply for pair in (real, control)):
            rows.append([real, control])
    return rows


def written_pairs(
    cached_model: CachedModel, prompts: Sequence[Prompt], teachers: Sequence[Edit], learning: Learning
) -> list[TrainingRow]:
    """Rows for data with no replies. Each edit prefers the reply under its own teacher to the original model's.

    A teacher is the untrained edit that training starts from, so a placebo's is a random direction. Where a teacher's
    reply is degenerate, the original one takes its place.
    """
    encoder = cached_model.model.encoder(cached_model.ctx)
    prompts = prompts[: min(_PROMPTS_FOR_WRITTEN_PAIRS, learning.steps * learning.batch)]
    (originals,) = cached_model.replies(prompts, [ORIGINAL], learning.tokens)
    rows: list[TrainingRow] = [[] for _ in prompts]
    for index, replies in enumerate(cached_model.replies(prompts, teachers, learning.tokens)):
        for row, prompt, reply, flaw, original in zip(rows, prompts, replies, flaws(replies), originals, strict=True):
            asked = encoder.encode(prompt)
            preferred = original if flaw else reply
            row.append(Comparison(asked.answered(preferred.tokens), asked.answered(original.tokens), {index: 1}))
    return rows
