import json
import subprocess
import sys

import dagster as dg
import planted
import pytest
from commands import started

import trimtab
from trimtab.core.errors import BadInput
from trimtab.pipelines.definitions import build_definitions, defs
from trimtab.pipelines.running import run_study
from trimtab.resources.home import Home
from trimtab.study.loading import load_study

LOADING = """
import json, sys
from trimtab.pipelines.definitions import defs
repository = defs().get_repository_def()
repository.load_all_definitions()
heavy = [name for name in ("torch", "transformers", "mlflow", "great_expectations") if name in sys.modules]
print(json.dumps([heavy, repository.job_names, [key.path[0] for key in repository.assets_defs_by_key]]))
"""


def test_fifty_studies_load_without_torch_and_a_broken_one_spares_the_rest(tmp_path, home):
    text = planted.write_study(tmp_path / "studies", "gpt2", name="s0").read_text()
    for number in range(1, 50):
        (tmp_path / f"studies/s{number}.yaml").write_text(text)
    (tmp_path / "studies/broken.yaml").write_text("model: [")
    with started(sys.executable, "-c", LOADING, home=home.root, cwd=tmp_path, stdout=subprocess.PIPE) as loading:
        heavy, jobs, groups = json.loads(loading.communicate()[0])
    assert heavy == []
    assert {f"{kind}_s{number}" for kind in ("run", "nightly") for number in range(50)} <= set(jobs)
    assert groups.count("unreadable") == 1


def test_loading_definitions_writes_nothing_and_names_studies_as_runs_would(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIMTAB_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    first, second = (planted.write_study(tmp_path / folder, "gpt2", name="twin") for folder in ("studies", "other"))
    assert defs().resolve_job_def("run_twin")
    definitions = trimtab.definitions(first, second)
    assert not definitions.resolve_sensor_def("changed_studies").evaluate_tick(dg.build_sensor_context()).run_requests
    assert not (tmp_path / "home").exists()

    (tmp_path / "elsewhere").mkdir()
    names = [Home(tmp_path / "elsewhere").register(load_study(path)).name for path in (first, second)]
    assert [job.name for job in definitions.jobs if job.name.startswith("run_")] == [f"run_{name}" for name in names]

    def read_data(name):
        step = f"{name}__contrast_set"
        return definitions.resolve_job_def(f"run_{name}").execute_in_process(op_selection=[step], raise_on_error=False)

    home = Home.from_environment()
    assert read_data(names[1]).success
    assert home.studies() == {names[1]: str(second)}
    home.register(load_study(planted.write_study(tmp_path / "third", "gpt2", name="twin")))
    (failure,) = read_data("twin").get_step_failure_events()
    assert "Reload the definitions" in failure.step_failure_data.user_failure_data.metadata["problem"].value


@pytest.mark.parametrize(("at", "cron"), [("23:30", "30 23 * * *"), ("'02:05'", "5 2 * * *"), ("02:05", "5 2 * * *")])
def test_the_nightly_time_and_zone_come_from_the_settings(tmp_path, home, at, cron):
    (home.root / "trimtab.yaml").write_text(f"nightly:\n  at: {at}\n  timezone: Asia/Tokyo")
    schedule = build_definitions(home, tmp_path).resolve_schedule_def("nightly_refusal")
    assert (schedule.cron_schedule, schedule.execution_timezone) == (cron, "Asia/Tokyo")


@pytest.mark.parametrize("setting", ["at: 25:00", "at: 1400", "timezone: Mars/Olympus"])
def test_a_bad_time_is_refused(home, setting):
    (home.root / "trimtab.yaml").write_text(f"nightly:\n  {setting}")
    with pytest.raises(BadInput, match=r"trimtab\.yaml:\n  `nightly\."):
        _ = home.settings


@pytest.mark.parametrize(
    ("job", "config"),
    [
        ("run_refusal", {"ops": {"refusal__sweep": {"config": {"kl_budget": 0.2}}}}),
        ("run_refusal", {"ops": {"refusal__contrast_set_contrast_is_sound": {"config": {"kl_budget": 0.2}}}}),
        ("run_refusal", {"resources": {"trimtab": {"config": {"kl_budgets": 0.2}}}}),
        ("nightly_refusal", {"ops": {"refusal__nightly": {"config": {"kl_budget": 0.2}}}}),
    ],
)
def test_the_launchpad_refuses_config_that_a_run_would_ignore(job, config):
    resolved = trimtab.definitions("refusal").resolve_job_def(job)
    assert dg.validate_run_config(resolved, {})
    assert dg.validate_run_config(resolved, {"resources": {"trimtab": {"config": {"kl_budget": 0.2, "seed": 1}}}})
    with pytest.raises(dg.DagsterInvalidConfigError, match=r'unexpected config entry "kl_budgets?"'):
        dg.validate_run_config(resolved, config)


def test_the_sensor_and_the_schedule_ask_for_a_run_only_when_one_is_due(tmp_path, weights, shared_home):
    path = planted.write_study(tmp_path / "ran", weights, name="watched")
    run_study(path, shared_home)
    definitions = build_definitions(shared_home, tmp_path / "none")

    def changed():
        tick = definitions.resolve_sensor_def("changed_studies").evaluate_tick(dg.build_sensor_context())
        return [request.job_name for request in tick.run_requests]

    def due(study):
        return definitions.resolve_schedule_def(f"nightly_{study}").evaluate_tick(dg.build_schedule_context())

    assert due("watched").run_requests
    assert not due("refusal").run_requests
    assert "run_watched" not in changed()
    planted.write_csv(path.with_name("pairs.csv"), planted.rows(seed=4))
    assert "run_watched" in changed()
