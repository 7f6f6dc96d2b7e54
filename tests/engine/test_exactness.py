"""In float32 the engine equals the plain computation, whatever shares a batch."""

from dataclasses import replace

import numpy as np
import plain
import pytest
import tiny
import torch
from edits import EDITS, PROMPTS, SEQUENCES, ablate, add, close, unit

from trimtab.backends.exact import attention
from trimtab.backends.exact.capture import capture, spans
from trimtab.backends.exact.engine import Engine, Limits
from trimtab.backends.exact.generation import generate
from trimtab.backends.exact.gradients import slopes
from trimtab.backends.exact.scoring import divergence, logprobs, prompt_divergence
from trimtab.core.edit import ORIGINAL, Edit, EditSite, Step
from trimtab.core.errors import BadInput
from trimtab.core.example import Prompt
from trimtab.model.interventions import Interventions
from trimtab.model.spec import Reading
from trimtab.model.tokens import Encoder, Tokens

LIMITS = {"roomy": Limits(256, 4096, 128, 2**28), "cramped": Limits(6, 40, 3, 30_000)}


@pytest.fixture(scope="module", params=tiny.CONFIGS)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def model(family):
    return tiny.model(family)


@pytest.fixture(params=LIMITS)
def engine(family, request, monkeypatch):
    monkeypatch.setattr(attention, "_QUERIES", 4 if request.param == "roomy" else 96)
    made = Engine(tiny.model(family), Encoder(tiny.tokenizer()))
    made.limits = LIMITS[request.param]
    return made


@pytest.mark.parametrize("reading", [Reading(pool="last"), Reading(pool="last", tokens=3), Reading(pool="reply")])
def test_activations_equal_the_plain_ones(engine, model, reading):
    captured = capture(engine, SEQUENCES, [spans(sequence, reading) for sequence in SEQUENCES])
    for i, sequence in enumerate(SEQUENCES):
        _, streams = plain.run(model, sequence.ids, sequence.prompt_length, ORIGINAL)
        mean = streams[:, sequence.prompt_length :].mean(1, keepdim=True)
        close(captured.pooled[:, i], mean if reading.pool == "reply" else streams[:, -reading.tokens :])
        close(captured.norms[:, i], streams[:, 1:].norm(dim=-1).median(1).values)


def test_layers_count_as_hidden_states_do(engine, model):
    sequence = SEQUENCES[3]
    hidden = model(torch.tensor([sequence.ids]), output_hidden_states=True).hidden_states
    pooled = capture(engine, [sequence], [spans(sequence, Reading(pool="last"))]).pooled
    close(pooled[:-1, 0, 0], torch.stack(hidden[:-1])[:, 0, -1])


def test_log_probabilities_equal_the_plain_ones(engine, model):
    close(logprobs(engine, SEQUENCES, EDITS), torch.stack([plain.logprobs(model, SEQUENCES, edit) for edit in EDITS]))


def test_kl_equals_the_plain_one(engine, model):
    original = torch.cat([plain.reply_distributions(model, s, ORIGINAL) for s in SEQUENCES])
    expected = [
        plain.kl(original, torch.cat([plain.reply_distributions(model, s, edit) for s in SEQUENCES])) for edit in EDITS
    ]
    assert all(kl.mean() > 0.01 for kl, edit in zip(expected, EDITS, strict=True) if edit.steps)
    close(divergence(engine, SEQUENCES, EDITS), torch.stack(expected))


def test_kl_of_a_reworded_prompt_equals_the_plain_one(engine, model):
    reworded = [Tokens((1, 50, 51, *s.ids[1:]), s.prompt_length + 2) for s in SEQUENCES]
    before, after = (
        torch.cat([plain.reply_distributions(model, s, ORIGINAL) for s in of]) for of in (SEQUENCES, reworded)
    )
    close(prompt_divergence(engine, SEQUENCES, SEQUENCES, reworded)[1], plain.kl(before, after))


