"""Whole world studies: one on a model with a planted state, and one that trains a tiny model on Othello."""

import json
import random
from pathlib import Path

import polars as pl
import probed
import pytest
import reports
import tiny
import torch
import transformers
import yaml
from commands import result_of

from trimtab.core.bundled import BUNDLED_DATA
from trimtab.core.errors import BadInput
from trimtab.kinds.world import probes
from trimtab.kinds.world.labelled_games import labelled_games
from trimtab.model.locating import locate
from trimtab.model.spec import ModelSpec
from trimtab.pipelines.checking import check_study

WORDS = [f"w{i}" for i in range(8)]
FOLLOWS = {"on": "w20", "off": "w21"}
OTHER = {"on": "off", "off": "on"}
OF_USE = ("Valid steps", "Edit", "Placebos", "Another variable")


def state_after(word):
    number = WORDS.index(word)
    return {"lamp": "on" if number & 1 else "off", "fan": "on" if number & 2 else "off"}


@pytest.fixture(scope="module", autouse=True)
def short_fits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(probes, "_FEWEST_STEPS", 30)
        yield


@pytest.fixture(scope="module")
def planted_world(tmp_path_factory):
    """Its stream holds the lamp and the fan in a coordinate each, and it predicts from the lamp alone."""
    config = tiny.CONFIGS["llama"]()
    config.tie_word_embeddings = False
    made, ids = tiny.model(config=config), tiny.tokenizer().convert_tokens_to_ids
    for block in made.model.layers:
        block.self_attn.o_proj.weight[:] = block.mlp.down_proj.weight[:] = 0
    embedding, head = made.get_input_embeddings().weight, made.get_output_embeddings().weight
    embedding[:] = head[:] = 0
    embedding[:, 2:], made.model.norm.weight[:] = 0.2, 1
    for word in WORDS:
        embedding[ids(word), :2] = torch.tensor([1.0 if one == "on" else -1.0 for one in state_after(word).values()])
    head[ids("w20"), 0], head[ids("w21"), 0] = 1, -1
    return tiny.save(tmp_path_factory.mktemp("world"), made)


def lines(changed="lamp"):
    """The valid next word follows the `changed` variable."""
    draw = random.Random(0)
    for _ in range(100):
        steps = draw.choices(WORDS, k=6)
        state = {name: [state_after(word)[name] for word in steps] for name in ("lamp", "fan")}
        to = OTHER[state[changed][3]]
        yield {
            "steps": steps,
            "state": state,
            "next": [[FOLLOWS[label]] for label in state[changed]],
            "changes": [{"after": 4, "variable": changed, "to": to, "next": [FOLLOWS[to]]}],
        }


def write(folder, model, rows, **keys):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    world = {"sequences": {"path": "rows.jsonl", "near_copies": "keep"}, "layers": [1], **keys}
    return probed.write(folder, model, None, data=None, probe=None, world=world)


def criteria_of(verdict):
    return {one.name: one.state for one in verdict.criteria}


def test_predictions_follow_a_state_that_the_model_uses(tmp_path, planted_world, home):
    verdict = probed.built(write(tmp_path, planted_world, lines(), least_valid=0.7), home, "world_verdict").result
    found, edit = criteria_of(verdict), verdict.headline.edit
    assert verdict.headline.accuracy.value == verdict.headline.valid.value == 1
    assert (edit.unedited.changed.value, edit.edited.changed.value, edit.edited.true.value) == (2, 0, 2)
    assert edit.other_variable.changed.value == 2
    assert {found[name] for name in OF_USE} == {"passed"}


def test_a_state_that_is_read_but_not_used_fails_the_edit(tmp_path, planted_world, home):
    path = write(tmp_path, planted_world, lines("fan"), least_valid=0.7)
    verdict = probed.built(path, home, "world_verdict").result
    assert verdict.headline.accuracy.value == 1
    assert {criteria_of(verdict)[name] for name in OF_USE} == {"failed"}


def test_the_edit_is_not_left_out_because_its_changes_lie_beyond_the_steps_that_are_read(tmp_path, planted_world, home):
    splits = ["train", "heldout", "select", "select"]
    rows = [row | {"split": splits[index % 4]} for index, row in enumerate(lines())]
    rows[3:] = [row | {"changes": []} for row in rows[3:]]
    with pytest.raises(BadInput, match="none in the 17 sequences that were read"):
        probed.built(write(tmp_path, planted_world, rows, most_steps=100), home, "world_edit")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"layers": [9]}, "the model's last layer is"),
        ({"layers": [tiny.DEPTH]}, "needs a layer before the model's last"),
        ({"labels": "board"}, "lacks the labelling 'board'"),
        ({"unscored": "on"}, "needs two labels to score"),
        ({"unscored": "emtpy"}, "the labels are off, on"),
        ({"unscored": 0}, "`world.unscored` has 0, and"),
        ({"training": {"steps": 5}}, "is for a model with no weights"),
    ],
)
def test_check_refuses_settings_that_cannot_work(tmp_path, planted_world, home, keys, cause):
    with pytest.raises(BadInput, match=cause):
        check_study(write(tmp_path, planted_world, lines(), **keys), home)


def test_weights_are_never_passed_over_as_untrained(planted_world):
    with pytest.raises(BadInput, match="For a model that is trained already"):
        locate(ModelSpec(id=str(planted_world), untrained=True))


def test_othello_trains_a_model_on_no_judged_game_and_passes_audits_and_nights(tmp_path, browser):
    games = {"size": 4, "games": 80, "training_games": 3000}
    world = {"othello": games, "labels": "mine_or_theirs", "rivals": "black_or_white", "unscored": "empty"}
    world |= {"layers": [2], "strengths": 0.5, "most_changes": 10, "training": {"steps": 4, "batch": 8}}
    model = {"id": str(BUNDLED_DATA / "othello_model"), "untrained": True, "dtype": "float32"}
    (tmp_path / "small.yaml").write_text(yaml.safe_dump({"model": model, "world": world}))
    result = result_of("run", tmp_path / "small.yaml")
    assert result["verdict"] == "not_supported"
    assert "The best of 19 random directions" in Path(result["report"]).read_text()

    trained = Path(result["world"]["trained_model"])
    assert transformers.AutoModelForCausalLM.from_pretrained(trained).config.n_layer == 4
    losses = pl.read_parquet(trained / "curve.parquet")["loss"]
    assert losses[-1] < losses[0] - 0.5
    (trained_on,) = (set(pl.read_parquet(path)["reply"]) for path in trained.parents[1].glob("training_games/*/rows.*"))
    labelled = labelled_games(4, 80, 0, ("mine_or_theirs", "black_or_white")).frame
    assert set(labelled.filter(pl.col("reply").is_in(trained_on))["split"]) == {"train"}  # So small a board repeats.

    audit = result_of("audit", result["study"], "--replay")
    assert audit["passed"]
    assert audit["heldout_reached_a_fit_or_choice"] is False
    (night,) = result_of("nightly", result["study"])["nights"]
    assert night["passed"]
    assert night["tracked"]["The probe's accuracy"] == result["world"]["accuracy"]
    assert "80 random games of Othello" in reports.first_page(browser, result["report"])["origin"]
