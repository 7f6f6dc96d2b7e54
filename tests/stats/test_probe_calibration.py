"""A probe is rarely supported when its labels mean nothing, and nearly always when the model holds the concept."""

import random

import numpy as np
import planted
import probed
import pytest
from scipy import stats

from trimtab.kinds.probe import controls, fit

EVERY_WORD = planted.PLAIN + planted.SAD
ROWS = 240
ROWS_IN_A_GROUP = 3


@pytest.fixture(autouse=True)
def without_what_decides_nothing(monkeypatch):
    """The MLP and the baselines only give remarks, and would take most of each study's time."""

    def no_mlp(features, targets, task, device):
        return lambda new: np.zeros((len(new), len(task.names)))

    monkeypatch.setattr(fit, "mlp", no_mlp)
    monkeypatch.setattr(controls, "mlp", no_mlp)
    monkeypatch.setattr(controls.Controls, "baselines", lambda *_: [])


def lines_of(seed, last_words, extra_words=lambda draw, label: 0):
    """Texts with coin-flip labels. With an odd seed they come in groups, which share a label and their last words.

    `last_words` gives, for each label, the words that may end a text.
    """
    draw = random.Random(seed)
    group_size = ROWS_IN_A_GROUP if seed % 2 else 1
    lines = []
    for group in range(ROWS // group_size):
        label = draw.randrange(2)
        opening_length = draw.randint(4, 8) + extra_words(draw, label)
        ending = [*draw.choices(planted.PLAIN, k=2), draw.choice(last_words[label])]
        for _ in range(group_size):
            words = [*draw.choices(planted.PLAIN, k=opening_length), *ending]
            lines.append({"text": " ".join(words), "label": label, "topic": f"topic {group}"})
    return lines


def verdicts(folder, weights, home, count, *how):
    """The verdicts of `count` studies, in each of which the select split chooses between two layers."""
    keys = {"data": {"path": "rows.csv", "group": "topic"}, "probe": {"layers": [1, 3]}}
    found = []
    for seed in range(count):
        path = probed.write(folder / str(seed), weights, lines_of(seed, *how), seed=seed, **keys)
        found.append(probed.built(path, home, "probe_verdict").result)
    return found


def supported(found):
    return sum(verdict.outcome == "supported" for verdict in found)


def most_by_chance(count):
    """The most positives among `count` studies that a true rate of 5% explains."""
    return stats.binom.ppf(0.95, count, 0.05)


@pytest.mark.parametrize("count", [4, pytest.param(200, marks=pytest.mark.reproduce)])
def test_null_probes_are_rarely_supported(tmp_path, weights, home, count):
    found = verdicts(tmp_path, weights, home, count, [EVERY_WORD, EVERY_WORD])
    beat_permutations = sum(verdict.p <= 0.05 for verdict in found)
    print(f"\nNull probes: {supported(found)} of {count} supported; {beat_permutations} have p <= 0.05")
    assert supported(found) <= most_by_chance(count)

    # A few verdicts cannot show that the controls are weak, but their scores can. With labels that mean nothing, the
    # probe is one more draw from its controls, so they must be centred on chance and stray from it as far as it does.
    control_errors = np.array([verdict.permuted for verdict in found]) - 0.5
    probe_errors = np.array([verdict.score.value for verdict in found]) - 0.5
    ratio_of_variances = np.mean(probe_errors**2 / np.mean(control_errors**2, axis=1))
    assert ratio_of_variances < stats.chi2.ppf(0.999, count) / count
    assert abs(control_errors.mean()) < 0.03


@pytest.mark.parametrize(("count", "fewest"), [(2, 2), pytest.param(100, 90, marks=pytest.mark.reproduce)])
def test_planted_concepts_are_supported(tmp_path, weights, home, count, fewest):
    """The concept's texts are a little longer too, so the probe has to beat a length that tells something."""
    last_words = [planted.PLAIN, planted.SAD]
    found = verdicts(tmp_path, weights, home, count, last_words, lambda draw, label: label * draw.randrange(2))
    print(f"\nPlanted concepts: {supported(found)} of {count} supported")
    assert supported(found) >= fewest
