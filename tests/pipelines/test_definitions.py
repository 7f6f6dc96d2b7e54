import json
import subprocess
import sys

import dagster as dg
import planted
import pytest
from commands import started

import trimtab
from trimtab.core.errors import BadInput
from trimtab.pipelines.definitions import build_definitions
from trimtab.pipelines.running import run_study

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
        ("run_refusal", {"resources": {"trimtab": {"config": {"kl_budget": 0.2}}}}),
        ("nightly_refusal", {"ops": {"refusal__nightly": {"config": {"kl_budget": 0.2}}}}),
    ],
)
def test_the_launchpad_refuses_config_that_a_run_would_ignore(job, config):
    resolved = trimtab.definitions("refusal").resolve_job_def(job)
    assert dg.validate_run_config(resolved, {})
    with pytest.raises(dg.DagsterInvalidConfigError, match='unexpected config entry "kl_budget"'):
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
