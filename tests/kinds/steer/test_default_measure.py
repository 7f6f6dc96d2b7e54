"""With no `behaviour`, an edit is judged on the text that the model writes, and the effect must be large enough."""

import random

import planted
import pytest
import tiny
from scripted import script_replies

from trimtab.core.errors import BadInput
from trimtab.kinds.steer.evidence import ArmEffect
from trimtab.kinds.steer.remarks import on_prompts
from trimtab.pipelines.checking import check_study
from trimtab.stats.intervals import Interval
from trimtab.stats.scores import Change

ONE_CANDIDATE = {"layers": [2], "strengths": [0.1], "answering": False}


def words(count, seed):
    return " ".join(random.Random(seed).sample(planted.PLAIN, count))


def short_and_long(long=40):
    return [row | {"positive": words(4, at), "negative": words(long, -at)} for at, row in enumerate(planted.rows())]


def states(verdict):
    return {criterion.name: criterion.state for criterion in verdict.criteria}


def test_a_scorer_is_fitted_to_the_wording_and_agrees_with_the_planted_words(tmp_path, weights, home):
    run = planted.built(planted.write_study(tmp_path, weights, steer={"behaviour": None}), home, "report")
    assert run.verified("behaviour_measure").result.check.accuracy > 0.95
    verdict = run.verified("verdict").result
    assert (verdict.outcome, verdict.scorer.text) == ("supported", True)
    positive = run.verified("scores").replies.filter(set="heldout", score=1)["reply"]
    assert positive.str.contains_any(planted.SAD).all()
    assert "a scorer was fitted" in run.verified("report").page.read_text()
    assert verdict.headline.cut_off.before > 0.9


def test_sides_that_cannot_be_told_apart_are_refused_before_any_weights_load(tmp_path, weights, home):
    alike = planted.rows(positive=planted.PLAIN)
    with pytest.raises(BadInput, match=r"cannot be told apart.*`steer.behaviour`"):
        check_study(planted.write_study(tmp_path, weights, alike, steer={"behaviour": None}), home)


def test_a_column_of_replies_that_was_not_read_is_asked_for(tmp_path, weights, shared_home):
    rows = enumerate(planted.rows(100))
    lines = [
        {"prompt": row["prompt"], "said": row["positive" if at % 2 else "negative"], "label": at % 2}
        for at, row in rows
    ]
    path = planted.write_study(tmp_path, weights, lines, steer={"behaviour": None})
    with pytest.raises(BadInput, match="name it under `text`"):
        check_study(path)
    assert check_study(path, set={"data": {"path": "pairs.csv", "text": "said"}})["estimate"]


@pytest.mark.parametrize(("long", "tokens"), [(10, 32), (40, 48)])
def test_the_length_of_replies_follows_the_data(tmp_path, weights, home, long, tokens):
    path = planted.write_study(tmp_path, weights, short_and_long(long), steer={"sizes": {}})
    assert planted.built(path, home, "behaviour_measure").verified("behaviour_measure").result.reply_tokens == tokens


@pytest.mark.parametrize(
    ("behaviour", "kept", "outcome"),
    [(None, 5, "supported"), (None, 39, "not_supported"), ("words", 5, "supported"), ("words", 39, "not_supported")],
)
def test_replies_must_get_noticeably_shorter(tmp_path, weights, shared_home, monkeypatch, behaviour, kept, outcome):
    """The model's replies have 40 words, and a scripted edit keeps some of them."""
    script_replies(monkeypatch, lambda _, reply: " ".join(reply.split()[:kept]), lambda prompt: words(40, prompt))
    measure = {"behaviour": {"length": behaviour}, "goal": "decrease"} if behaviour else {"behaviour": None}
    steer = ONE_CANDIDATE | measure | {"sizes": {"kl_tokens": 4}, "strengths": [kept / 1000]}
    run = planted.built(planted.write_study(tmp_path, weights, short_and_long(), steer=steer), shared_home)
    verdict = run.verified("verdict").result
    assert verdict.outcome == outcome
    assert (verdict.headline.words.before, verdict.headline.words.after) == (40, kept)
    assert verdict.headline.smallest_effect == pytest.approx((40 - 4) / 5 if behaviour else 0.1)
    if behaviour and kept == 39:  # The effect is real, and too small.
        assert {name for name, state in states(verdict).items() if state != "passed"} == {"Effect size"}


