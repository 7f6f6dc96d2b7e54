import ast
import io
import os
import pty
import re
import sys
from pathlib import Path

import planted
import pytest

from trimtab.graph import shared
from trimtab.pipelines.jobs import job_of
from trimtab.pipelines.plain_text import console
from trimtab.pipelines.progress_display import ProgressDisplay, Steps, progress
from trimtab.resources.run_resources import RunResources

ROOT = Path(__file__).parents[2]


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


def lines_in_a_log(clock, calls):
    """`calls` are those of a listener, each after the second at which it is made."""
    log = io.StringIO()
    display = ProgressDisplay(console(file=log, force_terminal=False), clock)
    for clock.now, *call in calls:
        display(*call)
    return log.getvalue().splitlines()


def test_a_log_names_each_step_once_and_says_no_more_of_a_short_one(clock):
    calls = [(0, "Reading", 0, 0), (1, "Checking", 0, 0), (2, "Reading", 0, 0), (3, "Rows", 0, 9), (9, "Rows", 5, 9)]
    assert lines_in_a_log(clock, calls) == ["Reading", "Checking"]


def test_a_log_gets_the_time_left_ever_more_rarely(clock):
    hour = [(second, "Training", second, 3600) for second in range(3601)]
    lines = lines_in_a_log(clock, [(0, "Fine-tuning", 0, 0), *hour])
    assert lines[:3] == [
        "Fine-tuning",
        "  Training: 0% done, about 60 minutes left",
        "  Training: 1% done, about 59 minutes left",
    ]
    assert lines[-1] == "  Training: 96% done, about 2 minutes left"
    assert len(lines) < 20


def test_the_time_left_is_that_of_the_outermost_loop_whose_pace_is_known(clock):
    steps = Steps(clock)
    for clock.now, *call in [(0, "Layers", 0, 10), (0, "Replies", 0, 4), (30, "Replies", 2, 4)]:
        steps.advance(*call)
    assert steps.status() == "Replies: 50% done, about 30 seconds left"
    for clock.now, *call in [
        (60, "Replies", 4, 4),
        (60, "Layers", 1, 10),
        (60, "Replies", 0, 4),
        (90, "Replies", 2, 4),
    ]:
        steps.advance(*call)
    assert steps.status() == "Layers: 10% done, about 9 minutes left"


def test_a_step_of_many_short_loops_promises_no_end(clock):
    steps = Steps(clock)
    for clock.now, *call in [(120, "Measuring", 0, 2), (124, "Measuring", 1, 2)]:
        steps.advance(*call)
    assert steps.status() == "Measuring: 2 minutes so far"


def test_parts_that_were_finished_earlier_do_not_count_toward_the_pace(clock):
    steps = Steps(clock)
    steps.advance("Training", 900, 1000)
    assert steps.status() == "Training: 1 second so far"
    clock.now = 60
    steps.advance("Training", 910, 1000)
    assert steps.status() == "Training: 91% done, about 9 minutes left"


def test_a_terminal_keeps_the_steps_and_redraws_the_status_as_plain_text(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    reading, writing = pty.openpty()
    with os.fdopen(reading, "rb", buffering=0) as screen, os.fdopen(writing, "w", encoding="utf-8") as terminal:
        monkeypatch.setattr(sys, "stderr", terminal)
        with progress() as watcher:
            for _ in range(2):
                watcher("Reading [red]\x1b]0;title\x07", 0, 0)
            watcher("Probing [/bold]", 0, 5)
        terminal.write("END\n")
        terminal.flush()
        shown = b""
        while b"END" not in shown:
            shown += os.read(screen.fileno(), 4096)
    text = shown.decode()
    assert text.count("Reading [red]\ufffd]0;title\ufffd\r\n") == 1
    assert re.search(r"Probing \[/bold\]: \d+ seconds? so far", text)
    assert text.endswith("\x1b[2KEND\r\n")  # The status has been erased.


def test_an_asset_that_does_not_name_its_step_is_called_by_its_description(tmp_path, weights, home, monkeypatch):
    monkeypatch.setattr(shared, "READING", None)  # As a plug-in may leave it.
    told = []
    resources = RunResources.at(home, lambda *call: told.append(call))
    job = job_of("run", "study", str(planted.write_study(tmp_path, weights)), resources)
    job.execute_in_process(op_selection=["study__contrast_set"])
    assert told == [("The examples that directions are fitted on, each row assigned to a split by its group.", 0, 0)]


def test_every_asset_of_trimtab_says_what_its_step_is_called():
    declared = [
        (f"{path.relative_to(ROOT)}:{node.lineno}", {keyword.arg for keyword in node.keywords})
        for folder in ("src", "assets")
        for path in (ROOT / folder).rglob("*.py")
        if "Asset(" in (source := path.read_text(encoding="utf-8"))
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "Asset"
    ]
    assert len(declared) > 100
    assert [place for place, keywords in declared if "doing" not in keywords] == []
