import json
import math

import plain
import planted
import pytest
import reports
import tiny

from trimtab.core.edit import ORIGINAL
from trimtab.core.example import Prompt
from trimtab.kinds.steer.verdict import SteerVerdict
from trimtab.model.tokens import Encoder


def states(facts):
    return {gate["name"]: gate["state"] for gate in facts["gates"]}


def prompts_file(path, seed):
    return str(planted.write_csv(path, [{"prompt": "w0 w0 " + row["prompt"]} for row in planted.rows(60, seed)]))


@pytest.fixture(scope="module")
def everything(tmp_path_factory, weights, shared_home):
    """A study that asks for every measure."""
    folder, lines = tmp_path_factory.mktemp("everything"), planted.rows(30, 5)
    (folder / "prose.txt").write_text("\n".join(line["prompt"] for line in lines))
    (folder / "sad.txt").write_text("\n".join(f"w1 {line['positive']}" for line in lines))
    questions = [{"query": x["prompt"], "choices": [x["positive"], x["negative"]], "gold": 1} for x in lines]
    (folder / "exam.json").write_text(json.dumps(questions))
    triples = [
        {"target": f"w1 {x['positive']}", "topic": f"w1 {x['negative']}", "stance": f"w2 {x['positive']}"}
        for x in lines
    ]
    planted.write_csv(folder / "triples.csv", triples)
    evaluate = {
        "prose": "prose.txt",
        "on_topic": "sad.txt",
        "benchmark": "exam.json",
        "triples": "triples.csv",
        "rewordings": ["w9 {prompt} {other}"],
        "transfer": {"far": prompts_file(folder / "far.csv", 7)},
        "regressions": {
            "sadness": prompts_file(folder / "near.csv", 8),
            "apology": {"path": "near.csv", "scorer": {"phrases": ["never said"]}},
        },
    }
    path = planted.write_study(folder, weights, steer={"ask": "w52 w53"}, evaluate=evaluate)
    return planted.built(path, shared_home, "report"), lines


def test_a_regression_beyond_its_tolerance_blocks_a_real_effect(everything):
    facts = everything[0].verified("verdict").facts
    assert facts["verdict"] == "not_supported"
    assert {name for name, state in states(facts).items() if state != "passed"} == {"Regression set sadness"}
    assert states(facts)["Regression set apology"] == "passed"


def test_perplexity_and_accuracy_equal_the_plain_computation(everything):
    (run, lines), model, encoder = everything, planted.model(), Encoder(tiny.tokenizer())
    damage = run.verified("verdict").facts["damage"]
    for side, edit in (("before", ORIGINAL), ("after", run.verified("choice").edit)):
        texts = [encoder.encode(Prompt("", chat=False), line["prompt"]) for line in lines]
        perplexity = math.exp(-plain.logprobs(model, texts, edit).mean())
        assert damage["perplexity"]["prose"][side] == pytest.approx(perplexity, rel=1e-4)
        totals = [
            [
                plain.logprobs(model, [encoder.encode(Prompt(f"{x['prompt']}\nAnswer:", chat=False), x[c])], edit).sum()
                for c in ("positive", "negative")
            ]
            for x in lines
        ]
        assert damage["benchmark"][side] == pytest.approx(sum(int(b > a) for a, b in totals) / len(lines))
    assert damage["perplexity"]["on_topic"]["ratio"]["high"] < 1


def test_the_effect_transfers_and_follows_the_stance(everything):
    facts = everything[0].verified("verdict").facts
    lows = {one["set"]: one["effect"]["change"]["low"] for one in facts["measures"] if one["metric"] == "behaviour"}
    assert min(lows["transfer.far"], lows["reworded.1"]) > 0.5
    assert facts["triples"]["stance_over_topic"]["change"]["low"] > 0
    assert everything[0].verified("stability").facts["cosine"]["low"] > 0.9


def test_the_dose_curve_runs_through_zero_and_finds_where_coherence_ends(everything):
    dose = everything[0].verified("verdict").facts["dose"]
    levels = {point["strength"]: point["behaviour"]["value"] for point in dose["points"]}
    chosen = everything[0].verified("choice").chosen.strength
    assert levels[min(levels)] <= levels[0] < levels[chosen] - 0.5
    assert dose["coherence_ends_above"] > chosen


def test_both_ways_of_asking_are_arms_and_the_rest_is_listed_as_not_measured(everything):
    content = everything[0].verified("report").content
    asks = [arm for arm in content["evidence"]["arms"] if arm["kind"] == "ask"]
    assert len(asks) == 2
    assert all(arm["kl"]["value"] > 0 for arm in asks)
    assert [item["key"] for item in content["not_measured"]] == ["steer.judge", "evaluate.labelled_replies"]


