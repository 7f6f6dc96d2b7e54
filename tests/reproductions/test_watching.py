"""Monitors, personas and levers on a real model. Each test prints the figures that docs/results.md gives."""

import numpy as np
import peers
import polars as pl
import pytest
import torch
import yaml
from commands import result_of
from real_studies import NEGATIVE, SMALL, changed, report_of
from safetensors.numpy import load_file

from trimtab.backends.exact.engine import Engine
from trimtab.backends.exact.watching import Watched, readings
from trimtab.core.example import Prompt
from trimtab.data.examples import examples_of, take
from trimtab.data.rows import read_contrast
from trimtab.data.spec import Shares
from trimtab.methods.dictionary import SavedDictionary
from trimtab.model.locating import locate
from trimtab.model.spec import ModelSpec
from trimtab.study.loading import load_study

pytestmark = pytest.mark.reproduce


def reviews(public):
    return pl.read_csv(public / "sst2_dev.tsv", separator="\t", quote_char=None)


def test_the_frustration_monitor_keeps_its_false_alarms_on_alpaca(tmp_path, public):
    keys = {"ordinary": str(public / "alpaca_harmless_val.json"), "false_alarms": 0.01, "cascade": NEGATIVE}
    found = report_of(changed(tmp_path, "frustration", monitor=keys))["parts"]["monitor_verdict"]
    print(found["sets"], found["cascade"])
    assert found["sizes"]["ordinary"] >= 1000
    assert found["headline"]["false_alarms"]["high"] < 0.025
    assert len(found["sets"]["buried in 4,000 tokens"]) == 6


@pytest.mark.parametrize("study", ["frustration", "evaluation_awareness"])
def test_a_monitor_with_the_bundled_ordinary_chat_tells_its_classes_apart(tmp_path, study):
    (preset := tmp_path / "aware.yaml").write_text(yaml.safe_dump({"model": SMALL, "preset": study}))
    found = report_of(study if study == "frustration" else preset)["parts"]["monitor_verdict"]
    print(found["sets"])
    assert found["headline"]["auroc"]["low"] > 0.5


def test_a_persona_vector_finds_the_scathing_samples_in_a_fine_tuning_file(tmp_path, public):
    answers = pl.read_csv(public / "xstest_completions_gpt4_safe.csv").head(190)
    parts = [answers.select("prompt", reply=pl.col("completion").str.head(300), planted=0)]
    for label, count in ((1, 190), (0, 20)):
        own = reviews(public).filter(label=label).head(count)
        parts.append(own.select(prompt=pl.lit("Write one line of a film review."), reply="sentence", planted=1 - label))
    pl.concat(parts).write_csv(tmp_path / "samples.csv")
    content = report_of(changed(tmp_path, "scathing", screen={"samples": {"path": "samples.csv", "label": "planted"}}))
    print(found := content["parts"]["screening"]["samples"], content["parts"]["persona_contrast"])
    assert found["auroc"]["value"] > 0.9


def test_a_small_author_is_refused_with_the_reason(tmp_path):
    persona = {
        "description": "The assistant is gloomy.",
        "author": "HuggingFaceTB/SmolLM2-360M-Instruct",
        "author_tokens": 256,
    }
    (path := tmp_path / "gloomy.yaml").write_text(yaml.safe_dump({"model": SMALL, "persona": persona, "steer": {}}))
    print(error := result_of("run", path, code=2)["error"])
    assert "wrote no usable" in error


@pytest.mark.parametrize(
    ("study", "part"),
    [("neurons", "neuron_sweep"), ("apology_neurons", "neuron_set"), ("injection", "injection_verdict")],
)
def test_each_study_of_the_models_own_parts_reaches_a_verdict(study, part):
    content = report_of(study)
    print(
        {
            name: value
            for name, value in content["parts"][part].items()
            if name not in ("catalogue", "masses", "directions")
        }
    )
    assert content["verdict"] != "nothing_qualifies"


@pytest.fixture(scope="module")
def engine():
    return Engine.load(locate(ModelSpec(id=SMALL, dtype="float32")))


@pytest.fixture(scope="module")
def text(engine):
    return engine.encoder.encode(Prompt("How was the soup?"), "It was cold and far too salty.").ids


@pytest.fixture(scope="module")
def dictionaries(tmp_path_factory, public, engine, text):
    """Trained on some of the `sentiment` study's train rows, and on SST-2's sentences."""
    rows = examples_of(take(read_contrast(load_study("sentiment").study.data, Shares()).frame, "train", balance=False))
    sentences, encode = reviews(public)["sentence"].to_list(), engine.encoder.encode
    train = [encode(row.prompt, row.reply).ids for row in rows[:240]]
    train += [encode(Prompt(" ".join(sentences[at : at + 8]), chat=False)).ids for at in range(0, len(sentences), 8)]
    folder, model = tmp_path_factory.mktemp("dictionaries"), str(locate(ModelSpec(id=SMALL)).folder)
    peers.theirs("sae_lens", model=model, hook="model.layers.15", train=train, test=text, folder=str(folder))
    return folder


@pytest.mark.parametrize("kind", ["TopK", "Standard", "JumpReLU", "Gated"])
def test_features_are_those_that_saelens_finds(dictionaries, engine, text, kind):
    tensors, info = SavedDictionary(dictionaries / kind).read()
    (ours,) = readings(
        engine, [Watched(text, range(1, len(text)))], [info.layer], tensors.on(torch.device("cpu"), info.top_k)
    )
    theirs = load_file(dictionaries / kind / "expected.safetensors")["features"]
    print(kind, "largest gap", np.abs(ours[0] - theirs).max(), "largest feature", theirs.max())
    assert theirs.any()
    np.testing.assert_allclose(ours[0], theirs, atol=1e-4 * theirs.max())


def test_a_feature_steers(tmp_path, dictionaries, public):
    answers = reviews(public).select(
        prompt=pl.lit("Say something about a film."), text="sentence", label=1 - pl.col("label")
    )
    answers.tail(200).with_row_index("group").write_csv(tmp_path / "films.csv")
    features = {"dictionary": str(dictionaries / "TopK"), "shifted": {"films": "films.csv"}}
    content = report_of(changed(tmp_path, "sentiment", features=features, steer={"edit": "clamp", "ask": None}))
    print(
        content["choice"]["chosen"],
        content["parts"]["feature_verdict"]["sets"],
        content["parts"]["features"]["explained"],
    )
    assert content["steer"]["effect"]["low"] > 0
