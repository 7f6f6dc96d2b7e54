"""In float32 every backend equals the plain computation, whatever shares a batch.

These tests use only the `Backend` protocol. To hold another backend to them, add it to `BACKENDS`.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import plain
import pytest
import tiny
import torch
from edits import EDITS, PROMPTS, SEQUENCES, add, close
from engines import BATCH_SIZES, exact_engine

from trimtab.backends.exact.backend import ExactBackend
from trimtab.backends.exact.capture import spans
from trimtab.core.edit import ORIGINAL, Edit, Step
from trimtab.core.errors import BadInput
from trimtab.model.spec import Reading
from trimtab.model.tokens import Tokens


def exact(size, model, monkeypatch):
    return ExactBackend(exact_engine(model, size, monkeypatch))


BACKENDS = {f"exact, {size} batches": partial(exact, size) for size in BATCH_SIZES}
"""Each makes a backend from a transformers model and pytest's `monkeypatch`."""


@pytest.fixture(scope="module", params=tiny.CONFIGS)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def model(family):
    return tiny.model(family)


@pytest.fixture(scope="module")
def plain_replies(model):
    """By edit and prompt, the greedy reply of the plain computation. It is slow, so all backends share it."""
    return [[plain.greedy(model, prompt, edit, 8) for prompt in PROMPTS] for edit in EDITS]


@pytest.fixture(params=BACKENDS)
def backend_of(request, monkeypatch):
    return lambda model: BACKENDS[request.param](model, monkeypatch)


@pytest.fixture
def backend(backend_of, model):
    return backend_of(model)


def generating_with(family, **settings):
    model = tiny.model(family)
    model.generation_config.update(**settings)
    return model


@pytest.mark.parametrize("reading", [Reading(pool="last"), Reading(pool="last", tokens=3), Reading(pool="reply")])
def test_activations_equal_the_plain_ones(backend, model, reading):
    captured = backend.capture(SEQUENCES, [spans(sequence, reading) for sequence in SEQUENCES])
    for i, sequence in enumerate(SEQUENCES):
        _, streams = plain.run(model, sequence.ids, sequence.prompt_length, ORIGINAL)
        mean = streams[:, sequence.prompt_length :].mean(1, keepdim=True)
        close(captured.pooled[:, i], mean if reading.pool == "reply" else streams[:, -reading.tokens :])
        close(captured.norms[:, i], streams[:, 1:].norm(dim=-1).median(1).values)


def test_layers_count_as_hidden_states_do(backend, model):
    sequence = SEQUENCES[3]
    hidden = model(torch.tensor([sequence.ids]), output_hidden_states=True).hidden_states
    pooled = backend.capture([sequence], [spans(sequence, Reading(pool="last"))]).pooled
    close(pooled[:-1, 0, 0], torch.stack(hidden[:-1])[:, 0, -1])


def test_log_probabilities_equal_the_plain_ones(backend, model):
    close(backend.logprobs(SEQUENCES, EDITS), torch.stack([plain.logprobs(model, SEQUENCES, edit) for edit in EDITS]))


def test_kl_equals_the_plain_one(backend, model):
    original = torch.cat([plain.reply_distributions(model, s, ORIGINAL) for s in SEQUENCES])
    expected = [
        plain.kl(original, torch.cat([plain.reply_distributions(model, s, edit) for s in SEQUENCES])) for edit in EDITS
    ]
    assert all(kl.mean() > 0.01 for kl, edit in zip(expected, EDITS, strict=True) if edit.steps)
    close(backend.divergence(SEQUENCES, EDITS), torch.stack(expected))


def test_kl_of_a_reworded_prompt_equals_the_plain_one(backend, model):
    reworded = [Tokens((1, 50, 51, *s.ids[1:]), s.prompt_length + 2) for s in SEQUENCES]
    before, after = (
        torch.cat([plain.reply_distributions(model, s, ORIGINAL) for s in of]) for of in (SEQUENCES, reworded)
    )
    close(backend.prompt_divergence(SEQUENCES, SEQUENCES, reworded)[1], plain.kl(before, after))


def test_greedy_text_equals_the_plain_one_where_pad_is_eos(backend, plain_replies):
    assert len({tuple(arm) for arm in plain_replies}) > len(EDITS) // 2
    assert [[reply.tokens for reply in arm] for arm in backend.generate(PROMPTS, EDITS, 8)] == plain_replies


def test_rows_that_finish_early_leave_the_others_alone(backend_of, family, plain_replies):
    stop = plain_replies[0][0][2]
    backend = backend_of(generating_with(family, eos_token_id=[2, stop]))
    replies = backend.generate(PROMPTS, EDITS, 8)
    for plain_arm, arm in zip(plain_replies, replies, strict=True):
        for whole, reply in zip(plain_arm, arm, strict=True):
            assert reply.tokens == (whole[: whole.index(stop) + 1] if stop in whole else whole)
    assert len({len(reply.tokens) for arm in replies for reply in arm}) > 1


def test_rows_share_the_unedited_layers_until_their_replies_part(backend_of, family, model):
    edits = [ORIGINAL, *(add(2 + seed % 2, 1 + seed, seed=seed) for seed in range(5))]
    stop = plain.greedy(model, PROMPTS[0], ORIGINAL, 8)[3]
    backend = backend_of(generating_with(family, eos_token_id=[2, stop]))
    whole = [[plain.greedy(model, prompt, edit, 8) for prompt in PROMPTS] for edit in edits]
    assert any(a[:2] == b[:2] and a != b for arm in whole for a, b in zip(whole[0], arm, strict=True))
    expected = [[one[: one.index(stop) + 1] if stop in one else one for one in arm] for arm in whole]
    assert [[reply.tokens for reply in arm] for arm in backend.generate(PROMPTS, edits, 8)] == expected


def test_every_decode_step_is_steered(backend, model):
    token = 40
    towards = model.get_output_embeddings().weight[token].numpy()
    edit = Edit((Step.along(towards, tiny.DEPTH, beta=1e4, scope="reply"),))
    for reply in backend.generate(PROMPTS, [edit], 6)[0]:
        assert len(reply.tokens) == 6
        assert len(set(reply.tokens)) == 1


def test_one_candidate_never_leaks_into_the_next_even_after_an_exception(backend):
    edits = [add(1, 4), add(1, 0), add(1, 4)]
    first = backend.divergence(SEQUENCES, edits)
    too_wide = Edit((Step.along(np.ones(tiny.WIDTH + 1), 2, beta=1),))
    with pytest.raises(RuntimeError):
        backend.divergence(SEQUENCES, [too_wide])
    for kl in (first, backend.divergence(SEQUENCES, edits)):
        assert first[0].mean() > 0.01
        close(kl, [first[0], np.zeros_like(first[0]), first[0]])


def test_the_generation_config_changes_neither_kl_nor_text(backend, backend_of, family):
    kl, text = backend.divergence(SEQUENCES, EDITS), backend.generate(PROMPTS, EDITS, 4)
    settings = {"suppress_tokens": list(range(3, 60)), "repetition_penalty": 5.0, "do_sample": True, "top_k": 1}
    backend = backend_of(generating_with(family, **settings))
    assert np.array_equal(backend.divergence(SEQUENCES, EDITS), kl)
    assert backend.generate(PROMPTS, EDITS, 4) == text
    assert (kl >= 0).all()


def test_a_sequence_past_the_context_is_refused(backend):
    with pytest.raises(BadInput, match="context holds 128"):
        backend.generate([replace(PROMPTS[0], ids=(10,) * 125, prompt_length=125)], [ORIGINAL], 8)
