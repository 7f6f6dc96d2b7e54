"""Every family against the plain computation. The table in docs/models.md is what these tests find."""

import hashlib
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import numpy as np
import plain
import pytest
import tiny
import torch
import transformers
from edits import EDITS, PROMPTS, SEQUENCES, ablate, add, close, unit
from safetensors.numpy import load_file

from trimtab.backends.exact.capture import capture
from trimtab.backends.exact.engine import Engine
from trimtab.backends.exact.generation import generate
from trimtab.backends.exact.gradients import slopes
from trimtab.backends.exact.scoring import divergence, logprobs
from trimtab.core.edit import ORIGINAL, Edit, EditSite, Gate, Step
from trimtab.core.errors import BadInput
from trimtab.export import EXPORTERS, ExportRequest, refuse_unless_held
from trimtab.export.native import Steering
from trimtab.export.reloading import logprobs_here
from trimtab.export.weights import bake
from trimtab.model.families import FAMILIES, family_of
from trimtab.model.hooks import applied
from trimtab.model.interventions import Interventions
from trimtab.model.layout import Layout
from trimtab.model.locating import locate
from trimtab.model.quantised import import_bitsandbytes
from trimtab.model.signature import signature
from trimtab.model.spec import ModelSpec, Sampling

ABOUT = {"verdict": "supported", "model": {"id": "tiny", "revision": None, "layout": None}}
SUBSPACE = Edit(
    tuple(
        replace(
            s, read=(b := np.linalg.qr(np.stack([unit(0), unit(1)], 1))[0].T.copy()), write=b, beta=np.zeros(2, "f")
        )
        for s in ablate(0.8).steps
    )
)
MANUAL = Path(__file__).parents[2] / "docs/models.md"


def saved(folder, model, **keys):
    return locate(ModelSpec(id=str(tiny.save(folder, model)), dtype="float32", **keys))


def exported(folder, name, edit, source):
    folder.mkdir()
    refuse_unless_held(name, edit, source)
    EXPORTERS[name]().write(folder, ExportRequest(edit, source, ABOUT, signature(Engine.load(source).model)))
    return folder


def expected(model, edits):
    return torch.stack([plain.logprobs(model, SEQUENCES, edit) for edit in edits])


def test_every_family_that_generates_has_a_tiny_model():
    assert set(tiny.EVERY_FAMILY) == {name for name, family in FAMILIES.items() if not family.masked_head}


CHECKED_BRIEFLY = (
    *("cohere2", "deepseek_v3", "glm4", "granite", "llama4", "llama4_text", "ministral3", "mistral3", "olmo3"),
    *("phi", "qwen2_moe", "qwen3_5_moe", "qwen3_5_moe_text", "smollm3"),
)
"""`make test` gives these families the short test, and `make reproduce` the whole one."""


@pytest.mark.parametrize("family", CHECKED_BRIEFLY)
def test_a_family_loads_by_its_name_and_its_edits_equal_the_plain_computation(tmp_path, family):
    model, edits, sequences = tiny.model(family), [ablate(1), add(2, 6, "reply")], SEQUENCES[2:4]
    engine = Engine.load(saved(tmp_path, model))
    wanted = [plain.logprobs(model, sequences, edit) for edit in edits]
    close(logprobs(engine, sequences, edits), torch.stack(wanted))
    replies = generate(engine, PROMPTS[2:4], edits[1:], 2)[0]
    assert [reply.tokens for reply in replies] == [plain.greedy(model, p, edits[1], 2) for p in PROMPTS[2:4]]
    bake(Layout(model), edits[0])
    close(plain.logprobs(model, sequences, ORIGINAL), wanted[0])


