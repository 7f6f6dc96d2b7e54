"""The criteria of a monitor's verdict, and the threshold that must meet them."""

import numpy as np
import pytest

from trimtab.assets.reporting import graph_of
from trimtab.evaluate.nights import worse_figures
from trimtab.kinds.monitor import verdict
from trimtab.kinds.monitor.kind import MONITOR
from trimtab.kinds.monitor.length import against_length
from trimtab.kinds.monitor.spec import Monitoring
from trimtab.kinds.monitor.verdict import MonitorHeadline, MonitorVerdict
from trimtab.methods.monitors.thresholds import threshold_between, threshold_for
from trimtab.stats.intervals import mean_interval
from trimtab.study.loading import load_study

DEFAULTS = Monitoring()
LIMIT = DEFAULTS.negatives_limit


def share(fired, groups):
    return mean_interval(1.0 * (np.arange(groups) < fired), [str(group) for group in range(groups)], (0, 1))


def on_negatives(fired, groups):
    return verdict.few_alarms_on_negatives(share(fired, groups), groups, LIMIT)


@pytest.mark.parametrize(
    ("fired", "groups", "state"), [(5, 19, "failed"), (0, 19, "unclear"), (4, 50, "unclear"), (4, 200, "passed")]
)
def test_the_limit_on_a_studys_own_negatives_applies_to_the_upper_bound(fired, groups, state):
    assert on_negatives(fired, groups).state == state


def test_too_few_negatives_with_no_alarm_are_told_how_many_it_takes():
    reason = on_negatives(0, 19).reason
    assert "nothing went wrong" in reason
    assert "takes 36 groups" in reason
    assert "nothing went wrong" not in on_negatives(1, 19).reason


def test_the_groups_that_are_said_to_be_needed_are_just_enough():
    study = load_study("frustration").study
    section = graph_of(study).sections[MONITOR]
    needed = {need.criterion: need.groups for need in section.groups_needed}
    positives, negatives, ordinary = needed["Groups"], needed["Own negatives"], needed["False alarms"]

    def on_ordinary(groups):
        aim = study.monitor.false_alarms
        return verdict.few_false_alarms(share(0, groups), groups, aim, aim * DEFAULTS.tolerance)

    assert on_negatives(0, negatives).state == "passed" != on_negatives(0, negatives - 1).state
    assert on_ordinary(ordinary).state == "passed" != on_ordinary(ordinary - 1).state
    assert verdict.recall_above_limit(share(positives, positives), LIMIT).state == "passed"


@pytest.mark.parametrize(("caught", "state"), [(16, "failed"), (24, "unclear"), (40, "passed")])
def test_a_monitor_must_catch_more_than_it_may_fire_on(caught, state):
    assert verdict.recall_above_limit(share(caught, 200), LIMIT).state == state


def test_a_night_notices_more_alarms_on_the_studys_own_negatives():
    def with_alarms(alarms):
        figures = {"auroc": None, "recall": share(50, 50), "false_alarms": share(0, 200), "on_negatives": alarms}
        headline = MonitorHeadline(layer=1, pooling="max", threshold=0, **figures)
        evidence = {"direction": "", "sets": {}, "sizes": {}, "cascade": None, "judge": None}
        return MonitorVerdict(outcome="supported", criteria=[], headline=headline, **evidence)

    ((_, sentence),) = worse_figures(with_alarms(share(0, 50)), with_alarms(share(20, 50)))
    assert "own negatives went from" in sentence
    assert not list(worse_figures(with_alarms(None), with_alarms(share(20, 50))))  # As an earlier release stored it.


@pytest.mark.parametrize("sign", [1, -1])
def test_a_monitor_must_beat_length_whichever_class_is_longer(sign):
    generator = np.random.default_rng(0)
    labels = np.arange(100) % 2 == 0
    size = generator.normal(size=100) + 1.5 * labels
    lengths = {"tokens": generator.normal(size=100), "characters": sign * size}

    def criterion(scores):
        return verdict.beats_length(against_length(labels, scores, lengths, [str(row) for row in range(100)]))

    assert criterion(size).state == "failed"
    assert "in characters" in criterion(size).reason
    assert criterion(size + 0.1 * (np.arange(100) == 0)).state != "passed"
    assert criterion(size + 3 * labels).state == "passed"


def test_a_threshold_from_few_negatives_lets_a_good_monitor_pass_with_the_fewest_groups():
    """With 36 held-out negatives none may fire, and the highest of 36 others would be topped half the time."""
    draws = np.random.default_rng(0).normal(size=(400, 4, 36))
    clear, clear_at_highest, recalls = [], [], []
    for negatives, positives, new_negatives, new_positives in draws + np.array([[0], [6], [0], [6]]):
        threshold = threshold_between(negatives, positives, LIMIT)
        clear.append(new_negatives.max() <= threshold)
        clear_at_highest.append(new_negatives.max() <= negatives.max())
        recalls.append(np.mean(new_positives > threshold))
    assert np.mean(clear) > 0.9 > 0.6 > np.mean(clear_at_highest)
    assert np.mean(recalls) > 0.98


def test_a_threshold_from_many_negatives_is_not_raised_further():
    negatives = np.random.default_rng(0).normal(size=1000)
    assert threshold_between(negatives, negatives + 10, LIMIT) == threshold_for(negatives, LIMIT / 4)
