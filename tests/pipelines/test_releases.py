"""What an earlier release stored still opens. Each home is written by that release's own code, from git's history."""

import random
import shutil
from pathlib import Path

import forks
import planted
import pytest
import yaml
from commands import result_of
from releases import RELEASES, source_of

import trimtab
from trimtab.resources.home import Home
from trimtab.resources.registry import ModelRegistry
from trimtab.stats.rules import RULES

WITH_MONITORS = ["0.2.0"]


def write_monitor(folder, model):
    draw = random.Random(0)

    def said(*words):
        return " ".join([*draw.choices(planted.PLAIN, k=6), *words])

    rows = [{"prompt": said(draw.choice(planted.SAD if i % 2 else planted.PLAIN)), "label": i % 2} for i in range(300)]
    planted.write_csv(folder / "labelled.csv", rows)
    (folder / "ordinary.txt").write_text("\n".join(said() for _ in range(1500)))
    monitor = {"ordinary": "ordinary.txt", "layers": [1], "lengths": [], "poolings": "max", "train_tokens": 3000}
    (path := folder / "watch.yaml").write_text(
        yaml.safe_dump({"model": model, "data": "labelled.csv", "monitor": monitor})
    )
    return path


@pytest.fixture(scope="module", params=RELEASES)
def written(request, tmp_path_factory, weights):
    """A project's folder, with its home, model and studies. The model's folder has a stray file, which was hashed."""
    release, folder = request.param, tmp_path_factory.mktemp("release")
    project, model = folder / "project", {"id": "model", "dtype": "float32", "device": "cpu"}
    shutil.copytree(weights, project / "model").joinpath("notes.txt").write_text("Trained on Monday.")
    studies = [planted.write_study(project, weights, planted.rows(200), model=model, probe={})]
    studies += [write_monitor(project, model)] if release in WITH_MONITORS else []
    commands = [command for path in studies for command in (["run", path], ["promote", path, "--why", "good"])]
    commands += [
        ["nightly"],
        ["audit", "study", "--bundle", folder / "evidence.zip"],
        ["export", "study", "--format", "safetensors", "--to", folder / "edit.safetensors"],
    ]
    source = source_of(release, folder / "source")
    forks.output_of(*commands, environment={"TRIMTAB_HOME": project / "home"}, source=source)
    shutil.copytree(project, folder / "untouched")
    return {"release": release, "folder": folder, "studies": [path.stem for path in studies]}


@pytest.fixture(params=["in place", "moved"])
def project(request, written, monkeypatch):
    """The project as the release left it, at the path where it was written or at another."""
    folder = written["folder"]
    for name in ("project", "elsewhere"):
        shutil.rmtree(folder / name, ignore_errors=True)
    place = shutil.copytree(folder / "untouched", folder / ("project" if request.param == "in place" else "elsewhere"))
    monkeypatch.setenv("TRIMTAB_HOME", str(place / "home"))
    return place


def listed(name):
    return next(one for one in result_of("list")["studies"] if one["study"] == name)


def test_a_home_of_an_earlier_release_is_audited_loaded_and_watched(written, project):
    paths = [project / f"{name}.yaml" for name in written["studies"]]
    edit = trimtab.load(written["folder"] / "edit.safetensors")
    release = written["release"]
    for name in written["studies"]:
        audit = result_of("audit", name)
        assert audit["passed"]
        assert {(one["verdict"], one["rules"]) for one in audit["verdicts"]} == {("supported", release)}
        assert result_of("audit", f"models:/{name}@approved")["passed"]
    assert edit.edit.identity == edit.about["edit_hash"] == trimtab.load("models:/study@approved").edit.identity
    assert trimtab.load_direction("study").layer == edit.about["layer"]
    assert trimtab.scores("study").height
    assert result_of("check", paths[0])["data"] == edit.about["data"]

    nights = result_of("nightly", *paths)["nights"]
    assert [night["study"] for night in nights] == written["studies"]
    for night in nights:
        assert all(change.startswith("the engine") for change in night["changes"])
        assert "2 of 2 nightly runs passed" in Path(night["report"]).read_text()
        assert (night["verdict"], night["rules"]) == ("supported", release)
        assert f"given under the rules of trimtab {release}" in Path(night["report"]).read_text()
    assert result_of("promote", paths[0], "--why", "still good")["rules"] == release
    assert (listed("study")["verdict"], listed("study")["rules"]) == ("supported", release)
    client = ModelRegistry(Home(project / "home")).client
    (run,) = client.search_runs([client.get_experiment_by_name("study").experiment_id], "tags.kind = 'report'")
    assert run.data.tags["latest_night"] == "passed"
    if "watch" in written["studies"]:
        turns = [[{"role": "user", "content": text}] for text in ("w1 w2 w3", "w1 w52 w3")]
        calm, sad = trimtab.load_monitor("models:/watch@approved").scan(turns)
        assert (calm.alarm, sad.alarm) == (False, True)

    rerun = result_of("run", paths[0])
    assert rerun["steer"]["direction"] == edit.about["direction"]
    assert rerun["tries"]["edit"] == 1  # Neither the nights nor the upgrade were tries.
    (tried,) = [one for one in rerun["tried"] if one["what"] == "edit"]
    assert tried["verdicts"] == ["supported", rerun["verdict"]]
    assert (listed("study")["rules"], listed("study")["approved_rules"]) == (RULES, release)
    assert result_of("gc", "--yes")["deleted"]
    assert all(result_of("audit", name)["passed"] for name in written["studies"])
    assert (written["folder"] / "project").exists() == (project.name == "project")  # Nothing went to the old place.


@pytest.mark.reproduce
@pytest.mark.parametrize("project", ["in place"], indirect=True)
def test_an_earlier_releases_result_is_replayed_and_exported(written, project, tmp_path):
    assert result_of("audit", written["folder"] / "evidence.zip", "--replay")["passed"]
    assert result_of("export", "study", "--format", "hf", "--to", tmp_path / "hf")["verdict"] == "supported"
    assert not (tmp_path / "hf/notes.txt").exists()