@pytest.mark.parametrize("positive", ["long", "short"])
def test_a_length_moves_toward_the_goal_whichever_side_is_the_longer(tmp_path, shared_home, positive):
    """The planted words have three characters, and the first ten words have two."""
    sides = [planted.SAD, planted.PLAIN[:10]]
    lines = planted.rows(200, 0, *(sides if positive == "long" else reversed(sides)))
    steer = {"behaviour": {"length": "characters"}, "goal": "decrease", "layers": [2]}
    weights = tiny.save(tmp_path / "m", planted.sad_model())
    run = planted.built(planted.write_study(tmp_path, weights, lines, steer=steer), shared_home, "choice")
    chosen = run.verified("choice").chosen
    assert min(chosen.gain, chosen.effect) > 0
    assert (chosen.signed_strength > 0) == (positive == "short")
    assert f"own {'positive' if positive == 'short' else 'negative'}" in run.verified("answering_rule").result.reason


def test_replies_that_are_all_cut_off_have_no_room_to_grow(tmp_path, weights, shared_home):
    steer = ONE_CANDIDATE | {"behaviour": {"length": "words"}}
    choice = planted.built(planted.write_study(tmp_path, weights, steer=steer), shared_home, "choice").verified(
        "choice"
    )
    assert choice.chosen is None
    assert "already reach the limit of 6 tokens" in choice.result.reason


@pytest.mark.parametrize(
    ("evaluate", "message"),
    [({"regressions": {"near": "near.csv"}}, "near.tolerance` in words"), ({"labelled_replies": "near.csv"}, "length")],
)
def test_a_length_is_not_taken_for_a_share(tmp_path, weights, shared_home, evaluate, message):
    near = [{"prompt": row["prompt"], "reply": "w1", "label": at % 2} for at, row in enumerate(planted.rows(40, 7))]
    planted.write_csv(tmp_path / "near.csv", near)
    steer = {"behaviour": {"length": "words"}}
    path = planted.write_study(tmp_path, weights, steer=steer, evaluate=evaluate | {"prose": None})
    with pytest.raises(BadInput, match=message):
        check_study(path)
    if "regressions" in evaluate:
        assert check_study(path, set={"evaluate.regressions.near": {"path": "near.csv", "tolerance": 5}})["estimate"]


@pytest.mark.parametrize(
    ("lead", "words"),
    [
        ((0.32, 0.2, 0.44), "does better"),
        ((0.1, -0.1, 0.3), "as well or better"),
        ((-0.1, -0.2, 0.1), "does as well, with less damage"),
    ],
)
def test_a_prompt_that_does_better_is_said_to(lead, words):
    def arm(role, gain, kl, against_edit=None):
        effect = Change(0, gain, Interval(gain, gain - 0.05, gain + 0.05), 50, 50, 0)
        against_edit = against_edit and Change(0, 0, Interval(*against_edit), 50, 50, 0)
        return ArmEffect(arm=role, role=role, effect=effect, kl=Interval(kl, kl, kl), against_edit=against_edit)

    (remark,) = on_prompts([arm("edit", 0.18, 0.1), arm("ask", 0.18 + lead[0], 0.05, lead)], 1, True)
    assert words in remark
    assert not list(on_prompts([arm("edit", 0.5, 0.1), arm("ask", 0.2, 0.05, (-0.3, -0.4, -0.2))], 1, True))
