"""A monitor that is retested while the model has another study's edit."""

from pathlib import Path

import pytest
from commands import result_of

import trimtab

CONVERSATION = [{"role": "user", "content": "w1 w2 w3"}, {"role": "assistant", "content": "w4 w5 w6"}]


def score_of(target):
    (scanned,) = trimtab.load_monitor(target).scan([CONVERSATION])
    return scanned.score


def test_an_edit_that_writes_what_a_monitor_reads_fails_its_retest(results, served_home):
    retest = results["retest"]
    assert (retest["study"], retest["verdict"]) == ("watch_under_sad", "not_supported")
    assert results["monitor"]["verdict"] == "supported"
    assert retest["monitor"]["false_alarms"]["low"] > results["monitor"]["monitor"]["false_alarms"]["high"]
    assert retest["monitor"]["threshold"] == results["monitor"]["monitor"]["threshold"]
    assert retest["retest"]["retested"]["edit"] == "sad"
    assert "with the edit of sad" in Path(retest["report"]).read_text()


def test_an_edit_after_the_monitors_layer_leaves_it_supported(results, served_home):
    assert results["retest_late"]["verdict"] == "supported"
    assert results["retest_late"]["monitor"]["recall"] == results["monitor"]["monitor"]["recall"]


def test_a_scan_with_the_retest_reads_under_the_edit(results, served_home):
    assert score_of("watch_under_sad") > score_of("watch") + 0.01


def test_its_audit_leads_back_to_the_edit_and_it_passes_a_night(results, served_home):
    audit = result_of("audit", "watch_under_sad")
    assert audit["passed"]
    assert "choice" in str(audit)
    assert result_of("nightly", "watch_under_late")["nights"][0]["passed"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["sad", "--edit", "sad"], "only a monitor can be retested under an edit"),
        (["watch", "--edit", "watch"], "watch has no edit"),
        (["watch", "--edit", "sad", "--model", "other"], "Give either"),
        (["watch_under_sad", "--model", "other"], "sad --model MODEL\n  trimtab retest watch --edit"),
        (["watch"], "Give either"),
    ],
)
def test_other_requests_are_refused(results, served_home, arguments, words):
    assert words in result_of("retest", *arguments, code=2)["error"]
