import re
import shutil
from pathlib import Path

import dagster as dg
import planted
import pytest
import tiny
from commands import result_of
from servers import completion, mock

from trimtab.backends.exact.engine import Engine
from trimtab.pipelines.instance import open_instance
from trimtab.resources.registry import ModelRegistry
from trimtab.study.accepted import on_todays_inputs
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
    assert "1 of 2 nightly runs passed" in Path(failed["report"]).read_text()
    client = ModelRegistry(shared_home).client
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


def test_a_damaged_result_or_a_fault_in_the_evaluation_still_calls_the_webhook(study, monkeypatch, shared_home):
    key = Path(result_of("run", path := study())["report"]).parent.name
    report = shared_home.store.root / "report" / key / "report.html"
    with mock(lambda _: (200, {}, {})) as (url, calls):
        monkeypatch.setenv("TRIMTAB_WEBHOOK", url)
        monkeypatch.setattr(Engine, "load", lambda _: 1 / 0)
        assert "ZeroDivisionError" in night(path, 1)["summary"]
        report.write_text("gone")
        assert "missing or damaged" in night(path, 1)["summary"]
    assert len(calls) == 2


def pages_of(name, home, *results):
    """Every report that a user can reach: by a path that was printed, from `list`, and in MLflow."""
    (listed,) = (one for one in result_of("list")["studies"] if one["study"] == name)
    client = ModelRegistry(home).client
    runs = client.search_runs([client.get_experiment_by_name(name).experiment_id], "tags.kind = 'report'")
    paths = [one["report"] for one in (listed, *results)]
    paths += [run.info.artifact_uri.removeprefix("file://") + "/report.html" for run in runs]
    return [Path(path).read_text() for path in paths]


def size_of(*folders):
    return sum(path.stat().st_size for folder in folders for path in folder.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def approved(tmp_path_factory, weights):
    path = planted.write_study(tmp_path_factory.mktemp("approved"), weights, name="held_to_it")
    result = result_of("run", path)
    result_of("promote", path, "--why", "good")
    return result


@pytest.fixture
def path(approved, shared_home, weights):
    """The file of one approved study, which is put back after each test."""
    yield (path := Path(shared_home.studies()["held_to_it"]))
    planted.write_study(path.parent, weights, name=path.stem)


def test_a_failed_night_fails_its_run_names_the_file_and_shows_in_every_report(
    approved, path, shared_home, weights, tmp_path
):
    lines = planted.rows()
    lines[3]["positive"] = ""
    planted.write_csv(path.with_name("pairs.csv"), lines)
    failed = night(path, 1)
    assert failed["changes"] == ["the file pairs.csv"]
    assert failed["summary"].startswith("Changed: the file pairs.csv. It could not be evaluated.")
    with open_instance(shared_home) as instance:
        (run,) = instance.get_runs(dg.RunsFilter(job_name="nightly_held_to_it"), limit=1)
        events = instance.all_logs(run.run_id, dg.DagsterEventType.ASSET_CHECK_EVALUATION)
    assert run.status == dg.DagsterRunStatus.FAILURE
    checks = {one.check_name: one.passed for one in (event.dagster_event.event_specific_data for event in events)}
    assert not checks["edit_still_holds"]
    for page in pages_of(path.stem, shared_home, approved, failed):
        assert "<h2>Supported when it was run, but its latest nightly run failed</h2>" in page
    copy = shutil.copy(failed["report"], tmp_path)

    planted.write_study(path.parent, weights, name=path.stem)
    for page in pages_of(path.stem, shared_home, approved, night(path, 0)):
        assert "<h2>Supported</h2>" in page
    assert result_of("audit", copy)["passed"]
    Path(approved["report"]).write_text("All is well.")
    assert "report.html has changed" in result_of("audit", path, code=1)["faults"][0]
    Path(approved["report"]).unlink()


def test_an_edit_is_held_to_the_goal_measure_and_limits_that_it_was_approved_on(path, weights):
    before = night(path, 0)
    tried = {"kl_budget": 0.001, "goal": "decrease", "behaviour": {"phrases": ["w1"]}}
    planted.write_study(path.parent, weights, name=path.stem, steer=tried)
    after = night(path, 0)
    assert after["changes"] == ["the study file"]
    assert (after["effect"], after["kl"]) == (before["effect"], before["kl"])


def test_an_unchanged_night_keeps_a_small_record(path, shared_home):
    night(path, 0)
    folders = shared_home.store.root, shared_home.root / "mlflow/artifacts"
    before = size_of(*folders)
    report = Path(night(path, 0)["report"])
    assert size_of(*folders) - before < report.stat().st_size / 10


def test_a_result_is_not_promoted_once_its_files_have_changed(path, weights):
    night(path, 0)
    planted.write_study(path.parent, weights, planted.rows(seed=5), name=path.stem, steer={"kl_budget": 0.2})
    error = result_of("promote", path, "--why", "stale", code=1)["error"]
    assert "Changed since its latest result: the study file, the file pairs.csv." in error


def test_an_approved_edits_failed_night_is_listed_and_shown_after_another_edit_was_chosen(approved, path, weights):
    planted.write_study(path.parent, weights, name=path.stem, steer={"layers": [3]})
    other = result_of("run", path)
    assert other["steer"]["direction"] != approved["steer"]["direction"]
    path.with_name("pairs.csv").unlink()
    night(path, 1)
    (listed,) = (one for one in result_of("list")["studies"] if one["study"] == path.stem)
    assert (listed["approved"], listed["night_passed"]) == (approved["steer"]["direction"], False)
    assert "failed its latest nightly check" in Path(other["report"]).read_text()


def test_a_failed_night_blocks_its_own_result_and_not_a_new_one_of_the_same_edit(study, weights):
    lines = [line | {"split": ("train", "select", "heldout")[i % 3]} for i, line in enumerate(planted.rows())]
    approved = result_of("run", path := study(lines[:300]))
    result_of("promote", path, "--why", "good")
    Path(approved["report"]).with_name("replies.csv").write_text("Saved from a spreadsheet.")
    assert night(path, 0)["passed"]  # The evidence is apart from the copy that was overwritten.
    path.with_name("pairs.csv").unlink()
    night(path, 1)
    more_held_out = lines[:300] + [line | {"split": "heldout"} for line in lines[300:]]
    again = result_of("run", study(more_held_out))
    assert again["steer"]["strength"] == approved["steer"]["strength"]
    assert "<h2>Supported</h2>" in Path(again["report"]).read_text()
    assert '<h2 id="nights">' not in Path(again["report"]).read_text()
    assert result_of("promote", path, "--why", "on more rows")["direction"] == approved["steer"]["direction"]


def test_a_night_follows_a_classifier_that_has_moved_and_no_other_change_of_measure(tmp_path, weights):
    def steering(**classifier):
        return load_study(planted.write_study(tmp_path, weights, steer={"behaviour": classifier})).study

    for name in ("first", "second"):
        (tmp_path / name).mkdir()
    accepted, today = steering(classifier="first", label="sad"), steering(classifier="second", label="glad")
    assert on_todays_inputs(accepted, today).steer.behaviour == accepted.steer.behaviour
    (tmp_path / "first").rmdir()
    followed = on_todays_inputs(accepted, today).steer.behaviour
    assert (followed.classifier, followed.label) == (str(tmp_path / "second"), "sad")
