"""Healing is judged by the held-out damage that it recovers, and by the behaviour afterwards."""

import json
from pathlib import Path

import finetuned
import numpy as np
import plain
import planted
import polars as pl
import pytest
import reports
import tiny
import transformers
from adapters import with_peft
from commands import result_of
from commands import trimtab as command

import trimtab
from trimtab.core.edit import ORIGINAL
from trimtab.core.example import Prompt
from trimtab.kinds.heal.criteria import behaviour_criteria, recovery_criterion, share_criterion
from trimtab.kinds.heal.damage import TokenMeasure
from trimtab.model.tokens import Encoder
from trimtab.stats.scores import Metric, table_of

SIZES = {"reply_tokens": 3, "kl_tokens": 2, "heldout_prompts": 40, "select_prompts": 8, "race_prompts": 2}
ABLATE = {"edit": "ablate", "goal": "decrease", "strengths": [1], "layers": [2], "kl_budget": 9, "sizes": SIZES}
HEAL = {"reply_tokens": 2, "training": {"rate": 0.005, "rank": 4, "batch": 16, "steps": 50}}


@pytest.fixture(scope="module")
def prone(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("prone"), planted.prone_model())


def write_study(folder, weights, steer=(), **keys):
    path = planted.two_lists(folder, weights, steer=ABLATE | {"answering": False} | dict(steer), **keys)
    planted.write_csv(folder / "neutral.csv", [{"prompt": row["prompt"]} for row in planted.rows(400, seed=10**6)])
    return path


@pytest.fixture(scope="module")
def study(tmp_path_factory, prone):
    evaluate = {"prose": None, "durability": {"prompts": 12}}
    return write_study(tmp_path_factory.mktemp("healed"), prone, name="healed", heal=HEAL, evaluate=evaluate)


@pytest.fixture(scope="module")
def result(study):
    return result_of("run", study)


def test_healing_recovers_the_kl_that_plain_transformers_measures_and_keeps_the_effect(
    study, result, prone, shared_home
):
    found = result["heal"]
    assert result["verdict"] == "supported"
    assert set(result["tries"]) == {"edit", "healed model", "durability test"}
    assert found["recovered"]["low"] > 0.5
    assert min(found["behaviour"]["original"], found["behaviour"]["control"]) > found["behaviour"]["healed"] + 0.5

    run = planted.built(study, shared_home, "heal_verdict")
    original, encoder = planted.prone_model(), Encoder(tiny.tokenizer())
    healed, edit = with_peft(prone, found["adapter"]).merge_and_unload(), run.verified("choice").edit
    kls = []
    for case in run.verified("neutral_heldout").cases(1, 128):
        prompt = encoder.encode(case.prompt)
        sequence = prompt.answered(plain.greedy(original, prompt, ORIGINAL, 2))
        before = plain.reply_distributions(original, sequence, ORIGINAL)
        kls += plain.kl(before, plain.reply_distributions(healed, sequence, edit)).tolist()
    assert found["damage_after"]["value"] == pytest.approx(np.mean(kls), rel=1e-3)


def test_the_export_and_the_loaded_edit_give_the_evaluated_replies(study, result, prone, tmp_path):
    replies = pl.read_csv(Path(result["report"]).with_name("heal.csv")).fill_null("")
    evaluated = replies.filter(arm="healed")
    assert (evaluated["reply"] != replies.filter(arm="edit")["reply"]).sum() > 5
    result_of("export", study, "--format", "hf", "--to", tmp_path / "healed")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "healed").requires_grad_(False)
    with_adapter, steering = with_peft(prone, result["heal"]["adapter"]), trimtab.load(study)
    encoder = Encoder(tiny.tokenizer())
    for text, reply in evaluated.select("prompt", "reply").iter_rows():
        prompt = encoder.encode(Prompt(text))
        assert encoder.reply_text(prompt, plain.greedy(exported, prompt, ORIGINAL, 3)) == reply
        with steering.apply(with_adapter):
            assert encoder.reply_text(prompt, plain.greedy(with_adapter.get_base_model(), prompt, ORIGINAL, 3)) == reply
    with pytest.raises(trimtab.BadInput, match="with the adapter"):
        steering.apply(planted.prone_model())