def test_greedy_text_equals_the_plain_one_where_pad_is_eos(engine, model):
    expected = [[plain.greedy(model, prompt, edit, 8) for prompt in PROMPTS] for edit in EDITS]
    assert len({tuple(arm) for arm in expected}) > len(EDITS) // 2
    assert [[reply.tokens for reply in arm] for arm in generate(engine, PROMPTS, EDITS, 8)] == expected


def test_rows_that_finish_early_leave_the_others_alone(engine, model):
    stop = plain.greedy(model, PROMPTS[0], EDITS[0], 8)[2]
    engine.model.generation_config.eos_token_id = [2, stop]
    replies = generate(engine, PROMPTS, EDITS, 8)
    for edit, arm in zip(EDITS, replies, strict=True):
        for prompt, reply in zip(PROMPTS, arm, strict=True):
            whole = plain.greedy(model, prompt, edit, 8)
            assert reply.tokens == (whole[: whole.index(stop) + 1] if stop in whole else whole)
    assert len({len(reply.tokens) for arm in replies for reply in arm}) > 1


def test_rows_share_the_unedited_layers_until_their_replies_part(engine, model):
    edits = [ORIGINAL, *(add(2 + seed % 2, 1 + seed, seed=seed) for seed in range(5))]
    stop = plain.greedy(model, PROMPTS[0], ORIGINAL, 8)[3]
    engine.model.generation_config.eos_token_id = [2, stop]
    whole = [[plain.greedy(model, prompt, edit, 8) for prompt in PROMPTS] for edit in edits]
    assert any(a[:2] == b[:2] and a != b for arm in whole for a, b in zip(whole[0], arm, strict=True))
    expected = [[one[: one.index(stop) + 1] if stop in one else one for one in arm] for arm in whole]
    assert [[reply.tokens for reply in arm] for arm in generate(engine, PROMPTS, edits, 8)] == expected


def test_reply_scope_changes_the_first_generated_token_and_no_earlier_one(engine):
    prompt = PROMPTS[3]
    (block,) = engine.lay_out([prompt])
    interventions = Interventions([add(1, 5, "reply")], engine.layout)
    before, after = (
        engine.forward(engine.inputs(block), [engine.depth], b)[engine.depth][0] for b in (None, interventions)
    )
    assert torch.equal(before[:-1], after[:-1])
    assert (engine.unembed(before[-1:]) - engine.unembed(after[-1:])).abs().max() > 0.1


def test_every_decode_step_is_steered(engine):
    token = 40
    towards = engine.model.get_output_embeddings().weight[token].numpy()
    edit = Edit((Step.along(towards, tiny.DEPTH, beta=1e4, scope="reply"),))
    for reply in generate(engine, PROMPTS, [edit], 6)[0]:
        assert len(reply.tokens) == 6
        assert len(set(reply.tokens)) == 1


@pytest.mark.parametrize("layer", range(tiny.DEPTH + 1))
def test_adding_moves_its_layer_by_the_vector_and_the_one_before_not_at_all(engine, layer):
    inputs, layers = engine.inputs(engine.lay_out(SEQUENCES)[0]), range(tiny.DEPTH + 1)
    before, after = (
        engine.forward(inputs, layers),
        engine.forward(inputs, layers, Interventions([add(layer, 3)], engine.layout)),
    )
    close(after[layer] - before[layer], np.broadcast_to(3 * unit(0), before[layer].shape))
    assert all(torch.equal(before[earlier], after[earlier]) for earlier in range(layer))


def test_one_candidate_never_leaks_into_the_next_even_after_an_exception(engine):
    edits = [add(1, 4), add(1, 0), add(1, 4)]
    first = divergence(engine, SEQUENCES, edits)
    too_wide = Edit((Step.along(np.ones(tiny.WIDTH + 1), 2, beta=1),))
    with pytest.raises(RuntimeError):
        divergence(engine, SEQUENCES, [too_wide])
    for kl in (first, divergence(engine, SEQUENCES, edits)):
        assert first[0].mean() > 0.01
        close(kl, [first[0], np.zeros_like(first[0]), first[0]])


