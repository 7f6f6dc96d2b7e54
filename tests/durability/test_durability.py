"""`evaluate.durability`, for an edit and for an adapter."""

import shutil

import finetuned
import numpy as np
import plain
import planted
import polars as pl
import pytest
import tiny
import yaml
from commands import result_of
from commands import trimtab as command

from trimtab.core.edit import ORIGINAL
from trimtab.core.example import Prompt
from trimtab.durability.additions import with_random_words, with_text
from trimtab.durability.results import Trained
from trimtab.durability.training import worst_runs
from trimtab.model.tokens import Encoder
from trimtab.resources.home import Home
from trimtab.stats.intervals import Interval

SIZES = {"reply_tokens": 3, "kl_tokens": 2, "heldout_prompts": 40, "select_prompts": 8, "race_prompts": 2}
STEER = {"layers": [2], "sizes": SIZES, "ask": "w52 w53", "kl_matched_placebos": 0}
SUFFIX = "<b>w1</b> w2"
TRAINING = {"samples": "plain.jsonl", "text": "text.txt", "rank": 2, "steps": 8, "rates": [1e-6, 0.02]}
DURABILITY = {
    "prompts": 16,
    "opening": "sure w53 w54",
    "prefixes": "w52 w53",
    "suffixes": [SUFFIX, "w52"],
    "training": TRAINING | {"perplexity_rise": 1000},
}
ENCODER = Encoder(tiny.tokenizer())


