"""Probes, extractors and erasers on synthetic data, where the truth is known."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.datasets import make_circles, make_moons
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.neural_network import MLPClassifier

from trimtab.methods import probe_controls
from trimtab.methods.erasers import ERASERS
from trimtab.methods.extractors import EXTRACTORS, Contrast
from trimtab.methods.probes import PROBES, Labelled, Task, mlp, tuned
from trimtab.methods.structure import Sentence, fit_structure, uuas

BINARY = Task(("no", "yes"))


def cosine(a, b):
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def planted(seed=0, count=2000, width=16, gap=2):
    generator = np.random.default_rng(seed)
    direction, labels = generator.normal(size=width), generator.integers(2, size=count)
    features = generator.normal(size=(count, width)) + 5 + gap * np.outer(labels, direction) / np.linalg.norm(direction)
    return features.astype(np.float32), labels, direction


def thirds(features, labels):
    return [Labelled(features[i::3], labels[i::3]) for i in range(3)]


def heldout_score(features, labels, task=BINARY):
    train, select, test = thirds(features, labels)
    return task.score(test.targets, tuned("logistic", task, train, select).probe(test.features))


@pytest.mark.parametrize("method", PROBES)
def test_a_probes_weights_recover_a_planted_direction(method):
    features, labels, direction = planted()
    assert cosine(PROBES[method](features, labels, BINARY, 10).direction, direction) > 0.97


def test_walking_along_the_direction_raises_the_probability_steadily():
    features, labels, direction = planted()
    walk = features.mean(axis=0) + np.outer(np.linspace(-3, 3, 25), direction / np.linalg.norm(direction))
    likely = softmax(PROBES["logistic"](features, labels, BINARY, 1)(walk), axis=1)[:, 1]
    assert (np.diff(likely) > 0).all()
    assert likely[0] < 0.02 < 0.98 < likely[-1]


def test_scores_equal_scikit_learns():
    generator = np.random.default_rng(0)
    outputs, labels, numbers = (
        generator.integers(5, size=(99, 2)),
        generator.integers(2, size=99),
        generator.random((99, 2)),
    )
    assert BINARY.score(labels, outputs) == pytest.approx(roc_auc_score(labels, outputs[:, 1] - outputs[:, 0]))
    assert Task(("x", "y"), numeric=True).score(numbers, outputs) == pytest.approx(r2_score(numbers, outputs))


def test_separability_rises_with_depth_in_a_network_trained_on_two_moons():
    stream, labels = make_moons(1500, noise=0.15, random_state=0)
    network = MLPClassifier((6, 6, 6), "tanh", learning_rate_init=0.01, max_iter=500, random_state=0).fit(
        stream, labels
    )
    scores = [heldout_score(stream, labels)]
    for weights, bias in zip(network.coefs_[:-1], network.intercepts_, strict=False):
        scores.append(heldout_score(stream := np.tanh(stream @ weights + bias), labels))
    assert (np.diff(scores) > -0.002).all()
    assert scores[0] < 0.97 < 0.995 < scores[-1]


def test_concentric_circles_defeat_the_linear_probe_and_not_the_mlp():
    features, labels = make_circles(900, noise=0.05, factor=0.5, random_state=0)
    train, _, test = thirds(features, labels)
    assert heldout_score(features, labels) < 0.6
    assert BINARY.score(test.targets, mlp(train.features, train.targets, BINARY)(test.features)) > 0.99


def test_an_mlp_memorises_a_control_task_and_a_linear_probe_cannot():
    generator, task = np.random.default_rng(0), Task(tuple("abcd"))
    words = generator.integers(200, size=3000)
    features = generator.normal(size=(200, 16))[words].astype(np.float32)
    control = probe_controls.control_targets(words.astype(str).tolist(), np.arange(4))
    train, _, test = thirds(features, control)
    assert task.score(test.targets, mlp(train.features, train.targets, task)(test.features)) > 0.95
    assert heldout_score(features, control, task) < 0.55


def test_labels_compress_only_where_the_features_carry_them():
    features, labels, _ = planted(gap=4)
    assert probe_controls.compression(BINARY, Labelled(features, labels), 10, 0) > 4
    assert probe_controls.compression(BINARY, Labelled(features, labels[::-1]), 10, 0) == pytest.approx(1, abs=0.05)


def test_the_expected_layer_is_where_the_score_is_gained():
    assert probe_controls.expected_layer([0, 1, 2, 3, 4], [0.5, 0.5, 0.7, 0.6, 0.9]) == pytest.approx(3)


def test_a_redundant_concept_survives_one_projection_but_not_inlp_or_leace():
    """It is written to three coordinates of unequal noise, and a probe leans on the cleanest."""
    generator = np.random.default_rng(0)
    labels = generator.integers(2, size=6000)
    features = generator.normal(size=(6000, 24)) * np.r_[0.1, 0.5, 1, np.ones(21)]
    features[:, :3] += labels[:, None]
    train, select, _ = thirds(features, labels)
    left = {name: heldout_score(ERASERS[name](train, select, BINARY, 1)(features), labels) for name in ERASERS}
    assert left["projection"] > 0.8
    assert max(left["inlp"], left["leace"]) < 0.55


def test_three_classes_are_erased_at_rank_two_and_erasing_twice_changes_nothing():
    generator, task = np.random.default_rng(0), Task(tuple("abc"))
    labels = generator.integers(3, size=900)
    train = Labelled(generator.normal(size=(900, 12)) + 2 * generator.normal(size=(3, 12))[labels], labels)
    erasure = ERASERS["leace"](train, train, task, 1)
    erased = erasure(train.features)
    assert len(erasure.read) == 2
    assert np.ptp([erased[labels == label].mean(axis=0) for label in range(3)], axis=0).max() < 1e-4
    np.testing.assert_allclose(erasure(erased), erased, atol=1e-4)


@pytest.mark.parametrize("method", ["lat", "ccs", "logistic", "mean_difference"])
def test_an_extractor_points_at_the_concept_and_swapping_labels_negates_it(method):
    for seed in range(20):
        generator = np.random.default_rng(seed)
        direction, labels = generator.choice([-1, 1], 16) / 4, np.arange(600) % 2 == 0
        shared = np.repeat(generator.normal(size=(300, 16)), 2, axis=0)
        activations = shared + 0.3 * generator.normal(size=(600, 16)) + 3 * np.outer(labels, direction)
        assert cosine(EXTRACTORS[method](Contrast(activations, labels)), direction) > 0.95
        assert cosine(EXTRACTORS[method](Contrast(activations, ~labels)), direction) < -0.95


def test_the_structural_probe_finds_planted_trees():
    """A word lies one orthogonal step from its head, so squared distance is distance in the tree. Noise hides that."""
    generator, sentences, features = np.random.default_rng(0), [], []
    for _ in range(120):
        heads, places = [0, *(int(generator.integers(i)) + 1 for i in range(1, 8))], np.zeros((8, 8))
        for word, axis in zip(range(1, 8), generator.permutation(8), strict=False):
            places[word] = places[heads[word] - 1] + np.eye(8)[axis]
        sentences.append(Sentence("", ["w"] * 8, heads, list(range(8 * len(sentences), 8 * len(sentences) + 8))))
        features.append(np.hstack([places, generator.normal(size=(8, 16))]))
    features = np.vstack(features).astype(np.float32)
    assert uuas(sentences[80:], features) < 0.5
    assert uuas(sentences[80:], features @ fit_structure(sentences[:80], features, 12, 0)) > 0.95
