"""Retests of a frozen edit, on fine-tunes of the tiny model with a planted concept."""

from pathlib import Path

import adapters
import dagster as dg
import planted
import polars as pl
import pytest
import tiny
from commands import result_of, trimtab

import trimtab as api
from trimtab.core.errors import BadInput
from trimtab.pipelines.definitions import build_definitions
from trimtab.resources.home import Home


def fits_in(home):
    return {
        path for stage in ("directions", "sweep", "choice", "placebos") for path in home.store.root.glob(f"{stage}/*")
    }


@pytest.fixture(scope="module")
def own_home(tmp_path_factory):
    """A home of these tests' own, since they free its caches and count its tries."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRIMTAB_HOME", str(tmp_path_factory.mktemp("retests")))
        yield Home.from_environment()


@pytest.fixture(scope="module")
def original(own_home, tmp_path_factory, weights):
    """An approved edit whose caches have been freed, so that a retest can use only what is evidence."""
    path = planted.write_study(
        tmp_path_factory.mktemp("sad"), weights, planted.rows(200), name="sad", steer={"layers": [2]}
    )
    result = result_of("run", path)
    result_of("promote", "sad", "--why", "good")
    result_of("gc", "--yes")
    return result


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, weights):
    return adapters.random_adapter(weights, tmp_path_factory.mktemp("adapters") / "tuned", scale=0.02)


@pytest.fixture(scope="module")
def retested(original, own_home, tuned):
    fits = fits_in(own_home)
    result = result_of("retest", "models:/sad@approved", "--model", tuned)
    assert fits_in(own_home) == fits
    return result


def test_the_same_edit_is_measured_against_the_unedited_new_model(original, retested, weights, tuned):
    assert retested.keys() == {*original, "retest"}
    assert (retested["study"], retested["verdict"]) == ("sad_retest_tuned", "supported")
    assert api.load("sad_retest_tuned").edit.identity == api.load("sad").edit.identity
    first, other = retested["retest"]["original"], retested["retest"]["retested"]
    assert first["sections"][0]["figures"][0]["interval"] == original["steer"]["effect"]
    assert other["sections"][0]["figures"][0]["interval"] == retested["steer"]["effect"]
    assert retested["steer"]["kl"] != original["steer"]["kl"]

    replies = pl.read_csv(Path(retested["report"]).with_name("replies.csv")).filter(set="heldout", arm="original")
    before = pl.read_csv(Path(original["report"]).with_name("replies.csv")).filter(set="heldout", arm="original")
    assert replies["prompt"].equals(before["prompt"])
    changed = replies.filter(replies["reply"] != before["reply"])
    assert changed.height
    model, tokenizer = adapters.with_peft(weights, tuned), tiny.tokenizer()
    for prompt, reply in changed.head(3).select("prompt", "reply").iter_rows():
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        written = model.generate(input_ids=inputs["input_ids"], max_new_tokens=6, do_sample=False)
        assert tokenizer.decode(written[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True) == reply


def test_the_terminal_and_the_report_show_both_results(retested, tuned):
    shown = trimtab("retest", "sad_retest_tuned", "--model", tuned).stdout  # A retest stands for its original.
    assert "sad_retest_tuned: supported" in shown
    assert "trimtab promote sad_retest_tuned" in shown
    assert "sad chose on planted" in shown
    page = Path(retested["report"]).read_text()
    assert "Beside the original result" in page
    assert "<th>tuned</th>" in page


def test_it_is_approved_for_its_own_model_and_the_first_approval_stands(original, retested, weights, tuned, tmp_path):
    assert [night["study"] for night in result_of("nightly")["nights"]] == ["sad"]
    approved = result_of("promote", "sad_retest_tuned", "--why", "It holds.")["alias"]
    listed = {one["study"]: one for one in result_of("list")["studies"]}
    assert listed["sad"]["approved"] == original["steer"]["direction"]

    base, fine_tune = adapters.loaded(weights), adapters.with_peft(weights, tuned)
    exported = result_of("export", approved, "--format", "safetensors", "--to", tmp_path / "edit.safetensors")
    for target, own, other in (
        ("models:/sad@approved", base, fine_tune),
        (approved, fine_tune, base),
        (exported["path"], fine_tune, base),
    ):
        with api.load(target).apply(own):
            pass
        with pytest.raises(BadInput, match="this model is not that one"):
            api.load(target).apply(other)
    assert "w5" in trimtab("chat", approved, "--tokens", 6, input="w1 w2 w3\nw4 w5").stdout
    nights = {night["study"]: night["summary"] for night in result_of("nightly")["nights"]}
    assert nights == dict.fromkeys(["sad", "sad_retest_tuned"], "No input changed. The edit holds.")


def test_it_passes_its_audit_and_replay_after_gc_and_from_a_bundle(retested, weights, tmp_path, own_home):
    result_of("gc", "--yes")
    audited = result_of("audit", "sad_retest_tuned", "--bundle", tmp_path / "retest.zip")
    assert audited["heldout_reached_a_fit_or_choice"] is False
    assert sorted("adapter" in model for model in audited["models"]) == [False, True]
    assert {"sweep", "placebos", "train_split"} <= {one["artifact"].partition("/")[0] for one in audited["artifacts"]}
    replayed = result_of("audit", tmp_path / "retest.zip", "--replay")["replay"]
    assert {"Held-out KL", "steer"} <= {one["name"] for one in replayed}
    for source in (weights, Path(own_home.studies()["sad"]).with_name("pairs.csv")):
        assert "sad_retest_tuned" in {one["study"] for one in result_of("audit", source, "--dependents")["dependents"]}


def test_each_model_is_a_try_and_one_that_lost_the_concept_cannot_be_approved(retested, own_home, tuned, tmp_path):
    assert retested["tries"] == {"edit": 1, "retested edit": 1}
    forgetful = planted.model()
    forgetful.get_output_embeddings().weight[tiny.tokenizer().convert_tokens_to_ids(planted.SAD)] = 0
    forgetful.resize_token_embeddings(forgetful.config.vocab_size + 2, mean_resizing=False)  # As added tokens do.
    found = result_of("retest", "sad", "--model", tuned, "--model", tiny.save(tmp_path / "forgetful", forgetful))
    same, lost = found["runs"]
    assert same["forward_tokens"] == 0
    assert lost["verdict"] == "not_supported"
    assert lost["retest"]["worse"][0].startswith("The effect went from")
    assert [(one["what"], one["verdicts"]) for one in lost["tried"]] == [
        ("edit", ["supported"]),
        ("retested edit", ["supported"]),
        ("retested edit", ["not_supported"]),
    ]
    assert [one["study"] for one in found["comparison"]["models"]] == [
        "sad",
        "sad_retest_tuned",
        "sad_retest_forgetful",
    ]
    assert "not_supported" in result_of("promote", lost["study"], "--why", "no", code=1)["error"]


@pytest.mark.parametrize(
    ("key", "size", "words"), [("num_hidden_layers", 6, "6 blocks"), ("hidden_size", 64, "width of 64")]
)
def test_another_shape_is_refused_without_weights(original, own_home, tmp_path, key, size, words):
    config = tiny.CONFIGS["llama"]()
    setattr(config, key, size)
    other = tiny.save(tmp_path / "other", tiny.model(config=config))
    (other / "model.safetensors").write_bytes(b"These weights cannot be loaded.")
    (path := tmp_path / "again.yaml").write_text("model: other\nretest: sad")
    known = own_home.studies()
    for command in (["retest", "sad", "--model", other], ["check", path]):
        error = result_of(*command, code=2)["error"]
        assert "another shape" in error
        assert words in error
    assert own_home.studies() == known


def test_a_retest_is_a_study_file_that_keeps_the_originals_settings(retested, own_home, tuned, tmp_path):
    (path := tmp_path / "again.yaml").write_text(f"model: {tuned}\nretest: sad")
    assert result_of("check", path)["data"] == retested["data"]
    assert "keeps the settings" in result_of("check", path, "--set", "steer.kl_budget=9", code=2)["error"]
    graph = build_definitions(own_home, tmp_path).resolve_asset_graph()
    assert graph.get(dg.AssetKey(["again", "sweep"])).parent_keys == {dg.AssetKey(["again", "original"])}
    for text, words in (("retest: sad\nseed: 3", "cannot have `seed`"), ("retest: glad", "no result in this home")):
        path.write_text(f"model: {tuned}\n{text}")
        assert words in result_of("check", path, code=2)["error"]
