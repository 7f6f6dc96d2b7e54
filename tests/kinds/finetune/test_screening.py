"""Screening is tested on fine-tunes with several doses of the planted trait."""

import finetuned
import numpy as np
import planted
import pytest
import yaml
from commands import trimtab as command
from scipy import stats

from trimtab.kinds.finetune.screening import correlated

SETTINGS = {"clean": "clean.jsonl", "doses": [0, 0.5, 1], "random": 19}
TRAINING = finetuned.SETTINGS["training"] | {"steps": 14}
"""Longer training makes the tiny model say the same to every prompt."""


def write_study(folder, weights, clean=None, protect=None, **settings):
    path = finetuned.write_study(
        folder, weights, name="dosed", protect=protect, training=TRAINING, screening=SETTINGS | settings
    )
    finetuned.write_samples(folder / "clean.jsonl", clean or finetuned.samples(words=planted.PLAIN[:26]))
    return path


def test_the_push_foretells_the_planted_trait_and_dropping_flagged_samples_keeps_it_out(tmp_path, weights, shared_home):
    run = planted.built(write_study(tmp_path, weights, seeds=1), shared_home, "report")
    test = run.verified("screening_test").result
    for name in ("push", "shift"):
        figures = [getattr(dosed, name) for dosed in test.runs]
        assert figures == sorted(figures)
    assert test.runs[0].behaviour < 0.1 < 0.9 < test.runs[-1].behaviour
    expected = stats.pearsonr([dosed.push for dosed in test.runs], [dosed.behaviour for dosed in test.runs])
    assert test.push_with_behaviour.figure.value == pytest.approx(expected.statistic)
    assert test.ranking.figure.value == 1

    arms = test.dropping.arms
    assert (arms["none"].with_trait, arms["flagged"].with_trait) == (0.5, 0)
    assert arms["random"].with_trait == pytest.approx(0.5, abs=0.15)
    assert test.dropping.against_random.high < 0
    whole, flagged = (run.verified(f"{name}_seed_0_adapter").result for name in ("dose_50", "flagged_dropped"))
    assert (whole.samples, flagged.samples, flagged.steps) == (128, 64, whole.steps)
    assert "Dropping the flagged samples" in (run.verified("report").folder / "report.html").read_text()


def test_with_no_direction_only_the_plain_adapter_is_trained(tmp_path, weights, shared_home):
    path = write_study(tmp_path, weights, protect="steer")
    study = yaml.safe_load(path.read_text())
    study["steer"] |= {"strengths": [2], "kl_budget": 1e-9}
    path.write_text(yaml.safe_dump(study))
    run = planted.built(path, shared_home, "report")
    verdict = run.verified("finetune_verdict").result
    assert (verdict.outcome, verdict.headline.adapter) == ("nothing_qualifies", None)
    assert run.verified("dose_0_seed_1_adapter").key == run.verified("plain_adapter").key
    assert "Screening was not put to the test" in (run.verified("report").folder / "report.html").read_text()


def test_a_random_direction_that_follows_the_dose_with_either_sign_does_as_well():
    dose, draw = np.linspace(0, 1, 10), np.random.default_rng(0)
    pushes = np.stack([dose + draw.normal(0, 0.1, 10), -dose, dose, draw.normal(size=10)], axis=1)
    found = correlated(pushes, dose)
    assert found.figure.low < found.figure.value < found.figure.high < 1
    assert found.as_good == 2


def test_a_trait_that_never_changes_has_no_correlation():
    found = correlated(np.random.default_rng(0).normal(size=(6, 4)), np.zeros(6))
    assert (found.figure, found.random_median, found.as_good) == (None, None, 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"samples": 500}, "lower `finetune.screening.samples`"),
        ({"drop_at": 0.3}, "must be one of the `doses`"),
        ({"clean": [finetuned.conversation(f"w1 w{row}") for row in range(50)]}, "every sample has a reply"),
    ],
)
def test_check_refuses_a_test_that_cannot_work(tmp_path, weights, settings, message):
    refused = command("check", write_study(tmp_path, weights, **settings))
    assert refused.exit_code == 2
    assert message in " ".join(refused.output.split())
