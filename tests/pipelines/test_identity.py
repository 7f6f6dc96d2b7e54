"""A study keeps its history when it moves, and never gets another study's."""

import io
import shutil
import zipfile
from pathlib import Path

import planted
import polars as pl
import pytest
import yaml
from commands import result_of

import trimtab
from trimtab.pipelines.definitions import build_definitions
from trimtab.study.loading import load_study


def prompts_in(bundle):
    with zipfile.ZipFile(bundle) as archive:
        tables = [pl.read_parquet(io.BytesIO(archive.read(name))) for name in archive.namelist() if ".parquet" in name]
    return {prompt for table in tables if "prompt" in table.columns for prompt in table["prompt"]}


@pytest.mark.parametrize("keys", [{}, {"name": "asked_for"}])
def test_another_study_does_not_inherit_the_name_of_one_whose_file_is_gone(tmp_path, weights, keys):
    def study(folder, seed):
        path = planted.write_study(tmp_path / folder, weights, planted.rows(120, seed), name="gone", steer=None)
        settings = {"model": str(weights), "data": "pairs.csv", "probe": {"layers": [2]}, **keys}
        path.write_text(yaml.safe_dump(settings))
        return path

    name = result_of("run", study("a", 1))["study"]
    shutil.rmtree(tmp_path / "a")
    other = study("b", 2)
    assert "has no result to audit" in result_of("audit", other, code=2)["error"]
    assert "has no result to promote" in result_of("promote", other, "--why", "not mine", code=2)["error"]
    assert result_of("check", other)["study"] != name


def test_a_bundle_holds_no_rows_of_a_study_whose_cache_it_shares(tmp_path, weights):
    """The second study has the first one's training rows, so it reuses that study's activations and directions."""
    lines = [line | {"split": ("train", "select", "heldout")[i % 3]} for i, line in enumerate(planted.rows(seed=21))]
    private = {"prompt": "w1 w1 w1 w2 w2 w2 w3 w3 w3", "positive": "w52 w53", "negative": "w4 w5", "split": "heldout"}
    result_of("run", first := planted.write_study(tmp_path / "a", weights, [*lines, private], name="private"))
    result_of("run", second := planted.write_study(tmp_path / "b", weights, lines, name="public"))
    for target, name in ((first, "first.zip"), (second, "second.zip"), ("models:/public/1", "version.zip")):
        result_of("audit", target, "--bundle", tmp_path / name)
        assert result_of("audit", tmp_path / name)["heldout_reached_a_fit_or_choice"] is False
    assert private["prompt"] in prompts_in(tmp_path / "first.zip")
    assert prompts_in(tmp_path / "second.zip") >= {line["prompt"] for line in lines}
    assert private["prompt"] not in prompts_in(tmp_path / "second.zip") | prompts_in(tmp_path / "version.zip")
    assert result_of("audit", tmp_path / "second.zip", "--replay")["passed"]


def test_an_approved_study_keeps_its_name_and_nights_wherever_its_folder_goes(tmp_path, weights, shared_home):
    shutil.copytree(weights, tmp_path / "first/model")
    path = planted.write_study(tmp_path / "first", weights, name="moving", model={"id": "model", "dtype": "float32"})
    direction = result_of("run", path)["steer"]["direction"]
    result_of("promote", path, "--why", "good")

    moved = Path(shutil.move(path.parent, tmp_path / "second"), path.name)
    assert build_definitions(shared_home, tmp_path / "none").resolve_schedule_def("nightly_moving")
    (lost,) = result_of("nightly", "moving", code=1)["nights"]
    assert "There is no study file" in lost["summary"]
    assert "trimtab relink moving NEW_PATH" in lost["summary"]
    again = result_of("run", moved)
    assert (again["study"], again["steer"]["direction"]) == ("moving", direction)
    assert result_of("nightly", "moving")["nights"][0]["summary"] == "No input changed. The edit holds."

    # Moved, renamed and edited, it cannot be told from another study, so its owner has to say.
    edited = Path(shutil.move(moved.parent, tmp_path / "third"), path.name).rename(tmp_path / "third/renamed.yaml")
    edited.write_text(edited.read_text() + "description: Moved twice\n")
    assert shared_home.register(load_study(edited)).name == "renamed"
    assert result_of("relink", "moving", edited)["file"] == str(edited)
    assert result_of("check", edited)["study"] == "moving"
    assert "renamed" not in shared_home.studies()
    assert result_of("nightly", edited)["nights"][0]["changes"] == ["the study file"]
    assert trimtab.load("models:/moving@approved").about["direction"] == direction
    assert result_of("audit", "models:/moving@approved", "--replay")["passed"]
    result_of("run", edited)
    assert result_of("check", Path(shutil.move(edited.parent, tmp_path / "fourth"), edited.name))["study"] == "moving"
    assert (
        "There is no study called" in result_of("relink", "unknown", tmp_path / "fourth" / edited.name, code=2)["error"]
    )


def test_a_label_or_phrase_that_yaml_would_take_for_a_truth_value_is_read_as_typed(tmp_path, weights):
    labels = [{"text": row["prompt"], "label": ("yes", "no")[i % 2]} for i, row in enumerate(planted.rows(100))]
    planted.write_csv(tmp_path / "labels.csv", labels)
    fingerprints = set()
    for label in ("no", "'no'"):
        text = f"model: {{id: {weights}, bos: yes}}\ndata: {{path: labels.csv, positive_label: {label}}}\nprobe: {{}}"
        (path := tmp_path / "typed.yaml").write_text(text)
        fingerprints.add(result_of("check", path)["data"]["fingerprint"])
    assert len(fingerprints) == 1
    assert load_study(path).study.model.bos is True
    path.write_text(f"model: {weights}\ndata: labels.csv\nsteer: {{behaviour: {{phrases: [No, off]}}}}")
    assert load_study(path).study.steer.behaviour.phrases == ("No", "off")
