"""Probe studies on tiny models, alone and beside other sections."""

import json
import random
import tracemalloc
from pathlib import Path

import dagster as dg
import numpy as np
import planted
import pytest
import reports
import tiny
import torch
import transformers
from accelerator import DEVICE, Accelerator
from commands import result_of, trimtab
from probed import CARRIED, OTHER, USED, built, texts, write

from trimtab.backends.exact.capture import capture, spans
from trimtab.backends.exact.engine import Engine
from trimtab.backends.exact.scoring import logprobs
from trimtab.core.edit import ORIGINAL, Edit, Step
from trimtab.core.errors import BadInput
from trimtab.core.example import Prompt
from trimtab.kinds.probe.transfer import transfer_train_split
from trimtab.methods.solvers import devices, mlp
from trimtab.model.spec import Reading
from trimtab.model.tokens import Encoder
from trimtab.pipelines.definitions import build_definitions


def test_a_whole_study_is_registered_audited_replayed_and_promoted(tmp_path, weights, home, browser):
    planted.write_csv(tmp_path / "negated.csv", texts(USED, OTHER, seed=1))
    probe = {"transfer": {"negated": "negated.csv"}, "ccs": {"answers": ["Yes", "No"], "distractors": [" w50", " w51"]}}
    path = write(tmp_path, weights, texts(OTHER, USED), probe=probe, erase={}, lens={"steps": 1, "train_tokens": 256})
    result = result_of("run", path)
    assert [layer["layer"] for layer in result["probe"]["layers"]] == [0, 1, 2, 3, 4]
    assert result["probe"]["auroc"]["low"] > 0.95
    page = Path(result["report"])
    content = json.loads(page.with_suffix(".json").read_text())
    assert content["tries"] == {"probe": 1, "transfer test": 1, "CCS probe": 1, "eraser": 1, "tuned lens": 1}
    assert "the evidence is weaker than it looks" not in page.read_text()
    parts = content["parts"]
    assert parts["probe_transfer"]["inverted"] == ["negated"]
    assert parts["probe_transfer"]["matrix"]["negated"]["negated"]["value"] > 0.95
    assert "inverts the probe" in trimtab("run", path).stdout
    assert result_of("audit", path, "--replay")["heldout_reached_a_fit_or_choice"] is False
    result_of("run", path := write(tmp_path, weights, None))
    assert result_of("promote", path, "--why", "it reads well")["direction"] == result["probe"]["direction"]
    assert "When it is simply asked" in reports.first_page(browser, page)["asking"]


def test_nothing_held_out_is_upstream_of_what_is_fitted(tmp_path, home):
    probe = {"structure": {}, "ccs": {}, "transfer": {"other": "other.csv"}}
    write(tmp_path, "m", None, probe=probe, erase={}, lens={})
    fitted = ("probes", "transfer_probes", "ccs_probes", "structural_probe", "erasers", "tuned_lens")
    graph = build_definitions(home, tmp_path).resolve_asset_graph()
    above = dg.AssetSelection.assets(*(["probed", name] for name in fitted)).upstream().resolve(graph)
    assert {key.path[1] for key in above if "activations" in key.path[1] or "split" in key.path[1]} == {
        *("train_split", "activations", "select_split", "select_activations")
    }


def test_a_transfer_sets_probe_is_not_fitted_on_rows_that_the_study_holds_out(tmp_path, weights, home):
    lines = texts(OTHER, USED, count=120)
    planted.write_csv(tmp_path / "copy.csv", lines)
    grouped_otherwise = {"path": "copy.csv", "group": "text"}
    run = planted.built(
        write(tmp_path, weights, lines, probe={"transfer": {"copy": grouped_otherwise}}), home, "train_split"
    )
    cut = transfer_train_split(run.ctx, run.verified("contrast_set"), run.verified("side_sets"), "copy")
    assert cut.subjects == run.verified("train_split").subjects


def test_random_labels_are_not_supported(tmp_path, weights, home):
    verdict = built(write(tmp_path, weights, texts(OTHER, OTHER)), home, "probe_verdict").result
    assert verdict.outcome == "not_supported"
    assert verdict.remarks == ["No probe finds the concept, linear or not."]


def test_a_probes_direction_can_be_steered_with(tmp_path, weights, home):
    path = planted.write_study(tmp_path, weights, extract="logistic", steer={"behaviour": "logprob"}, probe={})
    report = built(path, home, "report")
    assert report.facts["steer"]["effect"]["low"] > 0
    assert report.facts["probe"]["auroc"]["value"] == 1


def test_numbers_are_regressed_and_two_of_them_make_a_map(tmp_path, weights, home):
    embedding = planted.model().get_input_embeddings().weight
    id_of = tiny.tokenizer().convert_tokens_to_ids
    lines = []
    for row in texts(OTHER):
        last_word = row["text"].split()[-1]
        north, east = embedding[id_of(last_word), 3:5].tolist()
        lines.append({"text": row["text"], "north": north, "$east": east})
    path = write(tmp_path, weights, lines, data={"path": "rows.csv", "targets": ["north", "$east"]})
    report = built(path, home, "report")
    assert report.facts["probe"]["r2"]["low"] > 0.95
    assert "True and predicted values" in report.page.read_text()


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
    assert peak < 0.5 * cached.result.examples * 49 * tiny.WIDTH * 4


def test_probes_are_fitted_on_the_models_device_without_its_weights(tmp_path, weights, home, monkeypatch):
    path = write(tmp_path, weights, texts(OTHER, USED, count=80), probe={"layers": [2]})
    planted.built(path, home, "activations")
    run = planted.built(path, home, "select_activations")
    run.ctx.unload()
    monkeypatch.setattr(Engine, "load", lambda source: pytest.fail("The weights were loaded."))
    monkeypatch.setattr(devices, "if_present", lambda device: DEVICE)
    monkeypatch.setattr(mlp, "_MOST_EPOCHS", 1)
    with Accelerator() as accelerator:
        run.build("probes")
    assert run.verified("probes").chosen.score > 0.95
    assert accelerator.operations["sigmoid"] and accelerator.operations["relu"]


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
    plain = transformers.BertForMaskedLM.from_pretrained(bert)
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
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
    content = built(write(tmp_path, bert, None, **keys), home, "report").content
    assert content["tries"] == {"probe": 1, "structural probe": 1, "eraser": 1, "tuned lens": 1}
    assert sum(content["data"]["rows"].values()) == 900
    assert content["probe"]["accuracy"]["value"] > 0.95
    assert content["parts"]["structure_scores"]["uuas"]["low"] > content["parts"]["structure_scores"]["chain"]["high"]
    assert content["parts"]["erase_verdict"]["methods"]["leace"]["rank"] == 2
    with pytest.raises(BadInput, match="is an encoder"):
        planted.built(planted.write_study(tmp_path, bert), home, "model")


def test_a_quoted_span_is_read_at_its_own_tokens(tmp_path, weights, home):
    lines = [row | {"text": row["text"] + " w45 w46", "word": row["text"].split()[-1]} for row in texts(CARRIED, USED)]
    run = planted.built(write(tmp_path, weights, lines, data={"path": "rows.csv", "span": "word"}), home, "activations")
    assert {token for token, _ in run.verified("activations").result.tokens_read} < {*CARRIED, *USED}
    lines[3]["word"] = "absent"
    with pytest.raises(BadInput, match="rows 5: the span is not one part of the text"):
        planted.built(write(tmp_path, weights, lines, data={"path": "rows.csv", "span": "word"}), home, "contrast_set")
