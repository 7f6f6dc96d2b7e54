"""Thresholds by length, and what a verdict says about each length."""

import numpy as np
import pytest

from trimtab.kinds.monitor import by_length
from trimtab.kinds.monitor.by_length import Trial
from trimtab.methods.monitors import AlarmRule
from trimtab.methods.monitors.calibration import at_least, calibrated, scores_of
from trimtab.methods.monitors.thresholds import threshold_for

HIGHEST = AlarmRule(0, "max", 1, "all", False)
LIMIT = 0.05


def traces(draw, count, tokens):
    """The running maximum of independent values, which rises with length though no text shows anything."""
    return list(np.maximum.accumulate(draw.normal(size=(count, tokens)), axis=1))


def share_fired(rule, texts):
    return (scores_of(rule, texts) > rule.threshold).mean()


@pytest.mark.parametrize("long_texts", [16, 600])
def test_thresholds_by_length_keep_their_rate_on_long_texts_where_one_threshold_does_not(long_texts):
    draw = np.random.default_rng(0)
    short, new = traces(draw, 1000, 30), traces(draw, 400, 4000)
    rates = [share_fired(calibrated(HIGHEST, short, traces(draw, long_texts, 4000), 0.05), new) for _ in range(5)]
    assert 0.005 < np.mean(rates) < 0.06
    one_threshold = threshold_for(scores_of(HIGHEST, short), 0.05)
    assert (scores_of(HIGHEST, new) > one_threshold).mean() > 0.9


def test_a_higher_threshold_later_in_a_text_takes_no_alarm_back():
    draw = np.random.default_rng(0)
    rule = calibrated(HIGHEST, traces(draw, 500, 30), traces(draw, 50, 1000), 0.05)
    barely = rule.threshold + 0.01
    assert rule.raises[0][1] > 0.01
    assert share_fired(rule, [np.full(1000, barely)]) == 1
    assert share_fired(rule, [np.r_[np.zeros(200), np.full(800, barely)]]) == 0


def test_raising_the_first_threshold_leaves_higher_ones_where_they_are():
    rule = at_least(AlarmRule(0, "max", 1, "all", False, threshold=1, raises=((129, 0.5), (513, 3))), 2)
    assert [rule.threshold + amount for _, amount in rule.raises] == [2, 4]


def trials(count, tokens, fired=0):
    return [Trial.of(f"{tokens} {index}", tokens, np.array([index < fired])) for index in range(count)]


@pytest.mark.parametrize(
    ("long_texts", "fired", "covered", "state"),
    [
        (200, 0, True, "passed"),
        (100, 20, True, "failed"),
        (40, 0, True, "unclear"),
        (5, 0, False, "passed"),
        (5, 5, False, "failed"),
    ],
)
def test_false_alarms_on_long_texts_cannot_hide_among_short_ones(long_texts, fired, covered, state):
    rows = by_length.by_length(trials(300, 20) + trials(long_texts, 3000, fired), trials(20, 20, 20), [], LIMIT)
    assert [row.covered for row in rows] == [True, False, False, covered]
    assert by_length.few_false_alarms_by_length(rows, LIMIT).state == state
    assert ("more than 128 tokens" in by_length.uncovered_lengths(rows)) is not covered


def test_a_monitor_must_catch_positives_at_each_length_that_its_traffic_has():
    ordinary, short = trials(300, 20) + trials(100, 3000), trials(50, 20, 50)
    assert by_length.lengths_to_add(ordinary, short, LIMIT) == [3000]
    for caught, passes in ((40, True), (0, False)):
        rows = by_length.by_length(ordinary, short + trials(50, 3000, caught), [], LIMIT)
        assert (by_length.enough_recall_by_length(rows, 0.1).state == "passed") is passes


def test_the_tokens_to_an_alarm_count_from_the_buried_example():
    is_alarm = np.arange(20) >= 12
    assert Trial.of("a", 20, is_alarm, start=10).delay == 3
    assert Trial.of("a", 20, is_alarm, start=15).delay is None
