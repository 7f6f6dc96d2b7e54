"""The verdict is rarely positive on nothing, and nearly always on a planted effect."""

from collections import Counter
from itertools import product

import numpy as np
import planted
import pytest
import tiny
from scipy import stats

from trimtab.kinds.steer import controls
from trimtab.methods import placebos
from trimtab.stats.intervals import groups_to_rule_out, mean_interval, placebo_p

EVERY_WORD = planted.PLAIN + planted.SAD
NULLS = ("text", "logprob", "real pairs to select on")
EDITS = {"add": {}, "ablate": {"edit": "ablate", "goal": "decrease"}}


@pytest.fixture(scope="module")
def models(tmp_path_factory, weights):
    """By the edit. The model that is ablated writes the planted words to begin with."""
    return {"add": weights, "ablate": tiny.save(tmp_path_factory.mktemp("sad"), planted.sad_model())}


def null_study(folder, models, edit, seed, **more):
    """Both sides of every pair are drawn alike. Every layer is searched, and the seeds take the nulls in turn."""
    lines = planted.rows(seed=seed, positive=EVERY_WORD, negative=EVERY_WORD)
    steer, keys, null = EDITS[edit] | {"layers": [0, 1, 2, 3, 4]} | more, {}, NULLS[seed % len(NULLS)]
    if null == "logprob":
        steer["behaviour"] = "logprob"
    if null == "real pairs to select on":  # The hardest: selection has a true signal, though fitting has none.
        folder.mkdir()
        fitted = {line["prompt"] for line in lines}
        judged = [line for line in planted.rows(160, seed + 1000) if line["prompt"] not in fitted]
        keys["prompts"] = str(planted.write_csv(folder / "judged.csv", judged))
    return planted.write_study(folder, models[edit], lines, steer=steer, seed=seed, **keys)


def verdicts(paths, home):
    return [planted.built(path, home).verified("verdict").result for path in paths]


def null_verdicts(folder, models, home, edit, seeds):
    return verdicts((null_study(folder / str(seed), models, edit, seed) for seed in seeds), home)


@pytest.mark.reproduce
@pytest.mark.parametrize("edit", EDITS)
def test_no_more_null_studies_are_supported_than_a_rate_of_one_in_twenty_explains(tmp_path, models, home, edit):
    found = null_verdicts(tmp_path, models, home, edit, range(200))
    outcomes = Counter(verdict.outcome for verdict in found)
    beat_their_placebos = sum(verdict.placebo_p == 0.05 for verdict in found)
    print(f"\nNull, {edit}: {dict(outcomes)}; {beat_their_placebos} beat their placebos")
    assert max(outcomes["supported"], beat_their_placebos) <= stats.binom.ppf(0.95, 200, 0.05)


@pytest.mark.reproduce
def test_no_more_null_studies_that_learn_are_supported_than_one_in_twenty_explains(tmp_path, models, home):
    """Each method takes its turn with each kind of edit, and with each null."""
    turns = list(product(EDITS, ("reft", "vector")))
    paths = []
    for seed in range(100):
        edit, method = turns[seed % len(turns)]
        paths.append(null_study(tmp_path / str(seed), models, edit, seed, learn=method))
    found = verdicts(paths, home)
    outcomes = Counter(verdict.outcome for verdict in found)
    beat_their_placebos = [seed for seed, verdict in enumerate(found) if verdict.placebo_p == 0.05]
    print(f"\nNull, learned: {dict(outcomes)}; the seeds {beat_their_placebos} beat their placebos")
    assert max(outcomes["supported"], len(beat_their_placebos)) <= stats.binom.ppf(0.95, 100, 0.05)


def placebos_are_strong(found):
    """A few studies cannot show a rate of 5%. They can show that placebos do what a searched null direction does."""
    arms = [(verdict.arms[0], placebo) for verdict in found for placebo in verdict.arms[1:]]
    kl_ratio = np.median([placebo.kl.value / edit.kl.value for edit, placebo in arms])
    gain = np.mean([placebo.effect.change.value for _, placebo in arms])
    supported = sum(verdict.outcome == "supported" for verdict in found)
    print(f"\nPlacebos spend {kl_ratio:.2f} of the edit's KL and gain {gain:.2f}; {supported} supported")
    # On these seeds the placebos gain 0.08, and weakened ones 0.04 or less.
    return supported <= 1 and kl_ratio > 0.8 and gain > 0.06


