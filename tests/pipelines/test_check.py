"""`trimtab check` refuses whatever `trimtab run` would refuse without weights, in the same words."""

import json
import re
import shutil

import numpy as np
import planted
import pytest
import tiny
import transformers
import yaml
from commands import result_of, trimtab
from safetensors.numpy import save_file

from trimtab.assets.reporting import graph_of
from trimtab.assets.study_run import StudyRun
from trimtab.core.errors import BadInput
from trimtab.model.tokens import Encoder
from trimtab.pipelines.checking import check_study
from trimtab.resources.home import Home
from trimtab.resources.run_resources import RunResources
from trimtab.study.loading import load_study

PAIRS = planted.rows(60)
TEXTS = [{"text": row["prompt"], "label": number % 2} for number, row in enumerate(PAIRS)]
PROMPTS = [{"prompt": row["prompt"]} for row in planted.rows(40, seed=5)]
LONG = "w1 " * 130
SPLITS = ("train", "select", "heldout")
SMALL = {"hidden_size": tiny.WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
NO_ASSISTANT = "{% if messages | length > 2 %}{{ raise_exception('One turn only') }}{% endif %}" + tiny.TEMPLATE


def save_without_weights(folder, config, tokenizer=None):
    config.save_pretrained(folder)
    (tokenizer or tiny.tokenizer()).save_pretrained(folder)
    return folder


def write_models(folder):
    """Their weights cannot be loaded, so a run that gives another refusal has given it before it loads them."""
    encoder_tokenizer = tiny.tokenizer(None)
    encoder_tokenizer.add_special_tokens({"cls_token": "<s>", "sep_token": "</s>", "mask_token": "<user>"})
    models = {
        "llama": (tiny.CONFIGS["llama"](), None),
        "one_turn": (tiny.CONFIGS["llama"](), tiny.tokenizer(NO_ASSISTANT)),
        "shallow": (transformers.LlamaConfig(vocab_size=68, **SMALL), None),
        "bert": (transformers.BertConfig(vocab_size=68, **SMALL), encoder_tokenizer),
        **{name: (tiny.EVERY_FAMILY[name](), None) for name in ("mistral", "mixtral", "qwen3_5_text")},
    }
    for name, (config, tokenizer) in models.items():
        save_without_weights(folder / name, config, tokenizer)
    tiny.CONFIGS["llama"]().save_pretrained(folder / "no_tokenizer")
    for name in (*models, "no_tokenizer"):
        (folder / name / "model.safetensors").write_bytes(b"These are not weights.")


def write_data(folder):
    tables = {
        "pairs": PAIRS,
        "texts": TEXTS,
        "prompts": PROMPTS,
        "few_prompts": PROMPTS[:5],
        "neutral": [{"prompt": row["prompt"]} for row in planted.rows(40, seed=6)],
        "long": [*TEXTS, {"text": LONG, "label": 1}],
        "alike": [*PAIRS, {"prompt": "w1", "positive": "unknown", "negative": "unheard"}],
        "classes": [row | {"label": "abc"[number % 3]} for number, row in enumerate(TEXTS)],
        "numbers": [
            {"text": row["text"], "split": SPLITS[number % 3], "size": number, "constant": number * (number % 3 != 1)}
            for number, row in enumerate(TEXTS)
        ],
        "one_opening": [row | {"text": f"{'w1 ' * 9}{row['text']}"} for row in TEXTS],
        "words": [{"text": word, "label": number % 2} for number, word in enumerate(planted.PLAIN)],
        "one_class": [{"text": row["prompt"], "label": 1} for row in PROMPTS],
        "labelled_prompts": [{"prompt": row["text"], "label": row["label"]} for row in TEXTS],
    }
    for name, rows in tables.items():
        planted.write_csv(folder / f"{name}.csv", rows)
    turns = ("user", "assistant", "user", "assistant")
    chats = [{"messages": [{"role": role, "content": row["prompt"]} for role in turns]} for row in PROMPTS]
    (folder / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    vectors = {
        "wide": {"layer.2": np.ones(tiny.WIDTH + 1)},
        "deep": {"layer.9": np.ones(tiny.WIDTH)},
        "zero": {"layer.2": np.zeros(tiny.WIDTH)},
        "outer": {"layer.0": np.ones(tiny.WIDTH), "layer.4": np.ones(tiny.WIDTH)},
        "unnumbered": {"vector": np.ones(tiny.WIDTH)},
    }
    for name, tensors in vectors.items():
        save_file(tensors, folder / f"{name}.safetensors")
    (folder / "sae").mkdir()
    shapes = {"W_enc": (16, 8), "W_dec": (8, 16), "b_enc": (8,), "b_dec": (16,)}
    save_file({name: np.ones(shape, "f") for name, shape in shapes.items()}, folder / "sae/sae_weights.safetensors")
    (folder / "sae/cfg.json").write_text(json.dumps({"hook_name": "blocks.1.hook_resid_post"}))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("check")
    write_models(folder)
    write_data(folder)
    (folder / "home").mkdir()
    return folder


def write_study(folder, keys):
    (path := folder / "study.yaml").write_text(yaml.safe_dump({"model": "./llama", **keys}))
    return path


def steer(settings=None, **keys):
    usual = {"data": "pairs.csv", "neutral": "neutral.csv", "evaluate": {"prose": None}}
    return usual | {"steer": settings or {}, **keys}


def given(direction, **keys):
    return steer({"behaviour": {"phrases": ["w1"]}}, data=None, direction=direction, prompts="prompts.csv", **keys)


def persona(settings=None, steering=None):
    usual = {"instructions": [["w1", "w2"]], "questions": "prompts.csv", "scorer": {"phrases": ["w1"]}}
    return steer(steering, data=None, persona=usual | (settings or {}))


def probe(settings=None, data="texts.csv", **keys):
    return {"data": data, "probe": settings or {}, **keys}


def monitor(settings, data="labelled_prompts.csv", **keys):
    return {"data": data, "monitor": {"ordinary": "neutral.csv", **settings}, **keys}


def on_prompts(**keys):
    return {"prompts": "prompts.csv", **keys}


def judge(model, rubric="w1"):
    return {"model": model, "rubric": rubric}


SIZES = {"path": "numbers.csv", "targets": ["size"]}
REFUSALS = {
    "a row longer than the context": (
        probe(data="long.csv"),
        "context of 128 tokens, but it is not so: long.csv row 62",
    ),
    "sides that tokenize alike": (
        steer(data="alike.csv"),
        "differ in their tokens, but it is not so: alike.csv row 62",
    ),
    "a reply with no room": (steer({"sizes": {"reply_tokens": 127}}), "context of 128 tokens"),
    "a layout with a wrong name": (probe(model={"id": "./llama", "layout": {"mlp": "ffn"}}), "no module layers.0.ffn"),
    "an encoder to steer": (steer(model="./bert"), "is an encoder, which generates no text to steer"),
    "a steered layer past the depth": (steer({"layers": [5]}), "`steer.layers` holds 5"),
    "an opening with pairs": (steer({"opening": "sure"}), "`steer.opening` is for prompts with no pairs"),
    "inducing with pairs": (steer(preset="refusal_direction"), "takes prompts of two classes"),
    "too many heads": (steer(extract={"heads": [17]}), "holds 17, and the model has 16 heads"),
    "heads of a hybrid": (steer(model="./qwen3_5_text", extract={"heads": [2]}), "have no attention heads"),
    "no run of layers searched": (steer({"layers": [1]}, extract={"across": 0.75}), "`steer.layers` some of 2, 3."),
    "texts that all open alike": (
        steer({"behaviour": {"phrases": ["w1"]}}, data="one_opening.csv"),
        "leaves no prompts of its own",
    ),
    "a long rewording": (steer(evaluate={"rewordings": [LONG + "{prompt}"]}), "With `evaluate.rewordings`"),
    "an export with no bias": (steer(model="./mistral", export=["hf"]), "no bias to add it through"),
    "an export before its first layer": (steer({"layers": [1]}, export=["gguf"]), "cannot add before layer 2"),
    "a classifier's label": (steer({"behaviour": {"classifier": "./bert", "label": "SAD"}}), "has no label 'SAD'"),
    "a classifier's tokenizer": (
        steer({"behaviour": {"classifier": "./no_tokenizer", "label": "LABEL_0"}}),
        "okenizer",
    ),
    "a judge that is an encoder": (steer({"judge": judge("./bert")}), "to write replies, and it is an encoder"),
    "a long rubric": (steer({"judge": judge("./llama", LONG)}), "With `judge`"),
    "a checkpoint of another shape": (steer(screen={"checkpoints": ["./shallow"]}), "has another depth or width"),
    "samples with no replies": (steer(screen={"samples": "few_prompts.csv"}), "has no reply in rows 2, 3, 4, 5, 6"),
    "a block past the depth": (given({"neuron": {"block": 4, "index": 1}}), "no block 4: this model's are 0 to 3"),
    "a neuron past the last": (given({"neuron": {"block": 1, "index": 48}}), "no neuron 48: a block's are 0 to 47"),
    "a pair that tokenizes alike": (given({"pair": ["unknown", "unheard"]}), "must differ in their tokens"),
    "a long pair": (given({"pair": [LONG + "w2", LONG + "w3"]}), "`direction.pair` take 132 tokens"),
    "a wide vector": (given("wide.safetensors"), "its vectors are 33 wide"),
    "a deep vector": (given("deep.safetensors"), "reach layer 9"),
    "a zero vector": (given("zero.safetensors"), "some direction is not zero"),
    "vectors that are not searched": (given("outer.safetensors"), "`steer.layers` some of 0, 4."),
    "vectors with no layer": (given({"files": ["unnumbered.safetensors"] * 2}), "Give `direction.layer`"),
    "a persona's missing questions": (persona({"questions": "absent.csv"}), "absent.csv"),
    "a persona's few questions": (persona({"questions": "few_prompts.csv"}), "has 5 distinct questions"),
    "a persona's long replies": (persona({"reply_tokens": 127}), "With `persona`"),
    "a persona with an opening": (persona(steering={"opening": "sure"}), "`steer.opening` is for prompts with no"),
    "an author with no room": (
        persona({"instructions": None, "description": "w1", "author": "./llama"}),
        "of which 4096 are to be generated",
    ),
    "a probed layer past the depth": (probe({"layers": [40]}), "holds 40, and this model's layers are 0 to 4"),
    "classes for numbers": (probe({"method": "logistic"}, SIZES), "predicts classes"),
    "a constant target": (probe(data=SIZES | {"targets": ["constant"]}), "one value of a target"),
    "a transfer set's classes": (probe({"transfer": {"other": "classes.csv"}}), "the study's data lacks: a, b, c"),
    "a transfer set's targets": (probe({"transfer": {"other": "texts.csv"}}, SIZES), "must name as many columns"),
    "ccs with three classes": (probe({"ccs": {}}, "classes.csv"), "`probe.ccs` needs data with two classes"),
    "a long question for ccs": (probe({"ccs": {"question": " " + LONG}}), "With `probe.ccs`"),
    "structure with no trees": (probe({"structure": {}}), "needs a CoNLL-U file"),
    "a missing continuation": (probe(erase={"continuations": {"true": "w1"}}), "lacks the classes false"),
    "a dictionary of another width": ({"data": "texts.csv", "features": "sae"}, "it reads a width of 16"),
    "a watched layer past the depth": (monitor({"layers": [5]}), "`monitor.layers` holds 5"),
    "a monitor of one class": (monitor({"fit": "one_class.csv"}), "these are all of one"),
    "an encoder's own replies": (monitor({"turns": "all"}, model="./bert"), "to write replies, and it is an encoder"),
    "chat that the template rejects": (monitor({"ordinary": "chats.jsonl"}, model="./one_turn"), "One turn only"),
    "a swept block past the depth": (on_prompts(neurons={"blocks": [4]}), "`neurons.blocks` holds 4"),
    "a surveyed block past the depth": (on_prompts(neurons={"survey": {"blocks": [4]}}), "`neurons.survey.blocks`"),
    "a long rollout": (on_prompts(neurons={"tokens": 127}), "With `neurons.tokens`"),
    "neurons of experts": (on_prompts(model="./mixtral", neurons={}), "spread over experts"),
    "a long persona": (on_prompts(neuron_set={"persona": LONG, "opening": "w1"}), "With `neuron_set.persona`"),
    "an injected layer past the depth": (on_prompts(injection={"layers": [5]}), "`injection.layers` holds 5"),
    "a long question": (on_prompts(injection={"question": LONG}), "With `injection.question`"),
}


@pytest.mark.parametrize(("keys", "cause"), REFUSALS.values(), ids=REFUSALS)
def test_check_gives_the_refusal_that_a_run_gives_before_it_loads_weights(folder, keys, cause):
    path = write_study(folder, {key: value for key, value in keys.items() if value is not None})
    home = Home(folder / "home")
    with pytest.raises(BadInput, match=re.escape(cause)) as checked:
        check_study(path, home)
    with pytest.raises(BadInput) as ran:
        planted.built(path, home, "report")
    assert str(ran.value) == str(checked.value)


def test_a_folder_with_no_weights_is_checked_and_then_not_taken_for_the_model(tmp_path, weights, folder):
    model = shutil.copytree(weights, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    too_deep = planted.write_study(tmp_path, model, PAIRS, probe={"layers": [5]}, name="too_deep")
    refused = trimtab("check", too_deep)
    assert (refused.exit_code, "`probe.layers` holds 5" in refused.output) == (2, True)

    path, home = planted.write_study(tmp_path, model, PAIRS, export=["gguf"]), Home(folder / "home")
    assert check_study(path, home)["estimate"]["parameters"] == planted.model().num_parameters()
    with pytest.raises(BadInput, match="safetensors"):
        planted.built(path, home, "model")
    shutil.copy(weights / "model.safetensors", model)
    assert "model.safetensors" in planted.built(path, home, "model").verified("model").result.files


def test_only_a_model_that_cannot_be_fetched_is_passed_over(tmp_path, folder):
    unchecked = result_of("check", write_study(folder, probe({"layers": [40]}, model="./absent model")))
    assert (unchecked["estimate"], "could not be fetched" in unchecked["model_problem"]) == (None, True)
    assert trimtab("check", write_study(folder, probe({"structure": {}}, model="./absent model"))).exit_code == 2
    assert trimtab("check", write_study(folder, probe(model=str(tmp_path)))).exit_code == 2

    no_judge = result_of("check", write_study(folder, steer({"judge": judge("./absent judge")})))
    assert no_judge["estimate"]["tokens"] > 0
    assert "absent judge" in no_judge["model_problem"]


def test_a_reasoning_models_default_reply_gives_way_to_a_short_context_and_a_given_one_does_not(folder):
    home, model = Home(folder / "home"), {"id": "./llama", "thinking": True}
    path = write_study(folder, steer(model=model))
    assert check_study(path, home)["example"]
    assert planted.built(path, home, "model").study.steer.sizes.reply_tokens == 64
    with pytest.raises(BadInput, match="context of 128 tokens"):
        check_study(write_study(folder, steer({"sizes": {"reply_tokens": 1024}}, model=model)), home)


def test_a_large_file_is_refused_by_row_without_tokenizing_every_row(folder, monkeypatch):
    pairs = [{"prompt": f"w1 {number}", "positive": "w2 w3", "negative": "w2 w4"} for number in range(6000)]
    pairs[5000]["prompt"] += f" {LONG}"
    pairs[5001] |= {"positive": "w2 unknown w3", "negative": "w2  unheard w3"}
    planted.write_csv(folder / "large.csv", pairs)
    encoded, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda *arguments: encoded.append(1) or encode(*arguments))
    with pytest.raises(BadInput) as refused:
        check_study(write_study(folder, steer(data="large.csv")), Home(folder / "home"))
    assert re.findall(r"large.csv row (\d+)", str(refused.value)) == ["5002", "5003"]
    assert len(encoded) < len(pairs)


def test_a_frozen_edit_is_not_held_to_the_settings_for_choosing_one(tmp_path, weights, folder):
    home = Home(folder / "home")
    settings = {"strengths": [0.1], "layers": [2], "finalists": 1}
    before = planted.built(planted.write_study(tmp_path, weights, PAIRS, steer=settings), home).build_all("verdict")
    path = planted.write_study(tmp_path, weights, PAIRS, steer=settings | {"layers": [40], "opening": "sure"})
    file = load_study(path)
    graph = graph_of(file.study)
    frozen = {asset.name: before[asset.name] for asset in graph.frozen}
    night = StudyRun(file, graph, RunResources.at(home), frozen=frozen)
    assert night.build_all("verdict")["verdict"].identity == before["verdict"].identity
