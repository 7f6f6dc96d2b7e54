"""`trimtab ui` for real: Dagster's web server and daemon, MLflow's server, and Chromium."""

import re
import shutil
import signal
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import dagster as dg
import planted
import pytest
import tiny
import yaml
from commands import TRIMTAB, started
from servers import answers, free_port, mock, wait_for

from trimtab.pipelines.instance import open_instance
from trimtab.pipelines.running import run_study
from trimtab.resources.home import Home


@contextmanager
def serving(folder, root):
    port, mlflow = free_port(), free_port()
    command = (TRIMTAB, "ui", "--port", port, "--mlflow-port", mlflow)
    with started(*command, home=root, cwd=folder, stop=signal.SIGTERM), open_instance(Home(root)) as instance:
        wait_for(lambda: answers(f"http://127.0.0.1:{port}/server_info"))
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}", instance=instance)


@pytest.fixture
def served(tmp_path, weights, home):
    run_study(planted.write_study(tmp_path / "steady", weights, name="steady"), home)
    planted.write_study(tmp_path / "studies", weights, planted.rows(seed=3), name="fresh")
    with serving(tmp_path, home.root) as server:
        yield server


@pytest.fixture(scope="module")
def watching(tmp_path_factory, weights):
    folder, root = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("served")
    changing = shutil.copytree(weights, folder / "weights")
    for name, model in (("steady", weights), ("changing", changing)):
        run_study(planted.write_study(folder / name, model, name=name), Home(root))
    tiny.save(changing, planted.model(["w1", "w2"]))
    with mock(lambda _: (200, {}, {})) as (webhook, calls):
        tonight = f"{datetime.now(UTC) + timedelta(seconds=130):%H:%M}"  # At least 70 s off, for the daemon to start.
        (root / "trimtab.yaml").write_text(
            yaml.safe_dump({"nightly": {"at": tonight, "webhook": webhook}, "watch": True})
        )
        with serving(folder, root) as server:
            yield SimpleNamespace(instance=server.instance, calls=calls, data=folder / "steady/pairs.csv")


def finished_runs(served, **filters):
    return [run for run in served.instance.get_runs(dg.RunsFilter(**filters)) if run.is_finished]


def latest(served, *key):
    event = served.instance.get_latest_materialization_event(dg.AssetKey(key))
    return event and event.asset_materialization.metadata


@pytest.mark.not_simulated
def test_a_study_is_materialized_in_the_ui_beside_the_command_lines_runs(served, browser, tmp_path):
    page = browser.new_page(viewport={"width": 1600, "height": 1000})
    page.set_default_timeout(120_000)
    page.goto(f"{served.url}/locations/trimtab.pipelines.definitions/jobs/run_fresh")
    page.get_by_role("button", name="Materialize all").click(modifiers=["Shift"])  # This opens the Launchpad.
    launchpad = page.get_by_role("dialog")
    launchpad.locator(".CodeMirror-line", has_text="settings").click()
    page.keyboard.press("End")
    page.keyboard.insert_text("\n      kl_budget: 0.2")
    page.keyboard.press("Home")
    launchpad.get_by_text("Sets `steer.kl_budget`").wait_for()
    page.screenshot(path=tmp_path / "launchpad.png")
    launchpad.get_by_role("button", name="Materialize").click()
    (run,) = wait_for(lambda: finished_runs(served, job_name="run_fresh"), 300)
    assert run.is_success
    assert run.run_config["resources"]["trimtab"]["config"]["kl_budget"] == 0.2
    report = Path(latest(served, "fresh", "report")["report"].value).read_text()
    assert "--set steer.kl_budget=0.2" in report
    assert "the limit of 0.30" in report  # One and a half times the budget.
    checks = served.instance.all_logs(run.run_id, dg.DagsterEventType.ASSET_CHECK_EVALUATION)
    assert [check.dagster_event.event_specific_data.passed for check in checks] == [True] * 9
    page.reload()
    page.get_by_text("contrast_set").first.wait_for()
    page.screenshot(path=tmp_path / "lineage.png")
    page.goto(f"{served.url}/runs")
    for job in ("run_fresh", "run_steady"):
        page.get_by_text(job).first.wait_for()
    page.screenshot(path=tmp_path / "runs.png")
    page.goto(latest(served, "fresh", "report")["mlflow"].value)
    link = page.get_by_role("link", name=re.compile("asset in Dagster"))
    assert link.get_attribute("href") == f"{served.url}/assets/fresh/report"
    page.screenshot(path=tmp_path / "mlflow.png")


@pytest.mark.reproduce
def test_the_daemons_tick_fails_the_changed_study_and_passes_the_other(watching):
    for name, passed in (("changing", False), ("steady", True)):
        (run,) = wait_for(lambda name=name: finished_runs(watching, job_name=f"nightly_{name}"), 400)
        assert run.tags["dagster/schedule_name"] == f"nightly_{name}"
        assert run.is_success is passed
        events = watching.instance.all_logs(run.run_id, dg.DagsterEventType.ASSET_CHECK_EVALUATION)
        checks = {one.check_name: one.passed for one in (event.dagster_event.event_specific_data for event in events)}
        assert (checks["edit_still_holds"], checks["effect_holds"], checks["no_leak"]) == (passed, passed, True)
    (call,) = watching.calls
    assert (call["body"]["study"], call["body"]["changes"]) == ("changing", ["the model (model.safetensors)"])
    assert not watching.instance.get_runs(dg.RunsFilter(job_name="nightly_refusal"))


@pytest.mark.reproduce
def test_the_sensor_runs_the_study_whose_data_changed(watching):
    planted.write_csv(watching.data, planted.rows(seed=4))
    (run,) = wait_for(lambda: finished_runs(watching, tags={"dagster/sensor_name": "changed_studies"}), 300)
    assert (run.job_name, run.is_success) == ("run_steady", True)


@pytest.mark.not_simulated
def test_ctrl_c_stops_both_servers(tmp_path, home):
    port, mlflow = free_port(), free_port()
    addresses = (f"http://127.0.0.1:{port}/server_info", f"http://127.0.0.1:{mlflow}/health")
    command = (TRIMTAB, "ui", "--port", port, "--mlflow-port", mlflow)
    with started(*command, home=home.root, cwd=tmp_path, stop=signal.SIGTERM) as process:
        wait_for(lambda: all(map(answers, addresses)))
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=60) == 0
    wait_for(lambda: not any(map(answers, addresses)))
