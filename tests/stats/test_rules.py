"""A result of an earlier release is held to the criteria and the measure that it was judged on."""

import pytest

from trimtab.core.errors import BadInput
from trimtab.evaluate.nights import unmet_criteria
from trimtab.graph.replay import compared
from trimtab.kinds.earlier_releases import OCCASIONAL_CRITERIA, upgraded_settings
from trimtab.methods.scorers.pairs import Fork, Letter
from trimtab.pipelines.replaying import _explained
from trimtab.stats.rules import RULES, on_the_criteria_of
from trimtab.stats.verdict import Criterion, Verdict, judged

TOO_FEW = "5 held-out groups are too few to tell; it takes 10."
LOGPROB = "the log-probability per token of the positive reply over the negative one"


def verdict(groups=40, **states):
    criteria = [Criterion(name, state, name) for name, state in states.items()]
    outcome, criteria = judged(criteria, groups, by_chance=["Effect"])
    return Verdict(outcome=outcome, criteria=criteria)


@pytest.mark.parametrize(
    ("tonight", "outcome", "unmet"),
    [
        ({"Effect": "passed", "KL": "passed"}, "supported", []),
        ({"Effect": "passed", "KL": "failed"}, "not_supported", ["KL"]),
        ({"Scores": "unclear", "KL": "passed"}, "inconclusive", ["Scores"]),
        ({"groups": 5, "Effect": "failed", "KL": "passed"}, "inconclusive", [TOO_FEW, "Effect"]),
        ({"groups": 5, "Effect": "passed", "KL": "failed"}, "not_supported", [TOO_FEW, "KL"]),
    ],
)
def test_a_criterion_that_was_added_later_decides_nothing_and_all_others_still_do(tonight, outcome, unmet):
    accepted = verdict(Effect="passed", KL="passed")
    held = on_the_criteria_of(accepted, verdict(**tonight, Newer="failed"), OCCASIONAL_CRITERIA)
    assert (held.outcome, list(unmet_criteria(accepted, held))) == (outcome, unmet)


def stored(score, rules="0.2.0"):
    return {"rules": rules, "sections": {"steer": {}}, "about": {"reply_tokens": 32}, "sweep": {"score": score}}


def test_an_earlier_study_keeps_its_reply_length_and_its_scorer():
    sizes = {"reply_tokens": 32}
    kept = {"sizes": sizes, "answering": False, "smallest_effect": 0}
    assert upgraded_settings({"steer": None}, stored(LOGPROB)) == {"steer": kept | {"behaviour": "logprob"}}
    assert upgraded_settings({"preset": "caa"}, stored(Letter().description))["steer"] == kept
    own = {"steer": {"behaviour": {"phrases": ["sorry"]}, "sizes": {"kl_tokens": 4}}}
    upgraded = upgraded_settings(own, stored(Fork().description))["steer"]
    assert upgraded == kept | {"behaviour": {"phrases": ["sorry"]}, "sizes": {"kl_tokens": 4, **sizes}}
    assert upgraded_settings({"steer": None}, stored(LOGPROB, RULES)) == {"steer": None}


def test_a_replay_that_differs_from_an_earlier_result_says_that_the_rules_differ():
    comparisons = [compared("Same", 1, 1, 0.1), compared("Other", 1, 2, 0.1)]
    same, other = _explained(iter(comparisons), "0.2.0")
    assert same == comparisons[0]
    assert not other.passed
    assert "under the rules of trimtab 0.2.0" in other.statement
    assert list(_explained(iter(comparisons), RULES)) == comparisons

    def refused():
        yield comparisons[0]
        raise BadInput("Today's method refuses these rows.")

    with pytest.raises(BadInput, match=r"under the rules of trimtab 0\.2\.0"):
        list(_explained(refused(), "0.2.0"))