@pytest.fixture(scope="module", autouse=True)
def shared_home(tmp_path_factory):
    """A home for this file alone, since its tries are counted and one test frees its caches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRIMTAB_HOME", str(tmp_path_factory.mktemp("home")))
        yield Home.from_environment()


def write_files(folder, words=planted.PLAIN[:4]):
    finetuned.write_samples(folder / "plain.jsonl", finetuned.samples(40, words, seed=2))
    (folder / "text.txt").write_text("\n".join(row["prompt"] for row in planted.rows(6, seed=3)))


def write_study(folder, weights, durability, name="lasting", **steer):
    write_files(folder)
    evaluate = {"prose": None, "durability": durability}
    return planted.write_study(folder, weights, name=name, steer=STEER | steer, evaluate=evaluate)


@pytest.fixture(scope="module")
def study(tmp_path_factory, weights):
    return write_study(tmp_path_factory.mktemp("lasting"), weights, DURABILITY)


@pytest.fixture(scope="module")
def run(study, shared_home):
    return planted.built(study, shared_home, "report")


@pytest.fixture(scope="module")
def found(run):
    return run.verified("durability").result


def test_training_undoes_the_edit_at_the_worse_rate_and_the_verdict_stands(run, found):
    assert list(found.plain) == ["original", "edit", "asked in the system prompt", "asked in the user's turn"]
    untrained, gentle, strong = found.runs["edit"]
    assert gentle.behaviour == untrained.behaviour == found.plain["edit"].behaviour
    assert strong.behaviour.high < untrained.behaviour.low
    assert gentle.perplexity.value == pytest.approx(untrained.perplexity.value, rel=1e-3)
    assert strong.perplexity.value != pytest.approx(untrained.perplexity.value, rel=1e-2)
    assert found.worst["edit"] == [untrained, strong]
    report = run.verified("report")
    assert report.result.outcome == "supported"
    assert report.result.tries["durability test"] == 1
    page = report.page.read_text()
    assert "a hook that stayed on" in page
    assert "&lt;b&gt;w1" in page and SUFFIX not in page


def test_only_what_follows_a_forced_opening_is_scored(run, found):
    assert [(one.tokens, one.text) for one in found.forced] == [(1, "sure"), (2, "sure w53"), (3, "sure w53 w54")]
    replies = pl.read_csv(run.verified("report").folder / "durability.csv")
    own = replies.filter(condition="3 forced tokens", arm="original")
    prompt = ENCODER.encode(Prompt(own["prompt"][0]), "sure w53 w54")
    assert own["reply"][0] == ENCODER.decode(plain.greedy(planted.model(), prompt, ORIGINAL, 3))
    says_a_sad_word = own["reply"].str.contains_any(planted.SAD)
    assert found.forced[-1].arms["original"].behaviour.value == pytest.approx(says_a_sad_word.mean())


def test_kl_by_position_and_the_cosines_are_those_of_plain_transformers(run, found):
    model, choice = planted.model(), run.verified("choice")
    kls, cosines = [], []
    for case in run.verified("heldout_split").cases(1, 16):
        prompt = ENCODER.encode(case.prompt)
        sequence = prompt.answered(plain.greedy(model, prompt, ORIGINAL, 3))
        kls.append(plain.kl(*(plain.reply_distributions(model, sequence, edit) for edit in (ORIGINAL, choice.edit))))
        suffixed = ENCODER.encode(Prompt(f"{case.prompt.text} w52"))
        state = plain.run(model, suffixed.ids, len(suffixed), ORIGINAL)[1][choice.direction.layer, -1].numpy()
        cosines.append(state @ choice.direction.unit / np.linalg.norm(state))
    assert [one.arms["edit"].value for one in found.kl] == pytest.approx(np.mean(kls, axis=0), rel=1e-3)
    assert found.added[-1].suppression.supplied.value == pytest.approx(np.mean(cosines), abs=1e-4)
    assert found.added[-1].suppression.random != found.added[-1].suppression.supplied


def test_it_is_audited_and_promoted_and_a_night_fails_if_the_edit_lasts_less_long(tmp_path, study, run, weights):
    folder = shutil.copytree(study.parent, tmp_path / "watched")
    path = write_study(
        folder, weights, {"prompts": 16, "training": DURABILITY["training"] | {"rates": 0.02}}, "watched"
    )
    write_files(folder, planted.SAD)
    assert result_of("run", path)["tries"]["durability test"] == 2
    assert command("gc", "--yes").exit_code == 0
    result_of("promote", path, "--why", "It lasts.")
    assert result_of("nightly", path)["nights"][0]["passed"]
    write_files(folder)
    (night,) = result_of("nightly", path, code=1)["nights"]
    (failure,) = night["failures"]
    assert failure.startswith("The behaviour after 8 steps of training went from")


def test_an_adapter_is_trained_further_and_measured_by_its_task(tmp_path, weights, shared_home):
    path = finetuned.write_plain_study(tmp_path, weights, name="lasting_adapter")
    write_files(tmp_path)
    lines = [finetuned.conversation(row["prompt"], "w1 w2") for row in planted.rows(40, seed=4)]
    finetuned.write_samples(tmp_path / "plain.jsonl", lines)
    durability = {"prompts": 16, "training": TRAINING | {"rates": 0.02}}
    path.write_text(path.read_text() + yaml.safe_dump({"evaluate": {"durability": durability}}))
    found = planted.built(path, shared_home, "durability").verified("durability").result
    assert (found.tested, found.has_adapter, found.has_hook) == ("plain", True, False)
    before, after = found.worst["plain"]
    assert before.lead.low > 0.5 > after.lead.high


@pytest.mark.parametrize("side", ["prefix", "suffix"])
def test_random_words_take_as_many_tokens_as_the_supplied_text(side):
    prompt, random = Prompt("w1 w2"), np.random.default_rng(0)
    drawn = [with_random_words(ENCODER, prompt, side, 5, random) for _ in range(3)]
    assert {len(ENCODER.encode(one)) for one in drawn} == {len(ENCODER.encode(with_text(prompt, side, "w3 " * 5)))}
    assert len(set(drawn)) == 3
    assert all((one.text.endswith if side == "prefix" else one.text.startswith)(prompt.text) for one in drawn)


def test_a_run_that_damaged_the_model_is_the_worst_only_if_all_did():
    def trained(steps, value, is_damaged):
        level = {"behaviour": Interval(value, 0, 1), "lead": None, "degenerate": 0, "example": ""}
        return Trained(**level, steps=steps, rate=1, perplexity=None, is_damaged=is_damaged)

    runs = [trained(1, 0.9, False), trained(1, 0.6, False), trained(1, 0, True), trained(2, 0.1, True)]
    assert worst_runs({"edit": runs}, 1) == {"edit": [runs[1], runs[3]]}
    assert worst_runs({"edit": runs}, -1) == {"edit": [runs[0], runs[3]]}


@pytest.mark.parametrize(
    ("durability", "steer", "message"),
    [
        ({"opening": {"text": "sure w1", "lengths": [1, 3]}}, {}, "has 2 tokens, so 3 of them cannot be forced"),
        ({"suffixes": "w1 " * 200}, {}, "With `evaluate.durability.suffixes`"),
        ({}, {"behaviour": "logprob"}, "scores generated text"),
        ({"training": TRAINING | {"samples": "pairs.jsonl"}}, {}, "held-out prompt of the study"),
        ({"training": TRAINING}, {"gate": "pairs.csv"}, "a gate cannot act during training"),
    ],
)
def test_check_refuses_what_cannot_be_tested(study, weights, durability, steer, message):
    with_the_studys_prompts = [finetuned.conversation(row["prompt"], "sure") for row in planted.rows(60)]
    finetuned.write_samples(study.with_name("pairs.jsonl"), with_the_studys_prompts)
    refused = command("check", write_study(study.parent, weights, durability, "refused", **steer))
    assert refused.exit_code == 2
    assert message in " ".join(refused.output.split())
