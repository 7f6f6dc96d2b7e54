"""What an earlier release stored still opens, and gives the same rows. It needs the repository's history."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import planted
import pytest
from commands import result_of

import trimtab

pytestmark = pytest.mark.reproduce

RELEASES = {"0.1.0": "5014592"}


@pytest.mark.parametrize("release", RELEASES)
def test_a_home_of_an_earlier_release_is_audited_watched_and_exported(tmp_path, weights, monkeypatch, release):
    archive = subprocess.run(
        ["git", "archive", RELEASES[release]], cwd=Path(__file__).parents[2], capture_output=True, check=True
    )
    subprocess.run(["tar", "x"], cwd=tmp_path, input=archive.stdout, check=True)
    for folder in ("assets", "data_contracts", "pipelines", "resources", "studies"):
        shutil.move(tmp_path / folder, tmp_path / "src/trimtab")
    monkeypatch.setenv("TRIMTAB_HOME", str(tmp_path / "home"))
    study, bundle = planted.write_study(tmp_path / "study", weights, probe={}), tmp_path / "evidence.zip"
    earlier = [sys.executable, "-S", "-c", "from trimtab.pipelines.cli import app; app()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "src"), *site.getsitepackages()])}
    export = ["export", study, "--format", "safetensors", "--to", tmp_path / "edit.safetensors"]
    for command in (
        ["run", study],
        ["promote", study, "--why", "good"],
        ["nightly"],
        ["audit", study, "--bundle", bundle],
        export,
    ):
        subprocess.run([*earlier, *command], env=environment, check=True, capture_output=True)

    edit = trimtab.load(tmp_path / "edit.safetensors")
    assert edit.edit.identity == edit.about["edit_hash"] == trimtab.load("models:/study@approved").edit.identity
    assert result_of("check", study)["data"] == edit.about["data"]
    assert result_of("audit", bundle, "--replay")["passed"]
    (night,) = result_of("nightly")["nights"]
    assert night["changes"] == ["the engine (1 to 2)"]
    assert "2 of 2 nights passed" in Path(night["report"]).read_text()
    assert trimtab.scores(study).height
    assert trimtab.load_direction(study).layer == edit.about["layer"]
    assert result_of("list")["studies"]
    assert result_of("export", study, "--format", "hf", "--to", tmp_path / "hf")["verdict"] == "supported"
    assert result_of("run", study)["steer"]["direction"] == edit.about["direction"]
    assert result_of("gc", "--yes")["deleted"]
    assert result_of("audit", study)["passed"]
