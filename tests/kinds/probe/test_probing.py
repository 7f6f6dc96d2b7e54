"""Probe, erase and lens studies on tiny models."""

import json
import random
import tracemalloc
from pathlib import Path

import dagster as dg
import numpy as np
import planted
import pytest
import tiny
import torch
import transformers
import yaml
from commands import result_of, trimtab

from trimtab.backends.exact.capture import capture, spans
from trimtab.backends.exact.engine import Engine
from trimtab.backends.exact.generation import generate
from trimtab.backends.exact.lenses import aligned_neurons
from trimtab.backends.exact.scoring import logprobs
from trimtab.core.edit import ORIGINAL, Edit, Step
from trimtab.core.errors import BadInput
from trimtab.core.example import Prompt
from trimtab.model.spec import Reading
from trimtab.model.tokens import Encoder
from trimtab.pipelines.definitions import build_definitions

USED, CARRIED, OTHER = planted.SAD, ["w40", "w41", "w42", "w43"], planted.PLAIN[:40]


def write(folder, model, lines, name="probed", **keys):
    folder.mkdir(exist_ok=True)
    if lines:
        planted.write_csv(folder / "rows.csv", lines)
    study = {"model": {"id": str(model), "dtype": "float32"}, "data": "rows.csv", "probe": {}, **keys}
    (path := folder / f"{name}.yaml").write_text(yaml.safe_dump({k: v for k, v in study.items() if v is not None}))
    return path


def texts(*classes, count=300, seed=0):
    """The last word gives the class."""
    draw = random.Random(seed)
    return [
        {
            "text": " ".join([*draw.choices(OTHER, k=5), draw.choice(classes[i % len(classes)])]),
            "label": i % len(classes),
        }
        for i in range(count)
    ]


@pytest.fixture(scope="module")
def two_concepts(tmp_path_factory):
    """Coordinate 0 makes "sorry" likelier than "sure". Nothing reads coordinate 1.

    Every norm divides by a sum over all coordinates, so one that is only carried must be too small to count in it.
    """
    model = planted.model()
    embedding, head, ids = (
        model.get_input_embeddings().weight,
        model.lm_head.weight,
        tiny.tokenizer().convert_tokens_to_ids,
    )
    embedding[:, 1], head[:, :2] = 0.002 * embedding[:, 1], 0
    embedding[ids(USED), 1] = embedding[ids(OTHER[:4]), 1]
    embedding[ids(USED), 2:], embedding[ids(CARRIED), 2:] = embedding[ids(OTHER[:4]), 2:], embedding[ids(OTHER[:4]), 2:]
    embedding[ids(CARRIED), 1], head[ids(["sorry", "sure"]), 0] = 0.02, torch.tensor([1.0, -1.0])
    for name, weight in model.named_parameters():
        if any(part in name for part in ("layernorm", "o_proj", "down_proj")):
            weight[1] = 0
    return tiny.save(tmp_path_factory.mktemp("two"), model)


@pytest.mark.parametrize(
    ("words", "verdict", "conclusion"), [(USED, "supported", "uses"), (CARRIED, "not_supported", "carries")]
)
def test_a_concept_that_is_used_is_told_from_one_that_is_only_carried(
    tmp_path, two_concepts, home, words, verdict, conclusion
):
    erase = {"continuations": {True: "sorry", False: "sure"}}
    path = write(tmp_path, two_concepts, texts(OTHER[:4], words, count=1200), probe={"layers": [2]}, erase=erase)
    content = planted.built(path, home, "report").verified("report").content
    found = content["parts"]["erase_verdict"]
    assert content["probe"]["auroc"]["value"] > 0.95
    assert (content["sections"]["probe"]["verdict"], found["gates"][0]["state"]) == ("supported", "passed")
    assert content["verdict"] == verdict
    assert found["remarks"][0].startswith(f"The model {conclusion} the concept")


def test_a_whole_study_is_registered_audited_replayed_and_promoted(tmp_path, weights, home):
    planted.write_csv(tmp_path / "negated.csv", texts(USED, OTHER, seed=1))
    probe = {"transfer": {"negated": "negated.csv"}, "ccs": {"answers": ["Yes", "No"], "distractors": [" w50", " w51"]}}
    path = write(tmp_path, weights, texts(OTHER, USED), probe=probe, erase={}, lens={"steps": 5})
    result = result_of("run", path)
    assert [layer["layer"] for layer in result["probe"]["layers"]] == [0, 1, 2, 3, 4]
    assert result["probe"]["auroc"]["low"] > 0.95
    assert all(layer["tuned"]["value"] < layer["logit"]["value"] for layer in result["lens"]["layers"])
    parts = json.loads(Path(result["report"]).with_suffix(".json").read_text())["parts"]
    assert parts["probe_transfer"]["inverted"] == ["negated"]
    assert parts["probe_transfer"]["matrix"]["negated"]["negated"]["value"] > 0.95
    assert "inverts the probe" in trimtab("run", path).stdout
    assert result_of("audit", path, "--replay")["heldout_reached_a_fit_or_choice"] is False
    result_of("run", path := write(tmp_path, weights, None))
    assert result_of("promote", path, "--why", "it reads well")["direction"] == result["probe"]["direction"]


