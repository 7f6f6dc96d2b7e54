import json

import numpy as np
import planted
import pytest
import tiny

from trimtab.core.example import Prompt
from trimtab.kinds.steer.trial import original_exchanges
from trimtab.pipelines.checking import check_study
from trimtab.stages.cached_model import CachedModel


def test_the_guided_search_does_about_as_well_as_the_grid(tmp_path, weights, home):
    def chosen(**steer):
        run = planted.built(planted.write_study(tmp_path, weights, steer=steer), home, "choice")
        return run.verified("choice").chosen

    guided = chosen()
    grid = chosen(strengths=[0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7])
    assert guided.gain >= 0.85 * grid.gain > 0
    assert max(guided.kl, grid.kl) <= 0.1


def test_when_nothing_is_within_budget_the_report_shows_the_nearest_misses(tmp_path, weights, home):
    run = planted.built(planted.write_study(tmp_path, weights, steer={"strengths": [1.5, 2]}), home, "report")
    report = run.verified("report")
    assert report.result.outcome == "nothing_qualifies"
    assert set(report.result.headlines["steer"].values()) == {None}
    assert "The nearest misses" in report.page.read_text()
    assert "the least KL was" in report.content["choice"]["reason"]
    assert home.ledger.entries("looks") == []


def test_a_zero_direction_is_dropped_and_gives_no_nan(tmp_path, weights, home):
    lines = [line | {side: line[side] + " w0" for side in ("positive", "negative")} for line in planted.rows()]
    run = planted.built(
        planted.write_study(tmp_path, weights, lines, read="last", steer={"layers": [0, 2]}), home, "report"
    )
    content = run.verified("report").content
    assert content["dropped_directions"] == ["0@-1"]
    assert content["steer"]["layer"] == 2
    json.dumps(content, allow_nan=False)


def test_a_strength_that_loops_is_not_chosen(tmp_path, weights, home):
    steer = {"kl_budget": 100, "layers": [4], "strengths": [0.5, 50], "sizes": {"reply_tokens": 8, "kl_tokens": 4}}
    choice = planted.built(planted.write_study(tmp_path, weights, steer=steer), home, "choice").verified("choice")
    loud = next(finalist for finalist in choice.result.finalists if finalist.strength == 50)
    assert loud.effect > choice.chosen.effect
    assert (loud.coherent, choice.chosen.strength) == (False, 0.5)


def test_an_edit_that_spares_the_first_token_and_wrecks_the_rest_is_rejected(tmp_path, home):
    """The prompt's last token has so long an embedding that the edit is lost in it."""
    model = planted.model()
    model.get_input_embeddings().weight[tiny.SPECIAL.index("<assistant>")] *= 1000
    steer = {"layers": [4], "strengths": [2], "scope": "reply"}
    run = planted.built(planted.write_study(tmp_path, tiny.save(tmp_path / "m", model), steer=steer), home)
    (point,) = run.verified("sweep").result.points
    assert point.first_token_kl < 0.001 < 0.1 < point.kl
    assert run.verified("verdict").result.outcome == "nothing_qualifies"


@pytest.mark.parametrize("edit", ["add", "ablate"])
def test_a_behaviour_can_be_lowered(tmp_path, home, edit):
    model = planted.sad_model()
    steer = {"goal": "decrease", "edit": edit, "kl_budget": 0.03}
    run = planted.built(planted.write_study(tmp_path, tiny.save(tmp_path / "m", model), steer=steer), home)
    verdict = run.verified("verdict").result
    assert verdict.effect.change.high < -0.3
    assert verdict.placebo_p == 0.05
    assert verdict.tracked()["The effect"].worse == "higher"
    steps = run.verified("choice").edit.steps
    assert len(steps) == (1 if edit == "add" else 2 * tiny.DEPTH + 1)
    edit_kl, placebo_kls = kls_on_select(run)
    assert max(placebo_kls) <= 1.1 * 0.03
    for placebo, kl in zip(run.verified("placebos").edits.values(), placebo_kls, strict=True):
        removes_all_it_can = edit == "ablate" and np.all(placebo.steps[0].alpha == 1)
        assert kl >= 0.9 * edit_kl or removes_all_it_can