@pytest.mark.parametrize("model_type", ["gemma3n", "gemma3n_text", "gemma4", "gemma4_text"])
def test_a_family_that_cannot_be_edited_rightly_is_refused_with_the_reason(model_type):
    with pytest.raises(BadInput, match=rf"cannot work with '{model_type}' models: .*residual stream"):
        family_of(model_type)


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[pytest.mark.reproduce] * (name in CHECKED_BRIEFLY)) for name in tiny.EVERY_FAMILY],
)
def test_capture_edits_generation_and_exports_equal_the_plain_computation(tmp_path, family):
    model = tiny.model(family)
    engine = Engine.load(source := saved(tmp_path / "m", model, layout=family))
    pooled = capture(engine, SEQUENCES, [[range(2, 3)]] * len(SEQUENCES)).pooled[:, :, 0]
    close(pooled, torch.stack([plain.run(model, s.ids, 1, ORIGINAL)[1][:, 2] for s in SEQUENCES], 1))
    width = plain.modules(model)[1][1, "heads"][0].weight.numel() // tiny.WIDTH
    shift = Edit((Step.along(np.linspace(-1, 1, width), 1, beta=2, site="heads"),))
    edits = [*EDITS, SUBSPACE, shift]
    close(logprobs(engine, SEQUENCES, edits), expected(model, edits))
    few = [add(2, 6), ablate(1), EDITS[4]]
    engine.model.generation_config.eos_token_id = [2, stop := plain.greedy(model, PROMPTS[0], few[0], 2)[-1]]
    for edit, arm in zip(few, generate(engine, PROMPTS[1:4], few, 5), strict=True):
        wholes = [plain.greedy(model, prompt, edit, 5) for prompt in PROMPTS[1:4]]
        assert [reply.tokens for reply in arm] == [w[: w.index(stop) + 1] if stop in w else w for w in wholes]

    ablated = engine.forward(
        engine.inputs(engine.lay_out(SEQUENCES)[0]),
        {point.place for point in engine.layout.hook_points},
        Interventions.from_edits([ablate(1)], engine.layout),
    )
    for layer in range(tiny.DEPTH):
        written = ablated[layer, "attention"] + ablated[layer, "mlp"]
        close(ablated[layer] + getattr(model.config, "residual_multiplier", 1) * written, ablated[layer + 1])
        assert max(np.abs(ablated[at].cpu().numpy() @ unit(0)).max() for at in (layer + 1, (layer, "mlp"))) < 1e-4

    if not engine.family.post_norms:  # There the slope leaves out that the norm makes up for what is removed.
        sites, weights = [EditSite(s.layer, s.site) for s in ablate(1).steps], np.ones(len(SEQUENCES[2].reply))
        moment = slopes(engine, SEQUENCES[2:3], weights, sites, "all", second_moment=True)
        step = 2e-4  # A longer one can send a token to another expert, which is a jump and has no slope.
        less, more = (float(plain.logprobs(model, SEQUENCES[2:3], ablate(size)).sum()) for size in (-step, step))
        assert -unit(0) @ moment @ unit(0) == pytest.approx((more - less) / (2 * step), rel=0.03, abs=0.05)

    held = []
    for name, edit in (("hf", SUBSPACE), ("lora", SUBSPACE), ("hf", add(2, 6)), ("hf", shift)):
        held.append("no" if EXPORTERS[name]().obstacle(edit, source) else "yes")
        if held[-1] == "yes":
            folder = exported(tmp_path / str(len(held)), name, edit, source)
            close(logprobs_here(name, folder, source, SEQUENCES), expected(model, [edit])[0])
    engine.positions = replace(engine.positions, longest_row=None)  # A tiny Llama 4's is shorter than any tree.
    packed = "yes" if engine.packs(4) else "no"
    assert f"| `{family}` | {packed} | {' | '.join(held)} |" in MANUAL.read_text()