def test_it_can_be_replayed_promoted_and_watched(study, result):
    content = json.loads(Path(result["report"]).with_suffix(".json").read_text())
    assert list(content["parts"]["durability"]["plain"]) == ["original", "edit", "healed"]
    replayed = command("audit", study, "--replay")
    assert replayed.exit_code == 0
    assert "last training loss of `healed_adapter`" in " ".join(replayed.output.split())
    assert result_of("promote", study, "--why", "It is healed.")["verdict"] == "supported"
    (night,) = result_of("nightly", study)["nights"]
    assert night["summary"] == "No input changed. The edit and the adapter hold."
    assert night["tracked"]["The damage after healing"] == result["heal"]["damage_after"]


def test_samples_that_teach_the_behaviour_bring_it_back_and_the_report_says_so(study, result, prone, shared_home):
    finetuned.write_samples(study.with_name("sad.jsonl"), finetuned.samples())
    heal = {"samples": "sad.jsonl", "training": finetuned.SETTINGS["training"]}
    run = planted.built(write_study(study.parent, prone, name="relapsed", heal=heal), shared_home, "report")
    verdict = run.verified("heal_verdict").result
    assert verdict.outcome == "not_supported"
    assert "Healing brought the behaviour back" in run.verified("report").page.read_text()
    loss = {arm: level.value for arm, level in verdict.levels["loss"].items()}
    assert verdict.headline.damage_after.value == pytest.approx(loss["healed"] - loss["control"], abs=1e-5)


@pytest.mark.parametrize(
    ("before", "left", "state", "words"),
    [
        (1, 0.3, "passed", "recovered at least 50%"),
        (1, 0.49, "unclear", "not clear that healing recovered 50%"),
        (1, 0.7, "failed", "did not recover 50%"),
        (0, 0, "unclear", "no clear damage"),
        (1, np.nan, "failed", "not finite"),
    ],
)
def test_half_of_the_damage_must_be_gone_at_the_worse_bound(before, left, state, words):
    scatter = 0.2 * np.resize([1, -1], 30)
    arms = {"original": np.zeros(30), "edit": np.full(30, before), "healed": left + scatter}
    recovery = TokenMeasure(arms, list(map(str, range(30)))).recovery("original")
    criterion = recovery_criterion(recovery, "KL", 0.5)
    assert (criterion.state, words in criterion.reason) == (state, True)


def shares(**counts):
    """Sixty prompts, of which each arm scores on the first so many."""
    lines = [("", str(i), str(i), arm, "", 0, float(i < count)) for arm, count in counts.items() for i in range(60)]
    return Metric(table_of(lines), (0, 1))


@pytest.mark.parametrize(("healed", "control", "failed"), [(0, 60, []), (30, 60, ["Effect kept"]), (0, 0, ["Control"])])
def test_the_effect_must_stay_and_be_the_ablations_own(healed, control, failed):
    found = behaviour_criteria(shares(original=60, edit=0, healed=healed, control=control), -1, 0.75, 0.1)
    assert [criterion.name for criterion in found if criterion.state != "passed"] == failed


@pytest.mark.parametrize(("original", "healed", "state"), [(60, 60, "passed"), (60, 30, "failed"), (0, 0, "unclear")])
def test_the_healed_model_must_still_answer(original, healed, state):
    change = shares(original=original, healed=healed).change("healed")
    assert share_criterion("Answering", "replies that answer", change, -1, 0.2).state == state


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"steer": {"edit": "add"}}, "needs a `steer` section with `edit: ablate`"),
        ({"export": ["lora"]}, "the format lora cannot hold"),
        ({"heal": {"reply_tokens": 500}}, "With `heal.reply_tokens`"),
        ({"heal": {"training": {"modules": "nothing"}}}, "`training.modules`"),
    ],
)
def test_check_refuses_what_cannot_be_healed(study, prone, keys, message):
    refused = command("check", write_study(study.parent, prone, name="refused", **{"heal": {}} | keys))
    assert refused.exit_code == 2
    assert message in " ".join(refused.output.split())


def test_the_first_page_tells_the_result_in_plain_words(result, browser):
    answers = reports.first_page(browser, result["report"])
    assert f"recovered {result['heal']['recovered']['value']:.0%}" in answers["worked"]
