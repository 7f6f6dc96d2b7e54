"""Settings that one run gives in place of the study file's, and what a result then means."""

import json
import shlex
import shutil
from pathlib import Path

import dagster as dg
import planted
import pytest
import yaml
from commands import result_of

import trimtab
from trimtab.assets.outline import with_settings
from trimtab.core.errors import BadInput
from trimtab.pipelines.definitions import build_definitions
from trimtab.pipelines.instance import open_instance
from trimtab.resources.parameters import parameters_of
from trimtab.resources.registry import ModelRegistry
from trimtab.study.loading import load_study, study_file
from trimtab.study.overrides import as_overrides


def test_a_setting_reaches_into_a_shorthand_and_leaves_the_rest(tmp_path):
    file = load_study(planted.write_study(tmp_path, "m", model="gpt2"))
    changed = with_settings(file, ["model.dtype=float32", *as_overrides({"steer.layers": [1, 2], "seed": 3})]).study
    assert (changed.model.id, changed.model.dtype, changed.seed) == ("gpt2", "float32", 3)
    assert (changed.steer.layers, changed.steer.kl_budget) == ((1, 2), 0.1)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["steer.kl_budgt=1"], "unknown key `steer.kl_budgt`; did you mean `kl_budget`"),
        (["steer.kl_budget=much"], "`steer.kl_budget`: Input should be a valid number"),
        (["probe.layers=[1]"], "has no `probe` section"),
        (["prompts=neutral.csv"], r"would change the study's assets \(.*Make that change in study.yaml"),
        (["export=[gguf]"], "would change the study's assets"),
        (["name=other"], "holds its history"),
        (["seed"], "KEY=VALUE"),
        (["seed=["], "The value of `seed` could not be read as YAML"),
        (["steer.kl_budget.x=1"], "`kl_budget` has no keys"),
        (["model.id=a", "model=b"], "one of them would be ignored"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(tmp_path, overrides, cause):
    with pytest.raises(BadInput, match=cause):
        with_settings(load_study(planted.write_study(tmp_path, "m")), overrides)


def test_a_nightly_run_refuses_settings(shared_home):
    job = trimtab.definitions("refusal").resolve_job_def("nightly_refusal")
    result = job.execute_in_process({"resources": {"trimtab": {"config": {"kl_budget": 0.2}}}}, raise_on_error=False)
    (failure,) = result.get_step_failure_events()
    assert "would ignore this run's settings" in failure.step_failure_data.user_failure_data.metadata["problem"].value


def test_no_url_or_key_variable_becomes_a_parameter(tmp_path):
    endpoint = {"url": "http://127.0.0.1:8000/v1", "model": "a-judge", "key_env": "MY_KEY"}
    model = {"id": "m", "system": "See http://127.0.0.1/notes for more."}
    steer = {"behaviour": {"judge": {"rubric": "Is it sad?", "endpoint": endpoint}}}

    class Stored:
        study_file = study_file(tmp_path / "study.yaml", {"model": model, "data": "pairs.csv", "steer": steer})

    parameters = parameters_of(Stored)
    assert parameters["steer.behaviour.judge.endpoint.model"] == "a-judge"
    assert not any(secret in json.dumps(parameters) for secret in ("127.0.0.1", "MY_KEY", str(tmp_path)))


def test_a_result_with_settings_and_a_suite_is_stored_promoted_and_held_to_them(tmp_path, weights, shared_home):
    def write_suite(folder, longest):
        arguments = {"column": "reply", "max_value": longest}
        suite = {"expectations": [{"type": "expect_column_value_lengths_to_be_between", "kwargs": arguments}]}
        (folder / "suite.json").write_text(json.dumps(suite))

    def is_rerun():
        sensor = build_definitions(shared_home, tmp_path / "none").resolve_sensor_def("changed_studies")
        return "run_varied" in [one.job_name for one in sensor.evaluate_tick(dg.build_sensor_context()).run_requests]

    path = planted.write_study(
        tmp_path / "first", "no such model", name="varied", contracts={"contrast_set": "suite.json"}
    )
    write_suite(path.parent, 20)
    options = ["--set", "steer.kl_budget=0.2", "--set", f"model.id={weights}"]
    assert result_of("check", path, *options)["estimate"]
    result = result_of("run", path, *options)

    content = json.loads(Path(result["report"]).with_name("report.json").read_text())
    assert yaml.safe_load(content["about"]["file"])["steer"]["kl_budget"] == 0.2
    assert shlex.split(content["about"]["command"]) == ["trimtab", "run", str(path), *options]
    assert any("lengths_to_be_between" in check["rule"] for check in content["checks"])
    with open_instance(shared_home) as instance:
        (run,) = instance.get_runs(dg.RunsFilter(job_name="run_varied"))
    assert run.run_config["resources"]["trimtab"]["config"]["settings"] == options[1::2]
    client = ModelRegistry(shared_home).client
    (logged,) = client.search_runs([client.get_experiment_by_name("varied").experiment_id], "tags.kind = 'report'")
    assert (logged.data.params["steer.kl_budget"], logged.data.params["seed"]) == ("0.2", "0")
    digests = {one.dataset.name: one.dataset.digest for one in logged.inputs.dataset_inputs}
    assert digests["contrast_set"] == result["data"]["fingerprint"][:32]
    assert not is_rerun()
    result_of("promote", path, "--why", "good")

    moved = Path(shutil.move(path.parent, tmp_path / "second"), path.name)
    job = build_definitions(shared_home, moved.parent).resolve_job_def("nightly_varied")
    checks = {check.check_name: check for check in job.execute_in_process().get_asset_check_evaluations()}
    assert checks.keys() == {"edit_still_holds", "effect_holds", "no_more_damage", "no_drift", "no_leak"}
    assert all(check.passed for check in checks.values())
    assert checks["edit_still_holds"].metadata["summary"].value == "No input changed. The edit holds."

    write_suite(moved.parent, 2)
    assert is_rerun()
    assert "the file suite.json" in result_of("promote", moved, "--why", "again", code=1)["error"]
    failed = job.execute_in_process(raise_on_error=False)
    checks = {check.check_name: check for check in failed.get_asset_check_evaluations()}
    assert not checks["no_drift"].passed
    assert checks["no_drift"].severity == dg.AssetCheckSeverity.WARN
    assert "Changed: the file suite.json" in checks["edit_still_holds"].metadata["summary"].value
    assert "contrast_set breaks its contract" in checks["edit_still_holds"].metadata["summary"].value

    result_of("audit", moved, "--bundle", tmp_path / "bundle.zip")
    shutil.rmtree(moved.parent)
    assert result_of("audit", tmp_path / "bundle.zip", "--replay")["passed"]
