"""The verdict is rarely positive on nothing, and nearly always on a planted effect."""

import numpy as np
import planted
import pytest
from scipy import stats

from trimtab.stats.intervals import mean_interval, placebo_p

EVERY_WORD = planted.PLAIN + planted.SAD


def null_study(folder, weights, seed, kind):
    """Both sides of every pair are drawn alike. Every layer is searched."""
    lines = planted.rows(seed=seed, positive=EVERY_WORD, negative=EVERY_WORD)
    steer, keys = {"layers": [0, 1, 2, 3, 4]}, {}
    if kind == "logprob":
        steer["behaviour"] = "logprob"
    if (
        kind == "real pairs to select on"
    ):  # The hardest: selection has a true signal to exploit, though fitting has none.
        folder.mkdir()
        fitted = {line["prompt"] for line in lines}
        judged = [line for line in planted.rows(160, seed + 1000) if line["prompt"] not in fitted]
        keys["prompts"] = str(planted.write_csv(folder / "judged.csv", judged))
    return planted.write_study(folder, weights, lines, steer=steer, seed=seed, **keys)


def verdicts(paths, home):
    return [planted.built(path, home).verified("verdict").facts for path in paths]


@pytest.mark.parametrize("kind", ["text", "logprob", "real pairs to select on"])
@pytest.mark.parametrize(("count", "most"), [(5, 1), pytest.param(100, 10, marks=pytest.mark.reproduce)])
def test_null_studies_rarely_beat_their_placebos(tmp_path, weights, home, kind, count, most):
    found = verdicts((null_study(tmp_path / str(seed), weights, seed, kind) for seed in range(count)), home)
    ps = [one["placebo_p"] for one in found]
    print(f"\nNull, {kind}: {sum(p <= 0.05 for p in ps)} of {count} have p <= 0.05; mean p {np.mean(ps):.2f}")
    assert sum(p <= 0.05 for p in ps) <= most


@pytest.mark.parametrize(("count", "fewest"), [(5, 5), pytest.param(100, 90, marks=pytest.mark.reproduce)])
def test_planted_effects_are_supported(tmp_path, weights, home, count, fewest):
    paths = (planted.write_study(tmp_path / str(s), weights, planted.rows(seed=s), seed=s) for s in range(count))
    supported = sum(one["verdict"] == "supported" for one in verdicts(paths, home))
    print(f"\nPlanted: {supported} of {count} supported")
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


def test_ties_and_unmeasured_placebos_count_against_the_edit():
    assert placebo_p(1, [0] * 19) == 0.05
    assert placebo_p(1, [1, float("nan"), *[0] * 17]) == 0.15