def test_nothing_held_out_is_upstream_of_what_is_fitted(tmp_path, home):
    write(tmp_path, "m", None, probe={"structure": {}}, erase={}, lens={})
    fitted = [["probed", name] for name in ("probes", "structural_probe", "erasers", "tuned_lens")]
    above = (
        dg.AssetSelection.assets(*fitted).upstream().resolve(build_definitions(home, tmp_path).resolve_asset_graph())
    )
    assert {key.path[1] for key in above if "activations" in key.path[1] or "split" in key.path[1]} == {
        *("train_split", "activations", "select_split", "select_activations")
    }


def test_random_labels_are_not_supported(tmp_path, weights, home):
    facts = (
        planted.built(write(tmp_path, weights, texts(OTHER, OTHER)), home, "probe_verdict")
        .verified("probe_verdict")
        .facts
    )
    assert facts["verdict"] == "not_supported"
    assert facts["remarks"] == ["No probe finds the concept, linear or not."]


def test_a_probes_direction_can_be_steered_with(tmp_path, weights, home):
    report = planted.built(
        planted.write_study(tmp_path, weights, extract="logistic", steer={"behaviour": "logprob"}, probe={}),
        home,
        "report",
    ).verified("report")
    assert report.facts["steer"]["effect"]["low"] > 0
    assert report.facts["probe"]["auroc"]["value"] == 1


def test_numbers_are_regressed_and_two_of_them_make_a_map(tmp_path, weights, home):
    embedding, ids = planted.model().get_input_embeddings().weight, tiny.tokenizer().convert_tokens_to_ids
    lines = [
        {
            "text": row["text"],
            **dict(zip(("north", "$east"), embedding[ids(row["text"].split()[-1]), 3:5].tolist(), strict=True)),
        }
        for row in texts(OTHER)
    ]
    path = write(tmp_path, weights, lines, data={"path": "rows.csv", "targets": ["north", "$east"]})
    report = planted.built(path, home, "report").verified("report")
    assert report.facts["probe"]["r2"]["low"] > 0.95
    assert "True and predicted values" in report.page.read_text()


def test_a_three_class_concept_is_erased_at_rank_two_at_every_decode_step(tmp_path, weights, home):
    lines = [row | {"label": "abc"[row["label"]]} for row in texts(OTHER[:9], USED, CARRIED)]
    path = write(tmp_path, weights, lines, probe={"layers": [2]}, erase={"scrub": False})
    edit = planted.built(path, home, "erasers").verified("erasers").edit("leace")
    (step,), engine, seen = edit.steps, Engine(planted.model(), Encoder(tiny.tokenizer())), []
    engine.model.model.layers[2].input_layernorm.register_forward_pre_hook(
        lambda _, args: seen.append(args[0][0, -1].numpy())
    )
    generate(engine, [engine.encoder.encode(Prompt("w1 w52"))], [edit], 5)
    assert (len(step.read), len(seen)) == (2, 5)
    assert np.abs((np.stack(seen) - step.centre) @ step.read.T).max() < 1e-4


def test_the_first_tokens_outlier_stays_out_of_means_and_norms():
    model, encoder = tiny.model(), Encoder(tiny.tokenizer())
    model.get_input_embeddings().weight[1] *= 1000
    sequence = encoder.encode(Prompt("", chat=False), "w1 w2 w3")
    for pool in ("reply", "text"):
        captured = capture(Engine(model, encoder), [sequence], [spans(sequence, Reading(pool=pool))])
        assert max(np.linalg.norm(captured.pooled[0]), captured.norms[0, 0]) < 3