def test_an_export_keeps_the_output_head_the_vision_weights_and_every_other_file(tmp_path):
    model = tiny.model("gemma3")
    assert model.lm_head.weight is model.get_input_embeddings().weight
    (tmp_path / "m").mkdir()
    (tmp_path / "m/preprocessor_config.json").write_text('{"image_processor_type": "Gemma3ImageProcessor"}')
    folder = exported(tmp_path / "out", "hf", ablate(1), source := saved(tmp_path / "m", model))
    again = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    assert torch.equal(again.lm_head.weight, model.lm_head.weight)
    assert (again.get_input_embeddings().weight @ torch.tensor(unit(0))).abs().max() < 1e-5
    before, after = (load_file(at / "model.safetensors") for at in (source.folder, folder))
    vision = [name for name in before if "vision" in name or "projector" in name]
    assert vision and all(np.array_equal(before[name], after[name]) for name in vision)
    for name in ("preprocessor_config.json", "tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert hashlib.sha256((folder / name).read_bytes()).hexdigest() == source.files[name]
    assert locate(source.spec).files == source.files


def test_merging_an_adapter_leaves_a_tied_output_head_as_it_was(tmp_path):
    from peft import PeftModel

    model = tiny.model("gemma3_text")
    folder = exported(tmp_path / "out", "lora", ablate(1), saved(tmp_path / "m", model))
    merged = PeftModel.from_pretrained(tiny.model("gemma3_text"), folder).merge_and_unload()
    close(expected(merged, [ORIGINAL]), expected(model, [ablate(1)]))


def granite(**keys):
    torch.manual_seed(0)
    config = transformers.GraniteConfig(**tiny._LLAMA, **keys)
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def test_an_unknown_layout_is_an_error_until_the_study_describes_it(tmp_path):
    model = tiny.model(config=transformers.ArceeConfig(**tiny._LLAMA))
    with pytest.raises(BadInput, match=r"does not know the layout of 'arcee'.*model\.layout"):
        Engine.load(saved(tmp_path, model))
    close(logprobs(Engine.load(saved(tmp_path, model, layout="mistral")), SEQUENCES, EDITS), expected(model, EDITS))


@pytest.mark.parametrize(
    ("model", "layout", "cause"),
    [
        (granite, {"mlp": "feed_forward"}, r"has no module layers\.0\.feed_forward"),
        (lambda: granite(residual_multiplier=0.2), "mistral", r"of layers\.0 do not add up"),
        (lambda: granite(logits_scaling=8.0), "mistral", "its logits come out otherwise"),
        (lambda: tiny.model("olmo2"), "mistral", "do not add up"),
    ],
)
def test_a_layout_that_is_half_right_is_refused(tmp_path, model, layout, cause):
    with pytest.raises(BadInput, match=cause):
        Engine.load(saved(tmp_path, model(), layout=layout))


def test_a_neuron_of_granite_writes_what_it_adds_to_the_stream():
    model, ids = tiny.model("granite"), PROMPTS[0].ids
    before = plain.run(model, ids, 1, ORIGINAL)[1][2]
    with model.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda _, given: given[0] + torch.eye(48)[7]):
        after = plain.run(model, ids, 1, ORIGINAL)[1][2]
    close(Layout(model).neuron_writes(1)[7], (after - before)[-1])


def test_results_are_the_same_with_a_block_offloaded(tmp_path):
    parts = [
        "model.embed_tokens",
        "model.rotary_emb",
        "model.norm",
        "lm_head",
        *(f"model.layers.{i}" for i in range(4)),
    ]
    model, device_map = tiny.model("olmo2"), dict.fromkeys(parts, "cpu") | {"model.layers.2": "disk"}
    engine = Engine.load(source := saved(tmp_path / "m", model, device_map=device_map))
    assert engine.layout.blocks[2].mlp.down_proj.weight.is_meta
    close(logprobs(engine, SEQUENCES, EDITS), expected(model, EDITS))
    assert generate(engine, PROMPTS[:1], [ablate(1)], 4)[0][0].tokens == plain.greedy(model, PROMPTS[0], ablate(1), 4)
    folder = exported(tmp_path / "out", "hf", ablate(1), source)
    close(logprobs_here("hf", folder, source, SEQUENCES), expected(model, [ablate(1)])[0])


@pytest.mark.not_simulated
def test_quantised_weights_are_steered_and_a_weight_edit_is_refused(tmp_path):
    config = tiny.CONFIGS["llama"]()
    config.intermediate_size, config.hidden_size, config.head_dim = 64, 64, 16
    source = saved(tmp_path / "m", transformers.AutoModelForCausalLM.from_config(config), quantise="4bit")
    engine, oracle = Engine.load(source), Engine.load(source).model
    assert engine.layout.blocks[0].mlp.down_proj.weight.dtype == torch.uint8
    edit = Edit((Step.along(np.linspace(-1, 1, 64), 2, beta=4),))
    ours, theirs = logprobs(engine, SEQUENCES, [edit, ORIGINAL]), expected(oracle, [edit])[0].numpy()
    assert np.abs(ours[0] - theirs).mean() < 0.05 * np.abs(ours[0] - ours[1]).mean()
    with pytest.raises(BadInput, match=r"the weights are quantised\. These can: safetensors"):
        exported(tmp_path / "out", "hf", ablate(1), source)
    assert not any((tmp_path / "out").iterdir())


def gated(model, edit):
    """It fires on about half of the prompts."""
    values = [plain.run(model, p.ids, 1, ORIGINAL)[1][3, -1].numpy() @ unit(5) for p in PROMPTS]
    return replace(edit, gate=Gate(3, unit(5), -float(np.mean(values))))


def test_a_gated_edit_acts_on_a_whole_reply_or_not_at_all(tmp_path):
    model = tiny.model()
    engine, edit = Engine.load(saved(tmp_path, model)), gated(model, add(1, 6))
    close(logprobs(engine, SEQUENCES, [edit, add(1, 6)]), expected(model, [edit, add(1, 6)]))
    assert [r.tokens for r in generate(engine, PROMPTS, [edit], 4)[0]] == [
        plain.greedy(model, p, edit, 4) for p in PROMPTS
    ]
    assert 0 < np.mean(divergence(engine, SEQUENCES, [edit]) == 0) < 1


