"""Orders on circles and lines, the planes that they lie in, and the edit that turns a circle."""

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

from trimtab.methods.orders import LabelledPoints, Shape, label_means
from trimtab.methods.planes import find_plane
from trimtab.methods.turning import fit_rotation, random_planes

WEEK = Shape(7, cyclic=True)


def planted(shape, generator, width=24, noise=0.05):
    """The means of labels that lie on a shape, in a random plane, and that plane's axes."""
    axes = np.linalg.qr(generator.standard_normal((width, 2)))[0].T
    places = shape.places / shape.places.std(axis=0)
    return places @ axes + 3 + noise * generator.standard_normal((shape.labels, width)), axes


def rank_of_the_listed_order(train, heldout, shape):
    plane = find_plane(train, train, shape).plane
    examples = LabelledPoints(plane.coordinates(heldout), np.arange(shape.labels), shape)
    return examples.rank_among(shape.other_orders(9999, seed=0))


@pytest.mark.parametrize(("shape", "count"), [(WEEK, 360), (Shape(6, cyclic=True), 60), (Shape(5, cyclic=False), 60)])
def test_every_distinct_order_is_tried_once(shape, count):
    points = np.random.default_rng(0).standard_normal((shape.labels, 2))
    orders = np.concatenate([[np.arange(shape.labels)], shape.other_orders(9999, seed=0)])
    assert shape.distinct_orders == count == len(np.unique(shape.explained(points, orders).round(12)))


@pytest.mark.parametrize("cyclic", [True, False])
def test_the_fit_is_the_r2_of_a_regression_on_the_shape(cyclic):
    labels = np.tile(np.arange(7), 30)
    angles = 2 * np.pi * labels / 7
    features = np.stack([np.cos(angles), np.sin(angles)] if cyclic else [labels, labels**2], axis=1)
    generator = np.random.default_rng(0)
    points = features @ generator.standard_normal((2, 2)) + generator.standard_normal((len(labels), 2))
    predicted = LinearRegression().fit(features, points).predict(features)
    expected = r2_score(points, predicted, multioutput="variance_weighted")
    assert LabelledPoints(points, labels, Shape(7, cyclic)).fit == pytest.approx(expected)


@pytest.mark.parametrize("shape", [WEEK, Shape(12, True), Shape(60, True), Shape(6, False), Shape(30, False)], ids=str)
def test_a_planted_order_is_found_from_shuffled_labels(shape):
    generator = np.random.default_rng(0)
    means, _ = planted(shape, generator, noise=0.01)
    shuffle = generator.permutation(shape.labels)
    found = find_plane(means[shuffle], means[shuffle], shape)
    assert shape.standard_form(shuffle[found.order]).tolist() == list(range(shape.labels))


def test_a_circle_is_found_behind_a_larger_first_component():
    means, axes = planted(WEEK, np.random.default_rng(0))
    elsewhere = np.linalg.svd(axes)[2][2]
    means += 6 * np.cos(4 * np.pi * np.arange(7) / 7)[:, None] * elsewhere
    found = find_plane(means, means, WEEK)
    assert found.components == (2, 3)
    assert found.order.tolist() == list(range(7))


def test_an_order_that_means_nothing_ranks_in_the_best_twentieth_one_time_in_twenty_though_some_order_fits():
    generator = np.random.default_rng(0)
    ranks, best_fits = [], []
    for _ in range(300):
        words = generator.standard_normal((7, 16))  # The held-out texts have the very same words.
        ranks.append(rank_of_the_listed_order(words, words, WEEK))
        found = find_plane(words, words, WEEK)
        best_fits.append(LabelledPoints(found.plane.coordinates(words)[found.order], np.arange(7), WEEK).fit)
    assert 6 <= np.sum(np.array(ranks) <= 18) <= 25  # 15 are expected.
    assert np.median(best_fits) > 0.75


def test_a_resample_that_lacks_a_label_still_has_a_fit():
    examples = LabelledPoints(WEEK.places, np.arange(7), WEEK)
    assert examples.fit_of(np.array([0, 0, 1, 2, 3, 3, 6])) == pytest.approx(1)


def test_labels_that_do_not_differ_have_the_last_rank():
    means = np.tile(np.random.default_rng(0).standard_normal(16), (7, 1))
    assert find_plane(means, means, WEEK).size == 0
    assert rank_of_the_listed_order(means, means, WEEK) == 360


def test_a_turn_takes_each_label_to_a_later_one_and_spares_other_tokens_and_a_placebo_is_as_large():
    generator = np.random.default_rng(0)
    means, _ = planted(WEEK, generator, noise=0)
    labels = np.tile(np.arange(7), 40)
    labelled = means[labels] + 0.02 * generator.standard_normal((len(labels), 24))
    # Other tokens lie away from the circle's centre, where turning the plane itself would move them far.
    others = means[0] + generator.standard_normal(24) + 0.02 * generator.standard_normal((500, 24))
    plane = find_plane(*[label_means(labelled, labels, 7)] * 2, WEEK).plane
    rotation = fit_rotation(plane, WEEK, labelled, labels, others, "cpu")

    def change(rotation, stream):
        (step,) = rotation.edit(0, 2 / 7).steps
        return (step.beta - step.alpha * (stream - step.centre) @ step.read.T) @ step.write

    assert means + change(rotation, means) == pytest.approx(np.roll(means, -2, axis=0), abs=0.03)
    assert np.abs(change(rotation, others)).mean() < 0.02
    for axes in random_planes(labelled, labels, 3, seed=0):
        real, placebo = change(rotation, labelled), change(rotation.in_plane(axes), labelled)
        assert np.linalg.norm(placebo, axis=1) == pytest.approx(np.linalg.norm(real, axis=1), rel=1e-3)
        assert np.abs(placebo - real).mean() > 0.2
