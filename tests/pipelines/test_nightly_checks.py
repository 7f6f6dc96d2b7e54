"""Each way in which a result can get worse fails a check of its own."""

from types import SimpleNamespace

import pytest

from trimtab.assets.night import NightlyEvaluation
from trimtab.assets.nightly import check_results
from trimtab.stats.intervals import Interval
from trimtab.stats.verdict import TrackedMetric


def verdict(effect, kl):
    def around(value):
        return Interval(value=value, low=value - 0.01, high=value + 0.01)

    metrics = {"The effect": TrackedMetric(around(effect), "lower", is_effect=True)}
    metrics["KL"] = TrackedMetric(around(kl), "higher")
    return SimpleNamespace(criteria=[], tracked=lambda: metrics)


@pytest.mark.parametrize(
    ("effect", "kl", "failed"), [(0.9, 0.1, []), (0.5, 0.1, ["effect_holds"]), (0.9, 0.5, ["no_more_damage"])]
)
def test_a_worse_figure_fails_only_its_own_check(effect, kl, failed):
    found = NightlyEvaluation(None, "study", "study.yaml")
    found.compare(verdict(0.9, 0.1), verdict(effect, kl))
    found.is_finished = True
    assert [result.check_name for result in check_results(found) if not result.passed] == failed
    assert len(found.failures) == len(failed)