SCORED_ON_TEXT = (0, 2, 3, 5)


def test_a_few_null_studies_meet_placebos_as_strong_as_themselves(tmp_path, models, home):
    assert placebos_are_strong(null_verdicts(tmp_path, models, home, "add", SCORED_ON_TEXT))


WEAKENINGS = {
    "half the KL": (controls, "_targets", lambda edit_kl, _: [edit_kl / 2]),
    "no search": (controls, "_pools_of", lambda every, _: [[one] for one in every[:: len(every) // 19]]),
    "no covariance": (
        placebos,
        "random_units",
        lambda train, count, generator: placebos.units_of(generator.standard_normal((count, tiny.WIDTH))),
    ),
}


@pytest.mark.reproduce
@pytest.mark.parametrize("weakening", WEAKENINGS)
def test_those_few_studies_notice_weakened_placebos(tmp_path, models, home, monkeypatch, weakening):
    monkeypatch.setattr(*WEAKENINGS[weakening])
    assert not placebos_are_strong(null_verdicts(tmp_path, models, home, "add", SCORED_ON_TEXT))


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize(("count", "fewest"), [(2, 2), pytest.param(100, 90, marks=pytest.mark.reproduce)])
def test_planted_effects_are_supported(tmp_path, models, home, edit, count, fewest):
    paths = (
        planted.write_study(tmp_path / str(seed), models[edit], planted.rows(seed=seed), steer=EDITS[edit], seed=seed)
        for seed in range(100, 100 + count)
    )
    found = verdicts(paths, home)
    unmet = Counter(one.name for verdict in found for one in verdict.criteria if one.state != "passed")
    supported = sum(verdict.outcome == "supported" for verdict in found)
    print(f"\nPlanted, {edit}: {supported} of {count} supported. Unmet criteria: {dict(unmet)}")
    assert supported >= fewest


@pytest.mark.parametrize("trials", [300, pytest.param(2000, marks=pytest.mark.reproduce)])
@pytest.mark.parametrize("groups", [12, 60])
@pytest.mark.parametrize("kind", ["normal", "binary", "probability", "skewed"])
def test_intervals_cover_the_truth_on_grouped_data(kind, groups, trials):
    generator, covered = np.random.default_rng(groups), 0
    for _ in range(trials):
        group = np.repeat(np.arange(groups), generator.integers(1, 9, groups))
        latent = generator.normal(size=groups)[group] + generator.normal(size=len(group))
        values, truth, bounds = {
            "normal": (latent, 0, None),
            "binary": ((latent > 0.5) * 1.0, stats.norm.sf(0.5 / np.sqrt(2)), (0, 1)),
            "probability": (stats.norm.cdf(latent / 20), 0.5, (0, 1)),
            "skewed": (np.exp(latent / 3), np.exp(1 / 9), None),
        }[kind]
        found = mean_interval(values, group.astype(str), bounds)
        covered += found.low <= truth <= found.high
    print(f"\nCoverage, {kind}, {groups} groups: {covered / trials:.1%}")
    assert 0.90 <= covered / trials <= 0.98


def test_a_few_replies_with_no_failure_do_not_prove_that_there_is_none():
    assert mean_interval(np.zeros(10), list("abcdefghij"), (0, 1)).high == pytest.approx(0.31, abs=0.01)
    enough = groups_to_rule_out(0.1)
    highs = [
        mean_interval(np.zeros(count), np.arange(count).astype(str), (0, 1)).high for count in (enough - 1, enough)
    ]
    assert highs[0] > 0.1 >= highs[1]


def test_ties_and_unmeasured_placebos_count_against_the_edit():
    assert placebo_p(1, [0] * 19) == 0.05
    assert placebo_p(1, [1, float("nan"), *[0] * 17]) == 0.15