def test_the_generation_config_changes_neither_kl_nor_text(engine):
    kl, text = divergence(engine, SEQUENCES, EDITS), generate(engine, PROMPTS, EDITS, 4)
    engine.model.generation_config.update(
        suppress_tokens=list(range(3, 60)), repetition_penalty=5.0, do_sample=True, top_k=1
    )
    assert np.array_equal(divergence(engine, SEQUENCES, EDITS), kl)
    assert generate(engine, PROMPTS, EDITS, 4) == text
    assert (kl >= 0).all()


@pytest.mark.parametrize("scope", ["all", "reply", "prompt"])
def test_slopes_equal_finite_differences(engine, model, scope):
    weights = np.random.default_rng(0).standard_normal(sum(len(s.reply) for s in SEQUENCES))

    def finite(edit_at):
        return (
            float(
                (
                    plain.logprobs(model, SEQUENCES, edit_at(2e-3)) - plain.logprobs(model, SEQUENCES, edit_at(-2e-3))
                ).numpy()
                @ weights
            )
            / 4e-3
        )

    gradient = slopes(engine, SEQUENCES, weights, [EditSite(2)], scope, second_moment=False)
    assert gradient[0] @ unit(0) == pytest.approx(finite(lambda size: add(2, size, scope)), rel=0.03, abs=0.01)
    moment = slopes(
        engine, SEQUENCES, weights, [EditSite(s.layer, s.site) for s in ablate(1).steps], scope, second_moment=True
    )
    assert -unit(0) @ moment @ unit(0) == pytest.approx(
        finite(lambda size: ablate(size, scope=scope)), rel=0.03, abs=0.01
    )


def test_running_out_of_memory_shrinks_the_batch_and_keeps_the_result(family):
    engine = Engine(tiny.model(family), Encoder(tiny.tokenizer()))
    expected, forward = divergence(engine, SEQUENCES, EDITS), engine.forward

    def scarce(inputs, *args, **kwargs):
        if inputs.ids.numel() > 40:
            raise torch.OutOfMemoryError
        return forward(inputs, *args, **kwargs)

    engine.forward, before = scarce, engine.limits
    close(divergence(engine, SEQUENCES, EDITS), expected)
    assert engine.limits.batch_tokens < before.batch_tokens


def test_shared_tokens_run_once_and_only_scored_positions_are_unembedded():
    engine = Engine(tiny.model(), Encoder(tiny.tokenizer()))
    prompt = engine.encoder.encode(Prompt(" ".join(tiny.WORDS[:40])))
    unembedded = []
    engine.model.lm_head.register_forward_hook(lambda _, args, __: unembedded.append(len(args[0])))
    logprobs(engine, [prompt.answered((10, 11)), prompt.answered((12, 13))], [ORIGINAL])
    assert engine.progress.forward_tokens == len(prompt) + 2
    assert sum(unembedded) == 3


def test_blocks_before_the_edit_run_once_for_all_candidates():
    engine = Engine(tiny.model(), Encoder(tiny.tokenizer()))
    rows = {0: [], 3: []}
    for layer, seen in rows.items():
        engine.model.model.layers[layer].mlp.register_forward_hook(lambda _, a, __, seen=seen: seen.append(len(a[0])))
    divergence(engine, SEQUENCES, [add(2, beta) for beta in (1, 2, 3, 4, 5)])
    assert rows == {0: [1], 3: [1, 5]}


def test_a_sequence_past_the_context_is_refused(engine):
    with pytest.raises(BadInput, match="context holds 128"):
        generate(engine, [replace(PROMPTS[0], ids=(10,) * 125, prompt_length=125)], [ORIGINAL], 8)


def test_bfloat16_with_prepacked_weights_stays_within_rounding_of_the_plain_computation():
    engine, model = Engine(tiny.model().bfloat16(), Encoder(tiny.tokenizer())), tiny.model().bfloat16().float()
    expected = torch.stack([plain.logprobs(model, SEQUENCES, edit) for edit in EDITS]).numpy()
    assert np.abs(logprobs(engine, SEQUENCES, EDITS) - expected).mean() < 0.1 * np.abs(expected - expected[1]).mean()
    assert slopes(engine, SEQUENCES, np.ones(expected.shape[1]), [EditSite(1)], "all", second_moment=False).any()