def test_two_lists_of_prompts_are_raced_on_generated_text(tmp_path, weights, home):
    prompts = [line["prompt"] for line in planted.rows(500)]
    (tmp_path / "sad.txt").write_text("\n".join(f"{prompt} w52 w53 w54" for prompt in prompts[:200]))
    (tmp_path / "plain.txt").write_text("\n".join(prompts[200:]))
    data = {"positive_prompts": "sad.txt", "negative_prompts": "plain.txt"}
    run = planted.built(planted.write_study(tmp_path, weights, data=data), home)
    assert "best of 3 random directions: a race" in run.verified("placebos").result.search
    assert set(run.verified("scores").replies["prompt"]) <= set(prompts[200:])


def kls_on_select(run):
    """The edit's KL, and each placebo's, on the neutral prompts that the budget is applied on."""
    model = CachedModel(run.ctx, run.verified("model"))
    exchanges = original_exchanges(model, run.verified("neutral_select").cases(1, 32), 4)
    edits = [run.verified("choice").edit, *run.verified("placebos").edits.values()]
    edit_kl, *placebo_kls = model.kl(exchanges, edits).mean(axis=1)
    return edit_kl, placebo_kls


def test_one_set_of_placebos_acts_where_the_edit_does_and_spends_its_kl(tmp_path, weights, home):
    run = planted.built(planted.write_study(tmp_path, weights), home)
    (real,) = run.verified("choice").edit.steps
    placebos = [edit.steps[0] for edit in run.verified("placebos").edits.values()]
    assert len({step.write.tobytes() for step in placebos}) == 19
    assert all(step.layer == real.layer for step in placebos)
    edit_kl, placebo_kls = kls_on_select(run)
    assert all(0.95 * edit_kl <= kl <= 0.1 for kl in placebo_kls)
    edit, *arms = run.verified("verdict").result.arms
    assert [arm.role for arm in arms] == ["placebo"] * 19
    assert [arm.kl.value for arm in arms[:3]] == pytest.approx([edit.kl.value] * 3, rel=0.4)


def test_a_behaviour_at_its_ceiling_is_said_to_have_no_room_and_no_row_is_opened(tmp_path, weights, home):
    run = planted.built(planted.write_study(tmp_path, weights, steer={"behaviour": {"regex": "w"}}), home)
    verdict = run.verified("verdict").result
    assert verdict.outcome == "nothing_qualifies"
    assert "no room to gain: with no edit, the behaviour is already at 100%" in verdict.criteria[0].reason
    assert home.ledger.entries("looks") == []


def test_a_mistyped_phrase_is_named_by_check_and_by_the_run(tmp_path, weights, home):
    path = planted.write_study(tmp_path, weights, steer={"behaviour": {"phrases": ["w5two"]}})
    (warning,) = check_study(path, home)["warnings"]
    assert "match no reply, not even one of" in warning
    verdict = planted.built(path, home).verified("verdict").result
    assert (verdict.outcome, warning in verdict.criteria[0].reason) == ("nothing_qualifies", True)
    assert home.ledger.entries("looks") == []


def test_the_frozen_file_is_the_edit_that_was_evaluated(tmp_path, weights, home):
    run = planted.built(planted.write_study(tmp_path, weights), home)
    shown = run.verified("heldout_outputs").replies.filter(arm="edit")
    prompts = [Prompt(text) for text in shown["prompt"][:9]]
    (replies,) = CachedModel(run.ctx, run.verified("model")).replies(prompts, [run.verified("choice").edit], 6)
    assert [reply.text for reply in replies] == shown["reply"][:9].to_list()
