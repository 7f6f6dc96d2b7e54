"""`init`, `check` and `run` say beforehand when a study has too few held-out groups to be supported."""

import commands
import planted
import pytest
import yaml
from commands import result_of

from trimtab.data.examples import cases_of, take
from trimtab.data.rows import read_contrast
from trimtab.pipelines.checking import check_study
from trimtab.study.loading import load_study

pytestmark = pytest.mark.usefixtures("shared_home")

LETTERS = {"positive": "(A)", "negative": "(B)"}


def needs(result):
    return {need["criterion"]: need for need in result["groups_needed"]}


def init(folder, weights, lines):
    data = planted.write_csv(folder / "pairs.csv", lines)
    return result_of("init", data, "--to", folder / "s.yaml", "--model", weights), load_study(folder / "s.yaml").study


def test_init_holds_out_enough_of_110_pairs(tmp_path, weights):
    result, study = init(tmp_path, weights, planted.rows(110))
    rows = read_contrast(study.data, study.data.shares).frame
    assert result["shares"] == study.data.shares.model_dump()
    assert needs(result)["Coherence"]["has"] == len(cases_of(take(rows, "heldout", balance=False))) >= 36
    assert (result["best_verdict"], result["warnings"]) == ("supported", [])
    assert result["groups"]["train"] >= 25
    assert result["groups"]["select"] >= 10


@pytest.mark.parametrize(("count", "best"), [(400, "supported"), (40, "inconclusive")])
def test_init_writes_no_shares_where_none_are_needed_or_none_would_do(tmp_path, weights, count, best):
    result, study = init(tmp_path, weights, planted.rows(count))
    assert (study.data.shares, result["best_verdict"]) == (None, best)
    assert any("more rows to `data`" in warning for warning in result["warnings"]) == (best == "inconclusive")


def test_only_the_prompts_that_are_used_count_and_each_remedy_works(tmp_path, weights):
    labelled = [{"prompt": row["prompt"], "label": int(i % 3 > 0)} for i, row in enumerate(planted.rows(300))]
    planted.write_csv(tmp_path / "near.csv", [{"prompt": row["prompt"]} for row in planted.rows(30, seed=7)])
    evaluate = {"prose": None, "regressions": {"near": {"path": "near.csv", "tolerance": 0.1}}}
    path = planted.write_study(tmp_path, weights, labelled, evaluate=evaluate)
    result = check_study(path)
    coherence, regression = needs(result)["Coherence"], needs(result)["Regression set near"]
    assert coherence["has"] < coherence["needs"] == 36 < result["groups"]["heldout"]
    assert (regression["has"], regression["needs"]) == (30, 36)
    assert "Add about 6 more rows to `evaluate.regressions.near`" in result["warnings"][1]

    shares = yaml.safe_load(coherence["remedy"].split("`")[1])
    assert needs(check_study(path, set=shares))["Coherence"]["remedy"] is None
    limited = needs(check_study(path, set={"steer.goal": "decrease", "steer.sizes.heldout_prompts": 20}))["Coherence"]
    assert limited["has"] == 20
    assert limited["remedy"].startswith("Raise `steer.sizes.heldout_prompts` from 20 to 36 or more.")


@pytest.mark.parametrize(("replies", "best"), [({}, "inconclusive"), (LETTERS, "supported")])
def test_a_regression_set_needs_groups_if_the_default_scorer_gives_a_share(tmp_path, weights, replies, best):
    planted.write_csv(tmp_path / "near.csv", [row | replies for row in planted.rows(30, seed=7)])
    lines = [row | replies for row in planted.rows()]
    evaluate = {"prose": None, "regressions": {"near": "near.csv"}}
    result = check_study(planted.write_study(tmp_path, weights, lines, steer={"behaviour": None}, evaluate=evaluate))
    assert result["best_verdict"] == best


def test_a_monitor_needs_enough_ordinary_chat_to_rule_out_its_limit(tmp_path, weights):
    labelled = [{"prompt": row["prompt"], "label": i % 2} for i, row in enumerate(planted.rows(200))]
    planted.write_csv(tmp_path / "labelled.csv", labelled)
    (tmp_path / "chat.txt").write_text("\n".join(row["prompt"] for row in planted.rows(100, seed=3)))
    study = {"model": str(weights), "data": "labelled.csv", "monitor": {"ordinary": "chat.txt", "lengths": []}}
    (path := tmp_path / "watch.yaml").write_text(yaml.safe_dump(study))
    shown = commands.trimtab("check", path).stdout
    assert "False alarms needs 146 held-out groups of `monitor.ordinary`, and has" in shown
    assert "The best possible verdict is inconclusive" in shown


def test_a_run_warns_beforehand_and_goes_on(tmp_path, weights):
    planted.write_csv(tmp_path / "few.csv", [{"text": row["prompt"]} for row in planted.rows(25, seed=9)])
    study = {"model": str(weights), "data": "few.csv", "lens": {"steps": 1}}
    (path := tmp_path / "few.yaml").write_text(yaml.safe_dump(study))
    done = commands.trimtab("run", path)
    assert (done.exit_code, "few: inconclusive" in done.stdout) == (0, True)
    assert done.stderr.count("The best possible verdict is inconclusive") == 1
    assert done.stderr.index("The best possible verdict") < done.stderr.index("Testing the lenses")
