"""A monitor that is exported as one file, and used where there is no home."""

import csv
import json
import shutil

import numpy as np
import planted
import pytest
import served
import tiny
import yaml
from commands import result_of
from safetensors.numpy import save_file

import trimtab
from trimtab.core.edit import header_of
from trimtab.core.errors import BadInput, Problem

CONVERSATIONS = [served.asking("w3", "w1 w2", f"w4 {word} w6") for word in ("w5", planted.SAD[0])]


def export(target, to, *options, code=0):
    return result_of("export", target, "--format", "safetensors", "--to", to, *options, code=code)


def scores_of(scanner):
    return [(one.score, one.alarm) for one in scanner.scan(CONVERSATIONS)]


@pytest.fixture
def file(served_home, tmp_path):
    export("watch", tmp_path / "watch.safetensors")
    return tmp_path / "watch.safetensors"


@pytest.mark.parametrize(("study", "verdict"), [("watch", "supported"), ("watch_under_sad", "not_supported")])
def test_a_file_gives_the_studys_scores_and_verdict_with_no_home(served_home, tmp_path, monkeypatch, study, verdict):
    expected = scores_of(trimtab.load_monitor(study))
    file = tmp_path / "any name"
    assert export(study, file)["verdict"] == verdict
    assert result_of("audit", study)["passed"]
    monkeypatch.setenv("TRIMTAB_HOME", str(tmp_path / "no home"))

    scanner = trimtab.load_monitor(file)
    assert scores_of(scanner) == expected
    assert scanner.evidence.verdict == verdict
    (logs := tmp_path / "logs.jsonl").write_text("\n".join(json.dumps({"messages": one}) for one in CONVERSATIONS))
    scan = result_of("scan", file, logs, "--to", tmp_path / "out")
    with (tmp_path / "out/scores.csv").open(encoding="utf-8-sig") as lines:
        assert [float(row["score"]) for row in csv.DictReader(lines)] == pytest.approx([one for one, _ in expected])
    assert (scan["study"], scan["verdict"]) == (study, verdict)
    assert not (tmp_path / "no home").exists()


def test_a_file_takes_its_own_model_from_anywhere_and_no_other(file, tmp_path, weights):
    expected = scores_of(trimtab.load_monitor(file))
    assert '"/' not in json.dumps(header_of(file))  # It holds no absolute path.
    (tmp_path / "a/b").mkdir(parents=True)
    moved = shutil.move(file, tmp_path / "a/b")
    with pytest.raises(BadInput, match="Say where that model is now"):
        trimtab.load_monitor(moved)
    assert scores_of(trimtab.load_monitor(moved, shutil.copytree(weights, tmp_path / "copy"))) == expected
    tiny.save(tmp_path / "copy", planted.model(["w1", "w2"]))
    with pytest.raises(BadInput, match="not those of the model"):
        trimtab.load_monitor(moved, tmp_path / "copy")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda content: content[:-9], "is damaged"),
        (lambda content: b"", "is damaged"),
        (lambda content: content[:-2] + bytes([content[-2] ^ 1]) + content[-1:], "is damaged"),
        (lambda content: content.replace(b'layer\\": 2', b'layer\\": 1'), "is damaged"),
        (lambda content: content.replace(b'format\\": 1', b'format\\": 9'), "Upgrade trimtab"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(file, spoil, words):
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(Problem, match=words):
        trimtab.load_monitor(file)


def test_other_files_and_requests_are_refused(file, tmp_path):
    save_file({"heads": np.zeros(3)}, tmp_path / "foreign.safetensors")
    trimtab.load("sad").edit.save(tmp_path / "edit.safetensors")
    for name, words in (("foreign", "is not a monitor"), ("edit", "is an edit"), ("absent", "There is no file")):
        with pytest.raises(BadInput, match=words):
            trimtab.load_monitor(tmp_path / f"{name}.safetensors")
    with pytest.raises(BadInput, match="holds no judge"):
        trimtab.load_monitor(file, judge=True)
    with pytest.raises(BadInput, match="is a monitor"):
        trimtab.load(file)
    assert "exists already" in export("watch", file, code=2)["error"]
    assert "has no monitor" in export("sad", tmp_path / "new", "--monitor", code=2)["error"]
    as_gguf = result_of("export", "watch", "--format", "gguf", "--to", tmp_path / "new", code=2)
    assert "Only trimtab runs a monitor" in as_gguf["error"]


@pytest.mark.reproduce
def test_a_study_with_both_exports_its_edit_unless_asked_for_its_monitor(results, served_home, tmp_path, weights):
    monitor = yaml.safe_load((results["folder"] / "watch.yaml").read_text())["monitor"]
    monitor["ordinary"]["path"] = str(results["folder"] / "usual.csv")
    result_of("run", planted.write_study(tmp_path, weights, planted.rows(200), name="both", monitor=monitor))
    export("both", tmp_path / "default.safetensors")
    export("both", tmp_path / "asked.safetensors", "--monitor")
    assert trimtab.load(tmp_path / "default.safetensors").edit.steps
    assert scores_of(trimtab.load_monitor(tmp_path / "asked.safetensors")) == scores_of(trimtab.load_monitor("both"))