@pytest.mark.parametrize("family", ["gpt2", "gemma3", "qwen3_5_text", "llama4"])
def test_hooks_on_a_plain_model_edit_a_padded_generate_and_leave_no_trace(family):
    model, longest = tiny.model(family), max(map(len, PROMPTS))
    ids = torch.tensor([[0] * (longest - len(p)) + list(p.ids) for p in PROMPTS[1:4]])
    for edit in (*EDITS[4:8], gated(model, EDITS[4]), ORIGINAL):
        with applied(Layout(model), edit):
            made = model.generate(
                ids, attention_mask=(ids > 0).long(), max_new_tokens=4, do_sample=False, pad_token_id=2
            )
        for row, prompt in zip(made[:, longest:].tolist(), PROMPTS[1:4], strict=True):
            assert tuple(row[: len(own := plain.greedy(model, prompt, edit, 4))]) == own


def test_an_edit_knows_its_model_at_any_precision_and_refuses_a_fine_tune():
    steering, tuned = Steering(add(1, 1), ABOUT, signature(tiny.model())), tiny.model()
    for dtype in (torch.bfloat16, torch.float16):
        with steering.apply(tiny.model().to(dtype)) as model:
            assert model(torch.tensor([[1, 9]])).logits.isfinite().all()
    tuned.model.layers[2].self_attn.q_proj.weight += 0.002
    for other, cause in ((tuned, "q_proj.weight is another"), (tiny.model("gpt2"), "has no parameter")):
        with pytest.raises(BadInput, match=cause):
            steering.apply(other)


def test_sampling_follows_the_nucleus_whatever_shares_the_batch(tmp_path):
    model = tiny.model()
    engine = Engine.load(saved(tmp_path, model, sampling={"top_p": 0.5}))
    together = generate(engine, PROMPTS, EDITS[:2], 5)
    assert [generate(engine, [prompt], EDITS[1:2], 5)[0][0] for prompt in PROMPTS] == together[1]
    likely = plain.run(model, PROMPTS[0].ids, 1, ORIGINAL)[0][-1].softmax(-1).sort(descending=True)
    inside, drawn = likely.values.cumsum(0) - likely.values < 0.5, []
    for seed in range(200):
        engine.sampling = Sampling(top_p=0.5, seed=seed)
        drawn.append(generate(engine, PROMPTS[:1], [ORIGINAL], 1)[0][0].tokens[0])
    assert set(drawn) == set(likely.indices[inside].tolist())
    assert np.mean(np.equal(drawn, int(likely.indices[0]))) == pytest.approx(
        float(likely.values[0] / likely.values[inside].sum()), abs=0.1
    )
    engine.sampling = Sampling(frequency_penalty=100, top_k=1)
    assert all(len(set(reply.tokens)) == len(reply.tokens) for reply in generate(engine, PROMPTS, EDITS[3:4], 12)[0])


def test_a_wrappers_edit_applies_to_its_text_model_alone_too(tmp_path):
    steering = Steering(add(1, 6), ABOUT, signature(wrapper := tiny.model("qwen3_5")))
    with steering.apply(transformers.AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path, wrapper))) as model:
        close(
            model(torch.tensor([PROMPTS[3].ids])).logits[0].detach(),
            plain.run(wrapper, PROMPTS[3].ids, 1, add(1, 6))[0],
        )


def test_hooks_refuse_what_would_put_the_edit_on_other_tokens():
    model, ids = tiny.model(), torch.tensor([[9, 10, 11]])
    with applied(Layout(model), add(1, 1, "reply")), pytest.raises(BadInput, match="use_cache=True"):
        model.generate(ids, max_new_tokens=3, use_cache=False)
    with applied(Layout(model), EDITS[7], first_token=1), pytest.raises(BadInput, match="bos_token"):
        model(ids)


def test_bitsandbytes_is_imported_without_asking_the_hub_for_a_kernel(tmp_path, monkeypatch):
    (tmp_path / "bitsandbytes.py").write_text("try:\n import kernels\nexcept ImportError:\n kernels = None\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    monkeypatch.setitem(sys.modules, "kernels", client := ModuleType("kernels"))
    del sys.modules["bitsandbytes"]
    import_bitsandbytes()
    assert (sys.modules["bitsandbytes"].kernels, sys.modules["kernels"]) == (None, client)
