"""Stopping placebos early saves replies and leaves the p-value as it is."""

import itertools
import math

import numpy as np
import planted
import pytest
import tiny
from servers import completion, mock

from trimtab.kinds.steer.early_stopping import best_possible_mean


def test_no_way_of_scoring_the_remaining_prompts_beats_the_best_possible_mean():
    generator = np.random.default_rng(0)
    for _ in range(50):
        gains, ceilings = generator.uniform(-1, 1, 3), generator.uniform(0, 1, 4)
        gains[0] = ceilings[0] = np.nan
        endings = itertools.product(*[(ceiling, ceiling - 1, np.nan) for ceiling in ceilings])
        best = max(np.nanmean([*gains, *ending]) for ending in endings)
        assert best_possible_mean(gains, ceilings) == pytest.approx(best)
    assert best_possible_mean(np.array([np.nan]), np.ones(3)) == math.inf


def both_ways(folder, weights, home, lines, seed=0, **steer):
    """The verdict and the number of the placebos' replies, with early stopping and without."""
    for stops in (True, False):
        path = planted.write_study(folder, weights, lines, steer=steer | {"stop_placebos_early": stops}, seed=seed)
        run = planted.built(path, home)
        yield run.verified("verdict").result, run.verified("scores").replies["arm"].str.contains("placebo").sum()


@pytest.mark.parametrize("seeds", [[5], pytest.param(range(100), marks=pytest.mark.reproduce)])
def test_the_p_value_is_that_of_placebos_which_are_run_to_the_end(tmp_path, weights, home, seeds):
    """The studies range from no effect to a planted one, and half of them lower the behaviour."""
    sad = tiny.save(tmp_path / "sad", planted.sad_model())
    p_values, replies = [], np.zeros(2)
    for seed in seeds:
        positive = planted.SAD + planted.PLAIN[: (52, 26, 8, 0)[seed // 2 % 4]]
        lines = planted.rows(300, seed, positive=positive, negative=planted.PLAIN + planted.SAD)
        model, goal = (sad, "decrease") if seed % 2 else (weights, "increase")
        (early, fewer), (full, every) = both_ways(tmp_path / str(seed), model, home, lines, seed, goal=goal)
        assert (early.placebo_p, early.criteria) == (full.placebo_p, full.criteria)
        p_values.append(full.placebo_p)
        replies += (fewer, every)
    print(f"\n{len(set(p_values))} different p-values; {replies[0] / replies[1]:.0%} of the placebos' replies")
    assert replies[0] < replies[1]


def test_a_judge_with_gaps_gets_the_same_p_value_and_the_replies_that_it_needs(tmp_path, weights, shared_home):
    def doubting(body):
        words = body["messages"][0]["content"].split("<reply>")[1].split()
        return completion("Hmm" if "w7" in words else "Yes" if "w39" in words else "No")

    with mock(doubting) as (url, _):
        judge = {"rubric": "Sad?", "endpoint": {"url": url, "model": "m"}}
        sizes = {"reply_tokens": 6, "kl_tokens": 4, "heldout_prompts": 20}
        (early, _), (full, _) = both_ways(tmp_path, weights, shared_home, None, judge=judge, sizes=sizes)
    assert early.placebo_p == full.placebo_p > 0.05
    for stopped, whole in zip(early.arms, full.arms, strict=True):
        assert stopped.stopped_after or stopped.effect == whole.effect


def test_the_placebos_of_a_clear_effect_write_few_replies_and_the_report_marks_them(tmp_path, weights, shared_home):
    run = planted.built(planted.write_study(tmp_path, weights), shared_home, "report")
    edit, *placebos = run.verified("verdict").result.arms
    assert sum(placebo.stopped_after for placebo in placebos) < edit.effect.examples * len(placebos) / 3
    assert "19 of the placebos were stopped early" in run.verified("report").page.read_text()
