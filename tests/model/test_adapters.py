"""An adapter is a model: it equals its merged copy, shares its base's memory, and is refused where it does not fit."""

import json
import shutil

import graphs
import plain
import planted
import pytest
import tiny
import torch
import transformers
from adapters import loaded, random_adapter, with_peft
from commands import result_of
from commands import trimtab as command
from edits import PROMPTS, SEQUENCES, ablate, add, close

import trimtab
from trimtab.backends.exact.capture import capture
from trimtab.backends.exact.decoding import graphs as capturing
from trimtab.backends.exact.engine import Engine
from trimtab.backends.exact.generation import generate
from trimtab.backends.exact.scoring import logprobs
from trimtab.core.edit import ORIGINAL
from trimtab.core.errors import BadInput
from trimtab.model.layout import Layout
from trimtab.model.locating import locate
from trimtab.model.spec import ModelSpec


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("base"))


def located(folder, **keys):
    return locate(ModelSpec(id=str(folder), **{"dtype": "float32"} | keys))


def change_settings(adapter, **settings):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


FORMS = {
    "llama": ("llama", {}),
    "dora": ("llama", {"use_dora": True}),
    "gpt2 with biases": ("gpt2", {"bias": "all", "fan_in_fan_out": True}),
    "embeddings": ("llama", {"target_modules": ["embed_tokens", "down_proj"], "modules_to_save": ["lm_head"]}),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("form", FORMS)
def test_an_adapter_equals_its_merged_copy_and_leaves_the_base_that_it_shares_as_it_was(tmp_path, form):
    family, settings = FORMS[form]
    base = tiny.save(tmp_path / "base", tiny.model(family))
    adapter = random_adapter(base, tmp_path / "adapter", **settings)
    merged = with_peft(base, adapter).merge_and_unload()
    original = Engine.load(located(base))
    random_state = torch.get_rng_state()
    engine = Engine.load(located(adapter))
    assert torch.equal(torch.get_rng_state(), random_state)

    pooled = capture(engine, SEQUENCES[2:4], [[range(2, 3)]] * 2).pooled[:, :, 0]
    close(pooled, torch.stack([plain.run(merged, one.ids, 1, ORIGINAL)[1][:, 2] for one in SEQUENCES[2:4]], 1))
    for edit in (ORIGINAL, ablate(1)):
        (replies,) = generate(engine, PROMPTS[2:4], [edit], 4)
        assert [reply.tokens for reply in replies] == [plain.greedy(merged, one, edit, 4) for one in PROMPTS[2:4]]
    close(engine.layout.neuron_writes(1), Layout(merged).neuron_writes(1))

    before, after = (logprobs(one, SEQUENCES, [ORIGINAL])[0] for one in (original, engine))
    close(before, plain.logprobs(tiny.model(family), SEQUENCES, ORIGINAL))
    assert abs(before - after).mean() > 0.05
    theirs, ours = (one.layout.in_block(1, one.family.mlp_out)[1].weight for one in (original, engine))
    assert theirs.data_ptr() == ours.data_ptr()


def test_an_adapters_step_can_be_captured(base, tmp_path, monkeypatch):
    engine = Engine.load(located(random_adapter(base, tmp_path)))
    monkeypatch.setattr(capturing, "cuda_capture", lambda _: graphs.capture)
    ((reply,),) = generate(engine, PROMPTS[:1], [add(1, 2)], 4)
    assert engine.progress.decoding == capturing.CAPTURED
    assert reply.tokens == plain.greedy(with_peft(base, tmp_path).merge_and_unload(), PROMPTS[0], add(1, 2), 4)


def test_in_bfloat16_an_adapter_on_the_gate_comes_before_the_activation(base, tmp_path):
    adapter = random_adapter(base, tmp_path, scale=0.3, target_modules=["gate_proj"])
    wanted = plain.logprobs(with_peft(base, adapter).merge_and_unload(), SEQUENCES, ORIGINAL).numpy()
    unadapted = plain.logprobs(tiny.model(), SEQUENCES, ORIGINAL).numpy()
    found = logprobs(Engine.load(located(adapter, dtype="bfloat16")), SEQUENCES, [ORIGINAL])[0]
    assert abs(found - wanted).mean() < 0.1 * abs(unadapted - wanted).mean()


def test_the_fingerprint_follows_the_adapters_weights_and_not_its_place_or_how_it_is_named(base, tmp_path):
    adapter = random_adapter(base, tmp_path / "one")
    (copy := shutil.copytree(adapter, tmp_path / "copy")).joinpath("optimizer.pt").write_text("a trainer's state")
    identity = located(adapter).identity
    assert located(base, adapter=str(copy)).identity == identity
    assert located(adapter).base.identity == located(base).identity != identity
    assert located(random_adapter(base, adapter, seed=1)).identity != identity


def test_an_adapter_that_was_saved_with_a_tokenizer_is_run_with_it(base, tmp_path):
    adapter = random_adapter(base, tmp_path)
    fingerprint = located(adapter).fingerprint
    tiny.tokenizer(template=tiny.TEMPLATE.replace("<assistant>", "<assistant> w7")).save_pretrained(adapter)
    assert located(adapter).fingerprint != fingerprint
    assert "w7" in Engine.load(located(adapter)).encoder.tokenizer.chat_template


def test_an_adapter_on_the_hub_is_fetched_at_its_own_revision_and_its_base_by_name(base, tmp_path, monkeypatch):
    adapter = random_adapter(base, tmp_path)
    change_settings(adapter, base_model_name_or_path="someone/base")
    folders = {("someone/adapter", "v1"): adapter, ("someone/base", None): base, ("mirror/base", None): base}
    folders["someone/other", None] = base
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, revision, **_: folders[name, revision])
    source = locate(ModelSpec(id="someone/adapter", revision="v1"))
    assert (source.name, source.revision) == ("someone/base with the adapter someone/adapter", base.name)
    assert locate(ModelSpec(id="mirror/base", adapter=str(adapter))).fingerprint == source.fingerprint
    with pytest.raises(BadInput, match="was trained on 'someone/base'"):
        locate(ModelSpec(id="someone/other", adapter=str(adapter)))


