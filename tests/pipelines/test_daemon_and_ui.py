"""`trimtab ui` for real: the overview, Dagster's web server and daemon, MLflow's server, and Chromium."""

import re
import shutil
import signal
import subprocess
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
from playwright.sync_api import expect
from servers import answers, free_port, mock, wait_for

from trimtab.pipelines.auditing import audit
from trimtab.pipelines.instance import open_instance
from trimtab.pipelines.promoting import promote
from trimtab.pipelines.running import run_nights, run_study
from trimtab.resources.home import Home
from trimtab.resources.registry import ModelRegistry


@contextmanager
def serving(folder, root):
    port, mlflow = free_port(), free_port()
    command = (TRIMTAB, "ui", "--port", port, "--mlflow-port", mlflow)
    log = folder / "ui.log"
    with (
        log.open("w") as output,
        started(*command, home=root, cwd=folder, stop=signal.SIGTERM, stdout=output, stderr=subprocess.STDOUT) as ui,
        open_instance(Home(root)) as instance,
    ):
        url, mlflow = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{mlflow}"
        wait_for(lambda: answers(f"{url}/server_info") and answers(f"{mlflow}/health"))
        overview = re.match(r"Overview: (\S+)\n", log.read_text())[1]
        yield SimpleNamespace(overview=overview, url=url, mlflow=mlflow, instance=instance, process=ui, log=log)


@pytest.fixture(scope="module")
def served(tmp_path_factory, weights):
    """A UI on other ports than the default ones, with which the study `steady` was run, approved and checked."""
    folder = tmp_path_factory.mktemp("ui")
    home = Home(tmp_path_factory.mktemp("home"))
    copy = Path(run_study(planted.write_study(folder / "steady", weights, name="steady"), home)["report"])
    promote(home, "steady", "It is good.")
    run_nights(["steady"], home)
    planted.write_study(folder / "studies", weights, planted.rows(seed=3), name="fresh")
    with serving(folder, home.root) as server:
        model = ModelRegistry(home).client.get_registered_model
        wait_for(lambda: server.url in model("steady").description)  # Its links are the last to be updated.
        yield SimpleNamespace(**vars(server), home=home, copy=copy)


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
def test_a_study_is_materialized_in_the_ui_beside_the_command_lines_runs(served, page, tmp_path):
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
    follow(page, "Open the report", served.overview).get_by_role("heading", name="fresh", level=1).wait_for()


def clicked(link, server):
    """Click a link that must lead to this server, and give the tab in which it opens."""
    assert link.evaluate("link => link.href").startswith(f"{server}/")
    if link.get_attribute("target") != "_blank":
        link.click()
        return link.page
    with link.page.context.expect_page() as opened:
        link.click()
    return opened.value


def follow(within, name, server):
    """Click the link whose name has these words, in this case."""
    return clicked(within.get_by_role("link", name=re.compile(name)).first, server)


def link_in_metadata(page, name, server):
    """Dagster shows each URL of an asset's metadata as a link in a table."""
    row = page.get_by_role("row").filter(has=page.get_by_text(name, exact=True))
    return follow(row, "^http", server)


def assert_shows_the_report(page):
    """It is a whole page, and no pane, so the links to its own sections work."""
    page.get_by_role("heading", name="steady", level=1).wait_for()
    section = page.locator("nav a[href^='#']").last
    section.click()
    expect(page.locator(section.get_attribute("href"))).to_be_in_viewport()


def assert_shows_the_studys_assets(page):
    """Only an expanded study has its assets in the graph, and only a search leaves the other studies out."""
    page.locator("foreignObject").get_by_text("contrast_set").wait_for()
    assert not page.get_by_text("refusal").count()


def assert_leads_back(page, served, asset):
    """A page of MLflow links to the report and to an asset in Dagster. It opens each in a new tab."""
    with follow(page, "Open the report", served.overview) as report:
        assert_shows_the_report(report)
    with follow(page, "asset in Dagster", served.url) as dagster:
        dagster.get_by_text("forward_tokens", exact=True).wait_for()
        assert f"/assets/steady/{asset}" in dagster.url


@pytest.fixture
def page(browser):
    context = browser.new_context(viewport={"width": 1600, "height": 1000})
    context.set_default_timeout(120_000)
    yield context.new_page()
    context.close()


@pytest.mark.not_simulated
def test_every_link_of_the_overview_works(served, page):
    page.goto(served.overview)
    study = page.locator("#steady")
    assert all(words in study.inner_text() for words in ("Supported", "It is good.", "Passed"))
    with page.expect_download() as download:
        follow(study, "replies.csv", served.overview)
    assert download.value.path().read_bytes() == served.copy.with_name("replies.csv").read_bytes()
    for name, server, shown in (
        ("All assets in Dagster", served.url, "Global asset lineage"),
        ("Runs in Dagster", served.url, "nightly_steady"),
        ("Experiments in MLflow", served.mlflow, "steady"),
    ):
        follow(page, name, server).get_by_text(shown).first.wait_for()
        page.goto(served.overview)
    in_the_report = {"Dagster", "MLflow"}  # The next test clicks these.
    addresses = {name: study.get_by_role("link", name=name).get_attribute("href") for name in in_the_report}
    assert_shows_the_report(follow(study, "Report", served.overview))
    assert addresses == {name: page.locator("nav a", has_text=name).get_attribute("href") for name in in_the_report}
    follow(page, "Overview", served.overview).get_by_role("heading", name="Studies", level=1).wait_for()


@pytest.mark.not_simulated
def test_links_that_were_stored_with_other_ports_lead_between_the_report_dagster_and_mlflow(served, page):
    page.goto(served.copy.as_uri())
    assert_shows_the_studys_assets(follow(page, "Dagster", served.url))
    page.goto(served.copy.as_uri())
    version = follow(page, "MLflow", served.mlflow)
    assert_leads_back(version, served, asset="directions")

    page.goto(f"{served.url}/assets/steady/report")
    assert_shows_the_report(link_in_metadata(page, "open_report", served.overview))
    link_in_metadata(page, "overview", served.overview).locator("#steady").wait_for()
    run = link_in_metadata(page, "mlflow", served.mlflow)
    page.close()
    assert_leads_back(run, served, asset="report")
    assert audit(served.home, "steady")["passed"]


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
def test_a_second_ui_starts_beside_the_first_with_no_warning_and_ctrl_c_stops_its_servers(served, tmp_path, home):
    with serving(tmp_path, home.root) as second:
        assert second.overview != served.overview
        addresses = (second.overview, f"{second.url}/server_info", f"{second.mlflow}/health")
        assert all(map(answers, addresses))
        servers = [line.partition(" ")[0] for line in second.log.read_text().splitlines()]
        assert servers == ["Overview:", "Dagster:", "MLflow:", "Dagster"]
        second.process.send_signal(signal.SIGINT)
        assert second.process.wait(timeout=60) == 0
    wait_for(lambda: not any(map(answers, addresses)))
    assert answers(served.overview)
