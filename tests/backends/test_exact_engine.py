"""What only the exact engine does: traced passes, gradients, shared work, and its own copy of a model."""

import numpy as np
import plain
import pytest
import tiny
import torch
import transformers
from edits import EDITS, PROMPTS, SEQUENCES, ablate, add, close, unit
from engines import BATCH_SIZES, engine_of, exact_engine, on_device

from trimtab.backends.exact.engine import Engine
from trimtab.backends.exact.gradients import slopes
from trimtab.backends.exact.scoring import divergence, logprobs
from trimtab.core.edit import ORIGINAL, EditSite
from trimtab.core.errors import BadInput
from trimtab.core.example import Prompt
from trimtab.model.hooks import applied
from trimtab.model.interventions import Interventions
from trimtab.model.layout import Layout
from trimtab.model.loading import load_weights
from trimtab.model.locating import locate
from trimtab.model.spec import ModelSpec
from trimtab.model.tokens import Encoder


@pytest.fixture(scope="module", params=tiny.CONFIGS)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def model(family):
    return tiny.model(family)


@pytest.fixture(params=BATCH_SIZES)
def engine(model, request, monkeypatch):
    return exact_engine(model, request.param, monkeypatch)


def test_reply_scope_changes_the_first_generated_token_and_no_earlier_one(engine):
    prompt = PROMPTS[3]
    (block,) = engine.lay_out([prompt])
    interventions = Interventions.from_edits([add(1, 5, "reply")], engine.layout)
    before, after = (
        engine.forward(engine.inputs(block), [engine.depth], b)[engine.depth][0] for b in (None, interventions)
    )
    assert torch.equal(before[:-1], after[:-1])
    assert (engine.unembed(before[-1:]) - engine.unembed(after[-1:])).abs().max() > 0.1


@pytest.mark.parametrize("layer", range(tiny.DEPTH + 1))
def test_adding_moves_its_layer_by_the_vector_and_the_one_before_not_at_all(engine, layer):
    inputs, layers = engine.inputs(engine.lay_out(SEQUENCES)[0]), range(tiny.DEPTH + 1)
    before, after = (
        engine.forward(inputs, layers),
        engine.forward(inputs, layers, Interventions.from_edits([add(layer, 3)], engine.layout)),
    )
    close(after[layer] - before[layer], np.broadcast_to(3 * unit(0), before[layer].shape))
    assert all(torch.equal(before[earlier], after[earlier]) for earlier in range(layer))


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
    engine = engine_of(tiny.model(family))
    expected, forward = divergence(engine, SEQUENCES, EDITS), engine.forward

    def scarce(inputs, *args, **kwargs):
        if inputs.ids.numel() > 40:
            raise torch.OutOfMemoryError
        return forward(inputs, *args, **kwargs)

    engine.forward, before = scarce, engine.limits
    close(divergence(engine, SEQUENCES, EDITS), expected)
    assert engine.limits.batch_tokens < before.batch_tokens


def test_shared_tokens_run_once_and_only_scored_positions_are_unembedded():
    engine = engine_of(tiny.model())
    prompt = engine.encoder.encode(Prompt(" ".join(tiny.WORDS[:40])))
    unembedded = []
    engine.model.lm_head.register_forward_hook(lambda _, args, __: unembedded.append(len(args[0])))
    logprobs(engine, [prompt.answered((10, 11)), prompt.answered((12, 13))], [ORIGINAL])
    assert engine.progress.forward_tokens == len(prompt) + 2
    assert sum(unembedded) == 3


def test_blocks_before_the_edit_run_once_for_all_candidates():
    engine = engine_of(tiny.model())
    rows = {0: [], 3: []}
    for layer, seen in rows.items():
        engine.model.model.layers[layer].mlp.register_forward_hook(lambda _, a, __, seen=seen: seen.append(len(a[0])))
    divergence(engine, SEQUENCES, [add(2, beta) for beta in (1, 2, 3, 4, 5)])
    assert rows == {0: [1], 3: [1, 5]}