def wider(folder):
    return tiny.save(folder, tiny.model(config=transformers.LlamaConfig(**tiny._LLAMA | {"hidden_size": 48})))


def deeper(folder):
    return tiny.save(folder, tiny.model(config=transformers.LlamaConfig(**tiny._LLAMA | {"num_hidden_layers": 5})))


def of_another(make_base, **settings):
    def make(base, folder):
        adapter = random_adapter(make_base(folder / "other"), folder / "adapter")
        change_settings(adapter, **settings)
        return {"id": str(base), "adapter": str(adapter)}

    return make


def changed(change=lambda _: None, save_options=(), **settings):
    def make(base, folder):
        adapter = random_adapter(base, folder / "adapter", save_options=save_options)
        change_settings(adapter, **settings)
        change(adapter)
        return str(adapter)

    return make


REFUSED = {
    "was trained on": of_another(lambda folder: tiny.save(folder, tiny.model(seed=1))),
    "has the shape": of_another(wider, base_model_name_or_path="someone/wider"),
    "no place for": of_another(deeper, base_model_name_or_path=None),
    "does not fit": of_another(lambda folder: tiny.save(folder, tiny.model("gpt2")), base_model_name_or_path=None),
    "can run code": changed(save_options={"safe_serialization": False}),
    "is damaged": changed(lambda adapter: (adapter / "adapter_model.safetensors").write_bytes(b"cut short")),
    "is not valid": changed(lambda adapter: (adapter / "adapter_config.json").write_text("{")),
    "no whole model here": changed(base_model_name_or_path="/gone/base"),
    "is no LoRA": changed(peft_type="PROMPT_TUNING"),
    "Megatron": changed(megatron_config={"any": 1}, megatron_core="os"),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("cause", REFUSED)
def test_check_refuses_an_adapter_that_cannot_be_run_and_names_the_cause(base, tmp_path, cause):
    model = REFUSED[cause](base, tmp_path)
    done = command("check", planted.write_study(tmp_path, base, planted.rows(60), model=model), "--json")
    assert done.exit_code == 2, done.output
    assert cause in json.loads(done.stdout)["error"]


def test_a_study_of_an_adapter_is_audited_applied_and_exported_and_new_weights_recompute_it(weights, tmp_path):
    adapter = random_adapter(weights, tmp_path / "adapter", scale=0.01)
    study = planted.write_study(tmp_path, weights, name="adapted", model={"id": "adapter", "dtype": "float32"})
    result = result_of("run", study)
    assert result["verdict"] == "supported"
    assert result_of("audit", "adapted")["passed"]
    assert result_of("nightly", "adapted")["nights"][0]["summary"] == "No input changed. The edit holds."
    assert result_of("audit", "--dependents", adapter)["dependents"]

    steering, ids = trimtab.load("adapted"), torch.tensor([PROMPTS[3].ids])
    with steering.apply(model := with_peft(weights, adapter)):
        edited = model(ids).logits
    assert not torch.allclose(edited, model(ids).logits)
    with pytest.raises(BadInput, match="with the adapter adapter"):
        steering.apply(loaded(weights))
    assert (
        "adapter already"
        in result_of("export", "adapted", "--format", "lora", "--to", tmp_path / "no", code=2)["error"]
    )
    result_of("export", "adapted", "--format", "hf", "--to", tmp_path / "whole")
    close(loaded(tmp_path / "whole")(ids).logits.detach(), edited)

    random_adapter(weights, adapter, seed=1, scale=0.01)
    assert (
        "are not those"
        in result_of("export", "adapted", "--format", "gguf", "--to", tmp_path / "e.gguf", code=2)["error"]
    )
    (night,) = json.loads(command("nightly", "adapted", "--json").stdout)["nights"]
    assert night["changes"] == ["the model (adapter/adapter_model.safetensors)"]
    assert result_of("run", study)["forward_tokens"]