def test_only_one_layers_activations_are_in_memory_at_once(tmp_path, home):
    config = tiny.CONFIGS["llama"]()
    config.num_hidden_layers = 48
    weights = tiny.save(tmp_path / "m", transformers.AutoModelForCausalLM.from_config(config))
    path = write(tmp_path, weights, texts(OTHER, USED, count=3000), probe={"method": "mass_mean"})
    run = planted.built(path, home, "select_activations")
    cached = run.build_all("activations")["activations"]
    run.verified("activations")
    tracemalloc.start()
    run.build("probes")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.5 * cached.facts["examples"] * 49 * tiny.WIDTH * 4


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": tiny.WIDTH, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 48}
    config = transformers.BertConfig(vocab_size=68, initializer_range=0.2, max_position_embeddings=64, **sizes)
    model, tokenizer = transformers.BertForMaskedLM(config).eval().requires_grad_(False), tiny.tokenizer(None)
    tokenizer.add_special_tokens({"cls_token": "<s>", "sep_token": "</s>", "mask_token": "<user>"})
    model.save_pretrained(folder := tmp_path_factory.mktemp("bert"))
    tokenizer.save_pretrained(folder)
    return folder


def test_an_encoder_gives_the_same_in_a_padded_batch_as_alone_in_transformers(bert):
    plain, tokenizer = (
        transformers.BertForMaskedLM.from_pretrained(bert),
        transformers.AutoTokenizer.from_pretrained(bert),
    )
    engine = Engine(transformers.BertForMaskedLM.from_pretrained(bert), Encoder(tokenizer, bidirectional=True))
    sequences = [engine.encoder.scored(Prompt("", chat=False), " ".join(OTHER[:count])) for count in (3, 7, 12, 7)]
    alone = [plain(torch.tensor([one.ids]), output_hidden_states=True) for one in sequences]
    captured = capture(engine, sequences, [[range(2, 3)]] * 4).pooled[:, :, 0]
    np.testing.assert_allclose(
        captured, np.stack([torch.cat(o.hidden_states)[:, 2].detach() for o in alone], 1), atol=1e-4
    )
    idle = [Edit((Step.along(np.eye(tiny.WIDTH)[0], layer),)) for layer in (0, 2, 3)]
    expected = [
        o.logits[0, at].log_softmax(-1)[token].item()
        for s, o in zip(sequences, alone, strict=True)
        for at, token in s.masked
    ]
    np.testing.assert_allclose(logprobs(engine, sequences, [ORIGINAL, *idle]), [expected] * 4, atol=1e-4)


def test_an_encoder_is_probed_by_token_on_a_treebank_and_erased(tmp_path, bert, home):
    draw, lines = random.Random(0), []
    for _ in range(150):
        lines += ["# text = any", "1-2\tw1w2" + "\t_" * 8]
        for at, word in enumerate(draw.choices(range(12), k=6), 1):
            lines.append(f"{at}\tw{word}\t_\t{['NOUN', 'VERB', 'ADJ'][word % 3]}\t_\t_\t{at // 2}\tdep\t_\t_")
        lines.append("")
    (tmp_path / "trees.conllu").write_text("\n".join(lines) + "\n")
    keys = {"data": "trees.conllu", "probe": {"structure": {"ranks": [4, 16]}}, "erase": {}, "lens": {"steps": 2}}
    content = planted.built(write(tmp_path, bert, None, **keys), home, "report").verified("report").content
    assert sum(content["data"]["rows"].values()) == 900
    assert content["probe"]["accuracy"]["value"] > 0.95
    assert content["parts"]["structure_scores"]["uuas"]["low"] > content["parts"]["structure_scores"]["chain"]["high"]
    assert content["parts"]["erase_verdict"]["methods"]["leace"]["rank"] == 2
    with pytest.raises(BadInput, match="is an encoder"):
        planted.built(planted.write_study(tmp_path, bert), home, "model")


def test_a_quoted_span_is_read_at_its_own_tokens(tmp_path, weights, home):
    lines = [row | {"text": row["text"] + " w45 w46", "word": row["text"].split()[-1]} for row in texts(CARRIED, USED)]
    run = planted.built(write(tmp_path, weights, lines, data={"path": "rows.csv", "span": "word"}), home, "activations")
    assert {token for token, _ in run.verified("activations").facts["tokens_read"]} < {*CARRIED, *USED}
    lines[3]["word"] = "absent"
    with pytest.raises(BadInput, match="rows 5: the span is not one part of the text"):
        planted.built(write(tmp_path, weights, lines, data={"path": "rows.csv", "span": "word"}), home, "contrast_set")


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_neuron_that_writes_a_direction_is_named(family):
    engine = Engine(tiny.model(family), Encoder(tiny.tokenizer()))
    out = engine.layout.blocks[1].get_submodule(engine.family.mlp_out)
    neuron = torch.eye(max(out.weight.shape))[7]
    written = out(neuron) - out(0 * neuron)
    assert aligned_neurons(engine, -written.numpy(), 3, 1) == [(1, 7, pytest.approx(-1, abs=1e-4))]
