import numpy as np
import pytest
from scipy import stats

from trimtab.stats.layer_order import Answers, Curve, Peak, centre_of_gravity, curves_of, expected_layer, gaps_between

LAYERS = list(range(9))
ROWS, REFITS = 120, 5


def answers(draw, peak, height=1.0):
    """Rows differ in difficulty, and each train split moves the peak a little, as each refit's weights do again."""
    peaks = peak + 0.3 * draw.standard_normal() + 0.3 * draw.standard_normal((REFITS, 1))
    skill = height * np.exp(-((np.array(LAYERS) - peaks) ** 2) / 8)
    difficulty = draw.standard_normal(ROWS) + 0.4 * draw.standard_normal((len(LAYERS), ROWS))
    correct = skill[..., None] + 0.3 * draw.standard_normal((REFITS, len(LAYERS), ROWS)) > difficulty
    return Answers(correct, [str(row // 2) for row in range(ROWS)])


def ordered_pairs(tasks):
    peaks = {name: Peak.of(LAYERS, curve) for name, curve in curves_of(tasks).items()}
    return {(gap.earlier, gap.later) for gap in gaps_between(LAYERS, peaks) if gap.layers.low > 0}


def false_orders(studies):
    """How many of some suites find an order among six tasks that peak at the same layer, some of them faintly."""
    draw = np.random.default_rng(1)
    heights = (0.3, 0.5, 1, 1, 2, 2)
    suites = ({str(name): answers(draw, 4, height) for name, height in enumerate(heights)} for _ in range(studies))
    return sum(bool(ordered_pairs(suite)) for suite in suites)


def test_tasks_that_peak_apart_are_put_in_order():
    draw = np.random.default_rng(0)
    tasks = {"late": answers(draw, 7), "early": answers(draw, 1), "also early": answers(draw, 1)}
    assert ordered_pairs(tasks) == {("early", "late"), ("also early", "late")}


def test_tasks_that_peak_together_are_seldom_put_in_order():
    assert false_orders(20) <= 3


@pytest.mark.reproduce
def test_at_most_one_suite_in_twenty_finds_a_false_order():
    found = false_orders(400)
    print(f"\n{found} of 400 suites found an order where there is none")
    assert found <= stats.binom.ppf(0.975, 400, 0.05)


def test_tasks_on_the_same_groups_are_resampled_together():
    one = answers(np.random.default_rng(0), 4)
    one = Answers(one.correct[[0, 0]], one.groups)
    curves = curves_of({"one": one, "same": one, "apart": Answers(one.correct, [f"{name}'" for name in one.groups])})
    assert np.allclose(curves["one"].resampled, curves["same"].resampled)
    assert abs(np.corrcoef(curves["one"].resampled[:, 4], curves["apart"].resampled[:, 4])[0, 1]) < 0.1


def curve(scores, spread=0.001):
    return Curve(np.array(scores), scores + spread * np.random.default_rng(0).standard_normal((500, len(scores))))


def test_the_peak_is_the_centre_of_the_layers_above_the_average_and_a_flat_curve_has_none():
    assert Peak.of([0, 4, 8, 12], curve([0.4, 0.9, 0.7, 0.4])).value == pytest.approx((0.3 * 4 + 0.1 * 8) / 0.4)
    assert Peak.of([0, 4, 8], curve([1.0, 1.0, 1.0])) is None


def test_the_expected_layer_weights_each_layer_by_its_gain_and_needs_a_clear_gain():
    found = expected_layer([0, 2, 4, 6], curve([0.5, 0.8, 0.8, 0.9]))
    assert found.value == pytest.approx((0.3 * 2 + 0.1 * 6) / 0.4)
    assert 2.9 < found.low < found.value < found.high < 3.1
    assert expected_layer([0, 2, 4], curve([0.8, 0.8, 0.81], spread=0.02)) is None


def test_the_centre_of_gravity_is_as_uncertain_as_one_refit():
    found = centre_of_gravity([0, 10], np.array([[0.6, 0.4], [0.5, 0.5], [0.4, 0.6]]))
    assert (found.value, found.high) == pytest.approx((5, 5 + stats.t.ppf(0.975, 2)))
