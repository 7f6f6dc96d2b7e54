"""One study over several models. It is a probe, whose verdict tracks no figure, so that no kind can be assumed."""

import html
from pathlib import Path

import adapters
import polars as pl
import probed
import pytest
from commands import result_of, trimtab

from trimtab.display.model_tables import labels_of
from trimtab.resources.registry import ModelRegistry


@pytest.fixture(scope="module")
def study(tmp_path_factory, weights):
    lines = probed.texts(probed.OTHER, probed.USED, seed=18)
    return probed.write(tmp_path_factory.mktemp("several"), weights, lines, name="several", probe={"layers": [1]})


@pytest.fixture(scope="module")
def arguments(study, weights):
    """The study's own model, one that cannot be run, and an adapter whose name is markup."""
    (broken := study.with_name("broken")).mkdir()
    tuned = adapters.random_adapter(weights, study.with_name("<b>tuned"), scale=0.3)
    return ["run", study, "--model", weights, "--model", broken, "--model", tuned, "--set", "seed=3"]


@pytest.fixture(scope="module")
def found(arguments):
    return result_of(*arguments, code=2)


def test_a_model_that_fails_loses_no_other_result_and_each_can_be_promoted(found, shared_home):
    own, broken, tuned = found["runs"]
    assert "has no config.json" in broken["error"]
    assert (own["study"], tuned["study"]) == ("several", "several_on_b_tuned")
    assert own["data"] == tuned["data"]
    assert own["tried"][0]["draw"]["seed"] == 3
    approvals = [result_of("promote", run["study"], "--why", "good")["direction"] for run in (own, tuned)]
    assert approvals == [own["probe"]["direction"], tuned["probe"]["direction"]]
    assert shared_home.history("several").approved["direction"] == approvals[0]


def test_the_comparison_is_in_a_report_in_mlflow_and_in_the_terminal(found, arguments, shared_home):
    own, _, tuned = found["runs"]
    page = Path(found["comparison"]["report"])
    table = pl.read_csv(page.with_name("comparison.csv")).filter(figure="AUROC")
    assert table["value"].to_list() == [run["probe"]["auroc"]["value"] for run in (own, tuned)]
    text = page.read_text()
    assert all(part in text for part in ("data:image/svg+xml", html.escape("<b>tuned"), "has no config.json"))
    assert "<b>tuned" not in text
    assert result_of("audit", page)["passed"]

    shown = trimtab(*arguments).stdout
    assert "several on 3 models" in shown
    assert "broken has no result." in shown
    client, run_id = ModelRegistry(shared_home).client, found["comparison"]["mlflow"].rpartition("/")[2]
    assert run_id in shown
    curve = sorted((point.step, point.value) for point in client.get_metric_history(run_id, "probe_auroc"))
    assert curve == list(zip([0, 2], table["value"], strict=True))
    assert {file.path for file in client.list_artifacts(run_id)} == {
        f"comparison.{end}" for end in ("html", "csv", "svg")
    }


def test_one_model_takes_the_place_of_the_studys_own(found, study, monkeypatch, tmp_path):
    copy = probed.write(
        tmp_path, "absent", probed.texts(probed.OTHER, probed.USED, seed=18), name="one", probe={"layers": [1]}
    )
    monkeypatch.chdir(study.parent)  # The model's path is relative to where the command is given.
    result = result_of("run", copy, "--model", "<b>tuned", "--set", "seed=3")
    assert result["study"] == "one"
    assert result["probe"]["auroc"] == found["runs"][2]["probe"]["auroc"]
    assert "has no config.json" in result_of("check", copy, "--model", "broken", code=2)["error"]
    assert "Keep one" in result_of("run", copy, "--model", "a", "--set", "model.id=b", code=2)["error"]
    assert "no frozen edit or monitor" in result_of("retest", "one", "--model", "<b>tuned", code=2)["error"]


def test_folders_of_one_name_are_told_apart():
    models = ["/runs/a/checkpoint-5", "/runs/b/checkpoint-5", "owner/model"]
    assert labels_of([{"model": model} for model in models]) == ["a/checkpoint-5", "b/checkpoint-5", "owner/model"]
