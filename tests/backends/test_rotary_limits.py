"""Where rotary frequencies follow the longest position, each sequence still gets what it would get alone."""

from dataclasses import replace

import numpy as np
import plain
import pytest
import tiny
import torch
import transformers
from edits import ablate, add, close, unit
from engines import engine_of

from trimtab.backends.exact.capture import capture
from trimtab.backends.exact.generation import generate
from trimtab.backends.exact.gradients import slopes
from trimtab.backends.exact.scoring import logprobs
from trimtab.backends.exact.watching import Watched, readings
from trimtab.core.edit import ORIGINAL, EditSite, Gate
from trimtab.core.errors import BadInput
from trimtab.model.hooks import applied
from trimtab.model.layout import Layout
from trimtab.model.spec import Sampling
from trimtab.model.tokens import Tokens

LIMIT = 12
LONGROPE = {"rope_type": "longrope", "factor": 8.0, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
EDITS = [ORIGINAL, add(2, 3, "reply"), ablate(1)]


def sequence(length, reply=2):
    """All of them start alike, so a prefix tree would share their tokens."""
    return Tokens((1, *range(10, 9 + length)), length - reply)


SEQUENCES = [sequence(length) for length in (5, 20, LIMIT, LIMIT + 1, LIMIT + 2)]


def phi3(**settings):
    config = transformers.Phi3Config(
        pad_token_id=2,
        original_max_position_embeddings=LIMIT,
        rope_parameters=dict(LONGROPE),
        **tiny._LLAMA | settings,
    )
    return tiny.model(config=config)


@pytest.fixture(scope="module")
def model():
    return phi3()


@pytest.fixture(scope="module", params=["trees", "padded rows"])
def pair(request):
    """An engine and its oracle. A sliding window makes the engine pad."""
    settings = {"sliding_window": 4} if request.param == "padded rows" else {}
    return engine_of(phi3(**settings)), phi3(**settings)


def test_activations_and_a_monitors_readings_are_those_of_each_sequence_alone(pair):
    engine, model = pair
    alone = [plain.run(model, one.ids, 1, ORIGINAL)[1] for one in SEQUENCES]
    assert (alone[2][2, 4] - alone[3][2, 4]).abs().max() > 0.1
    pooled = capture(engine, SEQUENCES, [[range(4, 5)]] * len(SEQUENCES)).pooled[:, :, 0]
    close(pooled, torch.stack([streams[:, 4] for streams in alone], 1))
    texts = [Watched(one.ids, range(1, len(one))) for one in SEQUENCES]
    for found, streams in zip(readings(engine, texts, [2]), alone, strict=True):
        close(found[0], streams[2, 1:])


def test_scores_are_those_of_each_whole_sequence_alone(pair):
    engine, model = pair
    close(logprobs(engine, SEQUENCES, EDITS), torch.stack([plain.logprobs(model, SEQUENCES, edit) for edit in EDITS]))


def test_slopes_are_those_of_each_sequence_alone(pair):
    engine, model = pair
    gradient = slopes(engine, SEQUENCES, np.ones(2 * len(SEQUENCES)), [EditSite(1)], "all", second_moment=False)
    higher, lower = (float(plain.logprobs(model, SEQUENCES, add(1, size)).sum()) for size in (2e-3, -2e-3))
    assert gradient[0] @ unit(0) == pytest.approx((higher - lower) / 4e-3, abs=0.01)


def test_replies_are_those_of_each_prompt_alone_also_where_they_cross_the_limit(pair):
    engine, model = pair
    prompts = [sequence(length, 0) for length in (4, 20, LIMIT - 3, LIMIT - 2, LIMIT, LIMIT + 1)]
    prompts.append(Tokens((1, *range(30, 27 + LIMIT)), LIMIT - 2))
    wholes = [[plain.greedy(model, prompt, edit, 5) for prompt in prompts] for edit in EDITS[:2]]
    stop = wholes[0][3][1]  # One row ends just before the others of its batch reach the limit.
    engine.model.generation_config.eos_token_id = [2, stop]
    wanted = [[one[: one.index(stop) + 1] if stop in one else one for one in arm] for arm in wholes]
    assert [[reply.tokens for reply in arm] for arm in generate(engine, prompts, EDITS[:2], 5)] == wanted


def test_a_sampled_reply_that_crosses_the_limit_is_the_same_in_company():
    engine = engine_of(phi3(), sampling=Sampling(frequency_penalty=1))
    prompts = [sequence(LIMIT - 2, 0), sequence(20, 0)]
    assert generate(engine, prompts, EDITS[:2], 6)[1][0] == generate(engine, prompts[:1], EDITS[1:2], 6)[0][0]


@pytest.mark.parametrize("scope", ["reply", "prompt"])
def test_hooks_keep_their_scope_and_gate_when_transformers_runs_a_grown_reply_again(model, scope):
    prompt = sequence(LIMIT - 3, 0)
    last = plain.run(model, prompt.ids, 1, ORIGINAL)[1][3, -1].numpy()
    direction = last / np.linalg.norm(last)
    edit, opened_by_the_prompt = add(1, 6, scope), Gate(3, direction, -0.9 * float(last @ direction))
    with applied(Layout(model), replace(edit, gate=opened_by_the_prompt)):
        made = model.generate(torch.tensor([prompt.ids]), max_new_tokens=8, do_sample=False)
    assert tuple(made[0, len(prompt) :].tolist()) == plain.greedy(model, prompt, edit, 8)


def test_dynamic_frequencies_change_only_past_the_context_where_sequences_are_refused():
    def dynamic():
        rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
        settings = tiny._LLAMA | {"max_position_embeddings": LIMIT, "rope_parameters": rope}
        return tiny.model(config=transformers.LlamaConfig(**settings))

    engine, fitting = engine_of(dynamic()), [sequence(5), sequence(LIMIT)]
    with pytest.raises(BadInput, match=f"take {LIMIT + 1} tokens"):
        logprobs(engine, [*fitting, sequence(LIMIT + 1)], [ORIGINAL])
    close(logprobs(engine, fitting, [ORIGINAL])[0], plain.logprobs(dynamic(), fitting, ORIGINAL))