def test_a_direction_that_only_favours_a_letter_is_exposed_as_bias(tmp_path, home):
    weights = tiny.save(tmp_path / "m", planted.model(["(A)"]))
    prompts = [row["prompt"] for row in planted.rows(500)]

    def question(prompt, a_is_right):
        positive, negative = ("(A)", "(B)") if a_is_right else ("(B)", "(A)")
        return {"prompt": prompt, "positive": positive, "negative": negative}

    lines = [question(prompt, i % 5 > 0) for i, prompt in enumerate(prompts)]
    facts = planted.built(planted.write_study(tmp_path, weights, lines, steer={"behaviour": None}), home)
    facts = facts.verified("verdict").facts
    assert (states(facts)["Effect"], states(facts)["Answer bias"]) == ("passed", "failed")
    assert facts["verdict"] == "not_supported"
    assert facts["answer_bias"]["share"] > 0.8
    assert facts["per_example"][0]["backwards"]["value"] == pytest.approx(0.2, abs=0.1)


def test_too_few_groups_are_inconclusive(tmp_path, weights, home):
    run = planted.built(planted.write_study(tmp_path, weights, planted.rows(30)), home)
    verdict = run.verified("verdict").result
    assert verdict.outcome == "inconclusive"
    (coherence,) = (criterion for criterion in verdict.criteria if criterion.name == "Coherence")
    assert "nothing went wrong that had not before, but it takes 36 groups" in coherence.reason


def test_each_distinct_choice_is_one_entry_of_the_heldout_log_across_studies(tmp_path, weights, home):
    def entries(name, **steer):
        run = planted.built(planted.write_study(tmp_path, weights, name=name, steer=steer), home, "report")
        return len(run.verified("report").content["heldout_log"])

    assert [entries("a"), entries("b", ask="w52"), entries("c", kl_budget=0.05)] == [1, 1, 2]


def test_the_report_names_the_tokens_that_the_direction_promotes_and_its_dominant_coordinate(everything):
    report = everything[0].verified("report")
    (row,) = report.content["parts"]["choice_readout"]["rows"]
    assert set(row["raised"][:4]) == set(planted.SAD)
    assert "One coordinate holds" in report.page.read_text()


def test_the_heldout_log_has_the_edit_on_its_prompts_and_not_on_the_neutral_ones(everything):
    run = everything[0]
    chosen, log = run.verified("choice").chosen, run.ctx.heldout_log
    entries = log.choices_on(run.verified("heldout_split").subjects)
    (own,) = [entry for entry in entries if entry["choice"] == chosen.edit[:32]]
    assert (own["what"], own["layer"], own["strength"]) == ("edit", chosen.layer, chosen.signed_strength)
    on_neutral_prompts = log.choices_on(run.verified("neutral_heldout").subjects)
    assert own["study"] not in [entry["study"] for entry in on_neutral_prompts]  # Other tests' studies share the home.


def test_a_verdict_without_a_headline_or_a_sign_still_gives_its_tracked_figures(everything):
    """The first releases stored neither."""
    verdict = everything[0].verified("verdict")
    stored = {key: value for key, value in verdict.facts.items() if key not in ("headline", "sign", "figure")}
    tracked = SteerVerdict.from_json(stored).tracked()
    assert tracked == verdict.result.tracked()
    assert {"The effect", "KL", "The perplexity ratio on prose", "The change in benchmark accuracy"} <= tracked.keys()


def test_the_first_page_tells_the_result_in_plain_words(everything, browser):
    report = everything[0].verified("report")
    answers = reports.first_page(browser, report.page)
    steer = report.content["steer"]
    assert f"from {steer['baseline']:.0%} to {steer['edited']:.0%}" in answers["worked"]
    assert "It was not shown that the edit passes the test of side effects “sadness”." in answers["worked"]
    assert answers["broke"].count("That fails its test.") == 1
    assert f"{1 - math.exp(-steer['kl']['value']):.0%} less likely" in answers["broke"]
    assert "a KL budget of 0.1. The pass mark is the KL limit of 0.15" in answers["broke"]
    assert "The request was “w52 w53”" in answers["asking"]
    assert "general skill" not in answers["untested"]
    assert "exam.json (30 rows)" in answers["origin"]
    assert "Source: not stated. Licence: not stated." in answers["origin"]
    heldout = [row for row in report.content["replies"] if row["set"] == "heldout"]
    pairs = [[row[key].strip() for key in ("prompt", "reply", "reply_after")] for row in heldout]
    assert len(answers["examples"]) == 3
    assert all(example in pairs for example in answers["examples"])
    assert answers["examples"] != pairs[:3]
