"""A probe must do better than one that reads only the length of the text."""

import numpy as np
import polars as pl
import pytest
import reports
import tiny
from probed import OTHER, USED, built, texts, write

from trimtab.core.example import Example, Prompt
from trimtab.evaluate.probe_dataset import ProbeDataset
from trimtab.evaluate.probe_length import compare_with_length, measures_of
from trimtab.evaluate.probe_scores import scored
from trimtab.methods.length_probe import cross_validated, fit_length_probe
from trimtab.methods.probes import BINARY, Labelled, Task
from trimtab.model.tokens import Encoder


def test_a_probe_that_does_no_better_than_length_is_not_supported_and_the_report_says_why(
    tmp_path, weights, home, browser
):
    """The last word tells the class too, so both probes are perfect."""
    lines = [row | {"text": "w50 " * 8 * row["label"] + row["text"]} for row in texts(OTHER, USED, count=160)]
    report = built(write(tmp_path, weights, lines, probe={"layers": [2]}), home, "report")
    found = report.content["parts"]["probe_verdict"]
    states = {gate["name"]: gate["state"] for gate in found["gates"]}
    assert states == {"Probe": "passed", "Permuted labels": "passed", "Text length": "failed"}
    assert report.content["verdict"] == "not_supported"
    assert report.content["tries"] == {"probe": 1}
    page = report.page.read_text()
    assert "<th>length alone</th><td>1.00 (1.00 to 1.00)</td>" in page
    assert "so that each label has short and long ones alike" in page
    worked = reports.first_page(browser, report.page)["worked"]
    assert "It was not shown that it reads more than the length of a text." in worked


def test_a_span_is_measured_by_its_length_and_position_and_a_reply_beside_its_prompt():
    encoder = Encoder(tiny.tokenizer(None))
    span = Example("a", "a", Prompt("", chat=False), "w1 w2 w30 w4 w5 w6", True, (6, 12))
    assert measures_of(encoder, span) == [6, 6, 6, 18, 2, 2, 2, 6, 3, 2, 2, 7]
    reply = Example("b", "b", Prompt("w1 w2 w3", chat=False), " sorry", True)
    assert measures_of(encoder, reply) == [8, 6, 0, 14, 3, 1, 0, 4, 4, 1, 0, 5]


@pytest.mark.parametrize(
    ("task", "targets_of"),
    [
        (BINARY, lambda length: (abs(length - 20) > 8).astype(int)),
        (BINARY, lambda length: length % 2),
        (Task(("a", "b", "c")), lambda length: length // 7 % 3),
        (Task(("height",), numeric=True), lambda length: np.sin(length / 3)[:, None]),
    ],
    ids=["both extremes", "parity", "three classes", "a number"],
)
def test_the_probe_on_lengths_follows_any_shape(task, targets_of):
    generator = np.random.default_rng(0)
    lengths = generator.integers(1, 40, size=(3, 600, 2))
    train, select, heldout = (Labelled(split, targets_of(split[:, 1])) for split in lengths)
    probe = fit_length_probe(task, train, select)
    assert task.score(heldout.targets, probe(heldout.features)) > 0.95


def test_cross_validation_does_not_credit_length_with_remembering_a_group():
    generator = np.random.default_rng(0)
    groups = np.repeat(np.arange(40), 10)
    rows = Labelled(generator.permutation(40)[groups, None], generator.integers(2, size=40)[groups])
    probe = fit_length_probe(BINARY, rows, rows)
    assert BINARY.score(rows.targets, probe(rows.features)) > 0.95
    assert BINARY.score(rows.targets, cross_validated(probe, BINARY, rows, groups.astype(str))) < 0.65


def state_against_length(probe_signal, length_signal, *, informative_on_train):
    """The criterion's state, for two probes whose logits are the label times a signal, plus noise."""
    generator = np.random.default_rng(0)
    labels = np.arange(120) % 2
    table = pl.DataFrame({"group": map(str, range(120)), "label": labels == 1, "target": None, "start": None})
    heldout = ProbeDataset(table.cast({"target": pl.String}), BINARY)
    probe, length = (
        np.column_stack([np.zeros(120), signal * labels + generator.normal(size=120)])
        for signal in (probe_signal, length_signal)
    )
    return compare_with_length(heldout, probe, scored(heldout, probe), length, informative_on_train).criterion.state


def test_a_concept_that_length_only_partly_predicts_passes():
    assert state_against_length(3, 1, informative_on_train=True) == "passed"


def test_a_weak_probe_need_only_beat_chance_where_length_tells_nothing():
    assert state_against_length(0.4, 0, informative_on_train=False) == "passed"
    assert state_against_length(0.4, 0, informative_on_train=True) == "unclear"


def test_length_that_shows_only_on_heldout_rows_still_counts():
    assert state_against_length(1, 2, informative_on_train=False) == "failed"
