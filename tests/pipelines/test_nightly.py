import re
import shutil
from pathlib import Path

import planted
import pytest
import tiny
from commands import result_of
from servers import completion, mock

from trimtab.engine.engine import Engine
from trimtab.pipelines.definitions import build_definitions
from trimtab.resources.registry import Registry
from trimtab.study.loading import load_study


@pytest.fixture
def study(tmp_path, weights):
    """Each has a model of its own to change."""
    name = re.sub(r"\W", "", tmp_path.name)
    return lambda lines=None, **keys: planted.write_study(
        tmp_path, shutil.copytree(weights, tmp_path / "m", dirs_exist_ok=True), lines, name=name, **keys
    )


def night(path, code):
    return result_of("nightly", path, code=code)["nights"][0]


def test_a_changed_model_fails_flags_and_calls_and_nothing_is_chosen_anew(study, shared_home, monkeypatch, weights):
    result_of("run", path := study())
    result_of("promote", path, "--why", "good")
    quiet = night(path, 0)
    assert quiet["summary"] == "No input changed. The edit holds."
    assert 0 < quiet["forward_tokens"] < 200  # The canaries alone.
    choices = set(shared_home.store.root.glob("choice/*"))

    tiny.save(path.with_name("m"), planted.model(["w1", "w2"]))
    with mock(lambda _: (200, {}, {})) as (url, calls):
        monkeypatch.setenv("TRIMTAB_WEBHOOK", url)
        failed = night(path, 1)
    assert failed["changes"] == ["the model (model.safetensors)"]
    assert failed["failures"][0].startswith("The effect went from")
    assert [call["body"]["changes"] for call in calls] == [failed["changes"]]
    assert set(shared_home.store.root.glob("choice/*")) == choices
    assert "1 of 2 nights passed" in Path(failed["report"]).read_text()
    client = Registry(shared_home).client
    assert "the model" in client.get_model_version_by_alias(path.stem, "approved").tags["flagged"]
    assert "latest night failed" in result_of("promote", path, "--why", "again", code=1)["error"]

    shutil.copytree(weights, path.with_name("m"), dirs_exist_ok=True)
    assert night(path, 0)["passed"]
    assert "flagged" not in client.get_model_version_by_alias(path.stem, "approved").tags
    experiment = client.get_experiment_by_name(path.stem).experiment_id
    assert [r.data.metrics["passed"] for r in client.search_runs([experiment], "tags.kind = 'nightly'")] == [1, 0, 1]
    assert result_of("audit", path)["passed"]


def test_new_rows_are_evaluated_but_training_rows_cannot_become_held_out(study):
    lines = [line | {"split": ("train", "select", "heldout")[i % 3]} for i, line in enumerate(planted.rows())]
    result_of("run", study(lines[:300]))
    assert night(study(lines), 0)["changes"] == ["the held-out rows"]
    lines[0]["split"] = "heldout"
    assert "were used to fit or choose" in night(study(lines), 1)["summary"]


def test_the_canaries_catch_drift_in_the_model_and_in_the_judge(study, monkeypatch):
    sad = ["w5"]
    with mock(
        lambda body: completion("Yes" if any(f"{word}3" in str(body).split("<reply>")[1] for word in sad) else "No")
    ) as (url, _):
        result_of("run", path := study(steer={"judge": {"rubric": "Sad?", "endpoint": {"url": url, "model": "m"}}}))
        sad.clear()
        unembed = Engine.unembed
        monkeypatch.setattr(Engine, "unembed", lambda *arguments: 1.01 * unembed(*arguments))
        model, judge = night(path, 1)["failures"]
    assert "libraries or the hardware have drifted" in model
    assert "judge or classifier answers differently" in judge


def test_a_study_that_cannot_be_evaluated_fails_aloud_and_stops_no_other(study, weights, tmp_path):
    result_of("run", broken := study())
    result_of("run", sound := planted.write_study(tmp_path, weights, name="sound"))
    broken.write_text("model: [")
    first, second = result_of("nightly", broken, sound, code=1)["nights"]
    assert "could not be read as YAML" in first["summary"]
    assert second["passed"]


def test_a_damaged_result_or_a_fault_in_the_evaluation_still_calls_the_webhook(study, monkeypatch):
    report = Path(result_of("run", path := study())["report"])
    with mock(lambda _: (200, {}, {})) as (url, calls):
        monkeypatch.setenv("TRIMTAB_WEBHOOK", url)
        monkeypatch.setattr(Engine, "load", lambda _: 1 / 0)
        assert "ZeroDivisionError" in night(path, 1)["summary"]
        report.write_text("gone")
        assert "missing or damaged" in night(path, 1)["summary"]
    assert len(calls) == 2


def test_an_approved_edit_keeps_its_name_and_its_nights_when_its_file_is_gone(study, shared_home, tmp_path):
    result_of("run", path := study())
    result_of("promote", path, "--why", "good")
    (tmp_path / "elsewhere").mkdir()
    moved = path.rename(tmp_path / "elsewhere" / path.name)
    assert shared_home.named(load_study(moved)).name != path.stem
    assert build_definitions(shared_home, tmp_path / "none").resolve_schedule_def(f"nightly_{path.stem}")
    assert "There is no study file" in night(path.stem, 1)["summary"]