def test_bfloat16_with_prepacked_weights_stays_within_rounding_of_the_plain_computation(tmp_path):
    engine = Engine.load(locate(ModelSpec(id=str(tiny.save(tmp_path)), dtype="bfloat16", device="cpu")))
    assert hasattr(engine.model.lm_head, "packed") == torch.ops.mkldnn._is_mkldnn_bf16_supported()
    model = tiny.model().bfloat16().float()
    expected = torch.stack([plain.logprobs(model, SEQUENCES, edit) for edit in EDITS]).numpy()
    assert np.abs(logprobs(engine, SEQUENCES, EDITS) - expected).mean() < 0.1 * np.abs(expected - expected[1]).mean()
    assert slopes(engine, SEQUENCES, np.ones(expected.shape[1]), [EditSite(1)], "all", second_moment=False).any()


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="this processor has no bfloat16")
def test_engines_of_one_model_share_their_packed_weights_and_those_of_another_do_not(tmp_path):
    folders = [tiny.save(tmp_path / str(seed), tiny.model(seed=seed)) for seed in (0, 1)]
    sources = [locate(ModelSpec(id=str(folder), dtype="bfloat16", device="cpu")) for folder in folders]
    first, again, other = (Engine.load(sources[index]) for index in (0, 0, 1))
    assert first.model.lm_head.packed is again.model.lm_head.packed is not other.model.lm_head.packed


def state_of(model):
    """All that patching could change: each module's class, attributes and hooks, the settings and the weights."""
    modules = {
        name: (type(module), {key: id(value) for key, value in vars(module).items()}, len(module._forward_hooks))
        for name, module in model.named_modules()
    }
    weights = {name: (weight.requires_grad, weight.tolist()) for name, weight in model.named_parameters()}
    return modules, weights, model.config.to_dict(), model.config._attn_implementation


def bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": tiny.WIDTH, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=64, max_position_embeddings=16, **sizes))


@pytest.mark.parametrize("make", [lambda: tiny.model().bfloat16(), lambda: tiny.model("gemma2"), bert])
def test_an_engine_leaves_the_model_that_it_is_given_as_it_was_and_shares_its_weights(make):
    model = on_device(make()).train().requires_grad_(True)
    before = state_of(model)
    engine = Engine(model, Encoder(tiny.tokenizer()))
    assert divergence(engine, SEQUENCES, [add(1, 6)]).any()
    assert state_of(model) == before
    pairs = zip(model.parameters(), engine.model.parameters(), strict=True)
    assert all(given.data_ptr() == own.data_ptr() for given, own in pairs)


def test_an_engine_runs_a_given_model_that_has_an_offloaded_block(tmp_path):
    parts = ["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"]
    device_map = dict.fromkeys(parts, "cpu") | {f"model.layers.{i}": "disk" if i == 2 else "cpu" for i in range(4)}
    model = load_weights(locate(ModelSpec(id=str(tiny.save(tmp_path)), dtype="float32", device_map=device_map)))
    forward = model.model.layers[2].forward
    engine = Engine(model, Encoder(tiny.tokenizer()))
    close(logprobs(engine, SEQUENCES, [ablate(1)])[0], plain.logprobs(tiny.model(), SEQUENCES, ablate(1)))
    assert model.model.layers[2].forward is forward


def test_a_model_whose_forward_cannot_be_copied_is_refused():
    model = tiny.model()
    mlp = model.model.layers[1].mlp
    mlp.forward = lambda states: type(mlp).forward(mlp, states)
    with pytest.raises(BadInput, match="replaced the `forward` of this model's LlamaMLP"):
        engine_of(model)


@pytest.mark.parametrize("layer", [1, 2])
def test_the_engine_and_hooks_edit_any_layer_of_a_model_without_a_final_norm(layer):
    model = bert().eval().requires_grad_(False)
    sequence = SEQUENCES[0]
    ids = torch.tensor([sequence.ids[:-1]])
    with model.bert.encoder.layer[layer - 1].register_forward_hook(
        lambda *given: given[-1] + torch.tensor(6 * unit(0))
    ):
        expected = model(ids).logits[0]
    with applied(Layout(model), add(layer, 6)):
        close(model(ids).logits[0], expected)
    wanted = expected[sequence.predictors].log_softmax(-1)[range(len(sequence.reply)), list(sequence.reply)]
    close(logprobs(engine_of(model), [sequence], [add(layer, 6)])[0], wanted)
