"""A report gives every try on its held-out rows, and their verdicts."""

import time

import planted

from trimtab.core.artifact import Evaluation
from trimtab.core.artifact import Tested as Choice
from trimtab.display.tries import remarks_on_tries


def test_new_placebos_are_a_try_whose_verdict_the_report_gives(tmp_path, weights, home):
    def report(seed, **steer):
        path = planted.write_study(tmp_path, weights, steer={"layers": [2], **steer}, seed=seed)
        return planted.built(path, home, "report").verified("report")

    first = report(0, tolerances={"kl": 0.01})
    assert "This is the only edit" in first.page.read_text()
    second = report(1)
    assert second.watched == first.watched
    assert second.facts["tries"] == {"edit": 2}
    assert second.facts["tried"] == [
        {"what": "edit", "draw": {"seed": 0, "placebos": 19}, "verdicts": ["not_supported"]},
        {"what": "edit", "draw": {"seed": 1, "placebos": 19}, "verdicts": ["supported"]},
    ]
    page = second.page.read_text()
    assert "This is the only edit" not in page
    assert "This edit has had 2 tries" in page
    assert "The verdicts: 1 not supported; 1 supported." in page
    assert "<td>seed: 0, placebos: 19</td>" in page
    entries = home.ledger.entries("")
    assert report(1).key == second.key
    assert home.ledger.entries("") == entries


def test_an_entry_of_an_earlier_release_has_the_tries_that_are_recalled_or_else_no_verdict(home):
    log, texts = home.heldout_log, ["a prompt"]
    for identity in ("recalled", "forgotten"):
        log.record("old", Evaluation(Choice("edit", identity), texts, {}))
        time.sleep(0.002)  # Entries are ordered by their times, which are in milliseconds.
    for name in home.ledger.names("looks"):
        home.ledger.set(name, {key: value for key, value in home.ledger.get(name).items() if key != "draw"})
    today = Evaluation(Choice("edit", "recalled"), texts, {"seed": 1, "placebos": 19})
    log.record("new", today)

    def recall(choice):
        verdicts = [{"verdict": "inconclusive", "rules": "0.2.0"}]
        return [{"draw": {"seed": seed}, "verdicts": verdicts} for seed in (0, 1)] if choice == "recalled" else []

    tries = log.choices_on(texts, recall)
    assert [one["draw"] for one in tries] == [{"seed": 0}, today.draw, {}]
    (remark,) = remarks_on_tries({"edit": 3}, tries)
    assert "2 different edits have been evaluated on these held-out rows, in 3 tries." in remark
    assert "The verdicts: 2 inconclusive, under the rules of trimtab 0.2.0; 1 unknown." in remark
