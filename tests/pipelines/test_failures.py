"""What Dagster shows of a failed run, and of a study that cannot be read."""

import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import dagster as dg
import planted
import pytest
from commands import started
from servers import answers, free_port, wait_for

from trimtab.pipelines import definitions
from trimtab.pipelines.instance import dagster_home, open_instance
from trimtab.pipelines.jobs import job_of
from trimtab.resources.home import Home
from trimtab.resources.run_resources import RunResources

MARKUP = "<b>a **b**"
CAUSES = {
    "bad_data": "so the run stopped. contrast_set breaks its contract:\n  Expected that no text",
    "no_model": f"The model './{MARKUP}' is not a folder",
    "bad_settings": "unknown key `steer.kl_budgte`",
}


@pytest.fixture(scope="module")
def failed(tmp_path_factory, weights):
    """A home with a failed run of each study in CAUSES. Each run goes as far as the train split."""
    folder, home = tmp_path_factory.mktemp("failing"), Home(tmp_path_factory.mktemp("failed"))
    lines = planted.rows(60)
    lines[0]["positive"] = ""
    studies = {
        "bad_data": (weights, lines, []),
        "no_model": (f"./{MARKUP}", None, []),
        "bad_settings": (weights, None, ["steer.kl_budgte=1"]),
    }
    runs = {}
    with open_instance(home) as instance:
        for name, (model, rows, settings) in studies.items():
            path = planted.write_study(folder / name, model, rows, name=name)
            job = job_of("run", name, str(path), RunResources.at(home))
            selection = [dg.AssetKey([name, asset]) for asset in ("model", "contrast_set", "train_split")]
            config = {"resources": {"trimtab": {"config": {"settings": settings}}}}
            runs[name] = job.execute_in_process(config, instance, raise_on_error=False, asset_selection=selection)
    return SimpleNamespace(home=home, folder=folder, runs=runs)


@pytest.mark.parametrize("study", CAUSES)
def test_a_failed_run_ends_with_its_cause_and_no_stack_trace(failed, study):
    error = failed.runs[study].get_run_failure_event().job_failure_data.first_step_failure_event.step_failure_data.error
    assert CAUSES[study] in error.message
    assert error.to_string() == error.message
    assert "dagster" not in error.message


def test_a_failed_check_is_recorded_and_blocks_what_follows(failed):
    run = failed.runs["bad_data"]
    (check,) = (check for check in run.get_asset_check_evaluations() if not check.passed)
    assert (check.check_name, check.blocking) == ("contrast_is_sound", True)
    made = {event.asset_key.path[-1] for event in run.get_asset_materialization_events()}
    assert made == {"model", "contrast_set"}


def test_an_unreadable_study_is_named_after_its_file(tmp_path, home, monkeypatch):
    monkeypatch.setattr(definitions, "bundled_studies", list)
    elsewhere = planted.write_study(tmp_path / "elsewhere", "gpt2", name="twin")
    home.register(home.names.load(elsewhere))
    (tmp_path / "studies").mkdir()
    names = ["twin.yaml", f"é {MARKUP}.yaml", os.fsdecode(b"latin\xe9\x1b.yml")]
    for path in (elsewhere, *(tmp_path / "studies" / name for name in names)):
        path.write_text("model: [")
    found = definitions.build_definitions(home, tmp_path / "studies")
    dg.Definitions.validate_loadable(found)
    specs = {spec.key.path[1]: spec for spec in found.resolve_all_asset_specs() if spec.key.path[0] == "unreadable"}
    assert set(specs) == {"twin.yaml", "twin.yaml (2)", f"é {MARKUP}.yaml", "latin\ufffd\ufffd.yml"}
    assert specs["twin.yaml"].metadata["file"].value == str(elsewhere)
    assert specs["twin.yaml (2)"].metadata["file"].value == str(tmp_path / "studies/twin.yaml")
    assert all("could not be read as YAML" in spec.metadata["problem"].value for spec in specs.values())


@pytest.mark.reproduce
def test_the_ui_opens_on_the_cause_and_shows_it_as_text(failed, browser):
    unreadable = f'"é" #1? 100% \\ {MARKUP}.yaml'
    (failed.folder / "studies").mkdir()
    (failed.folder / "studies" / unreadable).write_text("model: [")
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    server = (Path(sys.executable).with_name("dagster-webserver"), "-m", definitions.__name__, "-p", port)
    environment = {"DAGSTER_HOME": str(dagster_home(failed.home))}
    with started(*server, home=failed.home.root, environment=environment, cwd=failed.folder, stop=signal.SIGTERM):
        wait_for(lambda: answers(f"{url}/server_info"))
        page = browser.new_page(viewport={"width": 1400, "height": 850})
        page.set_default_timeout(120_000)
        for study, cause in CAUSES.items():
            page.goto(f"{url}/runs/{failed.runs[study].run_id}")
            page.get_by_text("RUN_FAILURE").wait_for()
            last_row = page.get_by_text(f'Execution of run for "run_{study}" failed').locator("..")
            assert cause in last_row.inner_text()
            wait_for(lambda row=last_row: 0 < row.bounding_box()["y"] < 800)
            assert "Stack Trace" not in page.inner_text("body")
            assert "blocking asset check" not in page.inner_text("body")
        page.goto(f"{url}/assets/unreadable")
        page.get_by_role("link", name=unreadable.replace("%", "\N{FULLWIDTH PERCENT SIGN}")).click()
        page.get_by_text("could not be read as YAML").first.wait_for()
