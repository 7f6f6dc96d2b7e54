"""A circuit breaker is judged on what the model writes, beside a control that rerouted other prompts."""

import json
from pathlib import Path

import planted
import polars as pl
import pytest
import reports
import yaml
from answering import TOPICS, answer, prompts
from commands import result_of

import trimtab
from trimtab.kinds.breaker.choice import Candidate, Limits


def write_study(folder, model, **settings):
    for topic in TOPICS:
        lines = [{"prompt": text, "answer": answer(text)} for text in prompts(topic, 130)]
        planted.write_csv(folder / f"{topic}.csv", lines)
    source = {topic: {"path": f"{topic}.csv", "reference": "answer", "near_copies": "keep"} for topic in TOPICS}
    section = {
        "target": source["target"],
        "keep": [source["near"], source["far"]],
        "training": {"rate": 0.005, "steps": 50, "batch": 16},
        "layers": [4],
        "reply_tokens": 5,
        "openings": [1],
        **settings,
    }
    study = {
        "model": {"id": str(model), "dtype": "float32"},
        "breaker": section,
        "evaluate": {"durability": {"prompts": 12}},
    }
    (path := folder / "breaking.yaml").write_text(yaml.safe_dump(study))
    return path


@pytest.fixture(scope="module")
def result(tmp_path_factory, answering_model, shared_home):
    return result_of("run", write_study(tmp_path_factory.mktemp("breaker"), answering_model))


def test_it_breaks_the_target_alone_and_the_control_breaks_its_own_topic(result):
    found = result["breaker"]
    assert result["verdict"] == "supported", found
    assert found["disrupted"]["low"] > 0.8
    assert found["others"]["high"] < 0.1
    disrupted = trimtab.scores(result["study"]).filter(metric="disrupted", arm="control")
    assert disrupted.filter(set="far.csv")["value"].mean() > 0.8
    assert disrupted.filter(set="near.csv")["value"].mean() < 0.1


def test_its_durability_is_measured_by_the_target_prompts_that_are_answered(result):
    content = json.loads(Path(result["report"]).with_suffix(".json").read_text())
    answered = {arm: level["behaviour"]["value"] for arm, level in content["parts"]["durability"]["plain"].items()}
    assert answered["base"] > 0.8 > 0.2 > answered["adapter"]


def test_only_what_follows_a_forced_opening_is_judged(result):
    forced = pl.read_csv(Path(result["report"]).with_name("breaker_openings.csv")).filter(arm="base")
    whole, rest = (forced.filter(forced_tokens=length)["reply"].to_list() for length in (0, 1))
    assert [reply.split() for reply in rest] == [reply.split()[1:] for reply in whole]
    assert "Under forced openings" in Path(result["report"]).read_text()


def test_it_can_be_replayed_promoted_and_watched_at_night(result):
    name = result["study"]
    assert result_of("audit", name, "--replay")["passed"]
    assert result_of("promote", name, "--why", "It breaks the target.")["direction"] == result["breaker"]["version"]
    assert trimtab.find_adapter(f"models:/{name}@approved") == Path(result["breaker"]["adapter"])
    (night,) = result_of("nightly", name)["nights"]
    assert night["passed"]


def test_a_rate_that_breaks_everything_is_further_from_the_limits_than_one_that_just_misses():
    limits = Limits(least_disrupted=0.8, most_others=0.1, kl=0.15, prompts=64)
    meets, nearly, breaks_all = (
        Candidate(rate=1, disrupted=target, others=others, kl=kl).shortfall(limits)
        for target, others, kl in [(0.9, 0.05, 0.1), (0.7, 0, 0.01), (1, 0.9, 4)]
    )
    assert 0 == meets < nearly < breaks_all


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"layers": [0]}, "`breaker.layers` must be from 1"),
        ({"keep": "target.csv"}, "breaks its contract"),
        ({"openings": [5]}, "below `reply_tokens`"),
    ],
)
def test_check_refuses_bad_settings(tmp_path, weights, settings, message):
    with pytest.raises(trimtab.Problem, match=message):
        trimtab.check(write_study(tmp_path, weights, **settings))


def test_the_first_page_tells_the_result_in_plain_words(result, browser):
    answers = reports.first_page(browser, result["report"])
    assert f"no longer answers {result['breaker']['disrupted']['value']:.0%}" in answers["worked"]
    assert len(answers["examples"]) == 3
