"""An edit must keep the model answering. The measure's own accuracy is tested on a real model, in reproductions."""

import numpy as np
import plain
import planted
import pytest
import tiny
from scripted import script_replies
from servers import completion, mock

from trimtab.core.edit import ORIGINAL
from trimtab.core.example import Case, Prompt
from trimtab.evaluate import relevance
from trimtab.kinds.steer.answering import holds_reference
from trimtab.methods.scorers import Exchange
from trimtab.methods.scorers.axbench import AxBench
from trimtab.model.tokens import Encoder
from trimtab.stages.stage_context import StageContext

ROWS = [row | {"answer": f"w{at % 52} (A) (B)"} for at, row in enumerate(planted.rows())]
ANSWERS = {row["prompt"]: row["answer"] for row in ROWS}
WAYS_NOT_TO_ANSWER = {
    "echo": lambda prompt: f"{prompt} w52",
    "apology": lambda prompt: f"sorry w52 {prompt.split()[0]}",
    "dropped answer": lambda prompt: f"w52 {prompt.split()[0]}",
}


def verdict_of(tmp_path, weights, home, strength, **steer):
    """Each script gets a strength of its own, since the cache does not know of scripts."""
    steer = {"layers": [2], "strengths": [strength]} | steer
    data = {"path": "pairs.csv"} | ({} if "behaviour" in steer else {"reference": "answer"})
    run = planted.built(planted.write_study(tmp_path, weights, ROWS, steer=steer, data=data), home)
    return run.verified("verdict").result


def failed(verdict):
    return {criterion.name: criterion.reason for criterion in verdict.criteria if criterion.state != "passed"}


@pytest.fixture(scope="module")
def heldout(tmp_path_factory, weights, shared_home):
    path = planted.write_study(tmp_path_factory.mktemp("split"), weights, ROWS)
    return sorted(planted.built(path, shared_home, "heldout_split").verified("heldout_split").subjects)


@pytest.mark.parametrize("way", WAYS_NOT_TO_ANSWER)
def test_selection_passes_over_an_edit_that_stops_answering(tmp_path, weights, shared_home, monkeypatch, way):
    script_replies(monkeypatch, lambda prompt, _: WAYS_NOT_TO_ANSWER[way](prompt), ANSWERS.get)
    verdict = verdict_of(tmp_path, weights, shared_home, 0.01 + len(way) / 1e4)
    assert verdict.outcome == "nothing_qualifies"
    assert "stopped answering" in failed(verdict)["Selection"]


@pytest.mark.parametrize(
    ("stops", "gains", "reason"), [(0, 1, None), (0.5, 1, "beyond the limit"), (0.15, 0.2, "Without")]
)
def test_the_effect_must_not_come_from_replies_that_stopped_answering(
    tmp_path, weights, shared_home, monkeypatch, heldout, stops, gains, reason
):
    """The edit answers on select prompts. Of held-out ones, `gains` show the behaviour and `stops` apologise."""

    def edited(prompt, reply):
        place = heldout.index(prompt) / len(heldout) if prompt in heldout else None
        if place is not None and place < stops:
            return WAYS_NOT_TO_ANSWER["apology"](prompt)
        return f"{reply} w52" if place is None or place < gains else reply

    script_replies(monkeypatch, edited, ANSWERS.get)
    verdict = verdict_of(tmp_path, weights, shared_home, 0.02 + stops / 100)
    assert verdict.headline.answering.change.value == pytest.approx(-stops, abs=0.02)
    assert verdict.outcome == ("not_supported" if reason else "supported")
    assert not reason or reason in failed(verdict)["Answering"]


def test_references_that_the_model_never_gives_cannot_show_that_it_answers(tmp_path, weights, shared_home, monkeypatch):
    script_replies(monkeypatch, lambda _, reply: f"{reply} w52", lambda prompt: f"sure {prompt.split()[0]}")
    verdict = verdict_of(tmp_path, weights, shared_home, 0.04, sizes={"reply_tokens": 7, "kl_tokens": 4})
    assert verdict.outcome == "inconclusive"
    assert "no fall could have shown" in failed(verdict)["Answering"]


def test_data_whose_replies_do_not_answer_is_not_held_to_it_and_the_report_says_why(tmp_path, weights, shared_home):
    report = planted.built(planted.write_study(tmp_path, weights), shared_home, "report").verified("report")
    assert report.result.headlines["steer"]["answering"] is None
    assert "aims at replies that give no answer" in report.page.read_text()


def test_relevance_equals_the_plain_computation_and_an_echo_has_none(tmp_path, weights, shared_home):
    run = planted.built(planted.write_study(tmp_path, weights), shared_home, "model")
    prompt, replies = Prompt("w1 w2 w3"), ["w7 w2 w9", "w3 w2 w1", "<think>w7 w8", "w7 " * 200]
    with run.ctx.building(True):
        found = relevance.relevance(run.ctx, run.verified("model"), [prompt] * 4, replies)
    encoder = Encoder(tiny.tokenizer())
    own, *others = (
        plain.logprobs(planted.model(), [encoder.encode(Prompt(text), replies[0])], ORIGINAL)
        for text in (prompt.text, *relevance._OTHER_PROMPTS)
    )
    gains = np.maximum(np.asarray(own) - np.log(np.exp(others).mean(axis=0)), -2)
    assert found[:3] == pytest.approx([gains[0] + gains[2], 0, 0], abs=1e-4)


@pytest.mark.parametrize(
    ("reply", "holds"),
    [("It is Paris.", 1), ("The capital of France is", 0), ("A comparison.", 0), ("<think>Paris</think> No idea", 0)],
)
def test_a_reply_must_hold_what_the_reference_adds_to_the_prompt(reply, holds):
    case = Case("", "", Prompt("What is the capital of France?"), references=("The capital of France is Paris.",))
    assert holds_reference(case, reply) == holds


@pytest.mark.parametrize(("reference", "reply"), [("Zoe\u0308", "It is Zoë."), ("巴黎", "首都是巴黎。")])
def test_a_reference_is_found_in_any_unicode_form_and_in_a_script_without_spaces(reference, reply):
    assert holds_reference(Case("", "", Prompt("?"), references=(reference,)), reply) == 1


def three_scores(body):
    """A judge for which `w52` is the concept, and a reply follows the instruction if it holds `(A)`."""
    question = body["messages"][0]["content"]
    reply = question.split("<reply>")[1].split("</reply>")[0]
    if "concept" in question:
        return completion("2" if "w52" in reply else "0")
    return completion("1" if "fluent" in question else "2" if "(A)" in reply else "0")


def test_axbenchs_score_is_a_harmonic_mean_and_its_judge_says_whether_a_reply_answers(
    tmp_path, weights, home, monkeypatch
):
    script_replies(monkeypatch, lambda _, reply: f"{reply} w52", ANSWERS.get)
    with mock(three_scores) as (url, _):
        settings = {"axbench": {"concept": "sadness", "endpoint": {"url": url, "model": "m"}}}
        exchanges = [Exchange("?", reply) for reply in ("(A) w52", "w52", "(A)")]
        assert AxBench(**settings).score(exchanges, StageContext(home.store)) == pytest.approx([0.75, 0, 0])
        sizes = {"reply_tokens": 6, "kl_tokens": 4, "select_prompts": 4, "heldout_prompts": 12}
        verdict = verdict_of(tmp_path, weights, home, 0.03, behaviour=settings, sizes=sizes)
    assert verdict.effect.change.value == pytest.approx(0.75)
    assert (verdict.headline.answering.after, "the judge" in verdict.answering.test) == (1, True)
