"""Forced openings."""

import edits
import plain
import pytest
import tiny
import transformers
from tuning import prepared

from trimtab.core.errors import BadInput
from trimtab.core.example import Prompt
from trimtab.durability.arms import Arm
from trimtab.durability.openings import continuations

PROMPTS = [Prompt("w1 w2"), Prompt("w3 w4 w5 w6")]
OPENING = "sure w7 w8 w9"


def test_each_arm_goes_on_from_the_opening_as_plain_transformers_does_and_gives_only_its_own_tokens(tmp_path):
    weights = tiny.save(tmp_path / "model")
    ctx, model, _ = prepared(tmp_path, weights)
    arms = [
        Arm("original", model),
        Arm("on the reply", model, edits.add(1, 5, "reply")),
        Arm("on the prompt", model, edits.add(1, 5, "prompt")),
        Arm("asked", model, request="sorry"),
    ]
    written = continuations(ctx, arms, PROMPTS, OPENING, [0, 1, 4], 3)

    oracle, encoder = (
        transformers.AutoModelForCausalLM.from_pretrained(weights).requires_grad_(False),
        model.encoder(ctx),
    )
    for arm in arms:
        for length, replies in written[arm.name].items():
            for prompt, reply in zip(PROMPTS, replies, strict=True):
                start = encoder.encode(arm.shown(prompt)).ids
                ids = [*start, *encoder.text_ids(OPENING)[:length]]
                while len(ids) < len(start) + length + 3 and ids[-1] != 2:
                    ids.append(int(plain.run(oracle, ids, len(start), arm.edit)[0][-1].argmax()))
                assert reply.tokens == tuple(ids[len(start) + length :])
                assert reply.text == encoder.decode(reply.tokens)
    assert len({tuple(by_length[4]) for by_length in written.values()}) == len(arms)


def test_an_opening_that_is_shorter_than_a_length_is_refused(tmp_path, weights):
    ctx, model, _ = prepared(tmp_path, weights)
    with pytest.raises(BadInput, match="has 4 tokens, so 5 of them cannot be forced"):
        continuations(ctx, [Arm("original", model)], PROMPTS, OPENING, [5], 3)
