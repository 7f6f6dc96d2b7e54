"""What the command line shows a person. All of it is printed as plain text, never as Rich markup."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from trimtab.core.progress import Listener

_MARKS = {"passed": "passed", "failed": "FAILED", "unclear": "unclear"}
_LINE_EVERY_SECONDS = 10


def console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


@contextmanager
def progress() -> Iterator[Listener]:
    """A bar on a terminal. Elsewhere, a line when the step changes and now and then within it."""
    screen = console(stderr=True)
    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as bar:
        task, step, printed = bar.add_task("starting", total=None), "", time.monotonic()

        def show(doing: str, finished: int, total: int) -> None:
            nonlocal step, printed
            bar.update(
                task, description=doing, completed=finished, total=total + 0.001
            )  # Never done, so the clock runs.
            if not screen.is_terminal and (
                time.monotonic() - printed > _LINE_EVERY_SECONDS if total else doing != step
            ):
                screen.print(f"{doing} ({finished} of {total})" if total else doing)
                step, printed = doing.partition(":")[0], time.monotonic()

        yield show


def _rows(result: dict[str, Any]) -> str:
    return "{train} train, {select} select and {heldout} held-out rows".format(**result["data"]["rows"])


def show_check(result: dict[str, Any]) -> None:
    console().print(f"{result['study']}: the study and its data are in order, with {_rows(result)}.", soft_wrap=True)


def show_result(result: dict[str, Any]) -> None:
    screen, steer = console(), result["steer"]
    evidence = json.loads(Path(result["report"]).with_suffix(".json").read_bytes())["evidence"]
    screen.print(f"\n{result['study']}: {result['verdict']}", style="bold")
    if steer["layer"] is not None:
        screen.print(f"Layer {steer['layer']}, strength {steer['strength']:g}, from {_rows(result)}.")
    gates = Table.grid(padding=(0, 2))
    for gate in evidence["gates"]:
        gates.add_row(_MARKS[gate["state"]], gate["name"], gate["reason"])
    screen.print("", gates, "", *evidence["remarks"], sep="\n")
    screen.print(f"Report: {result['report']}", soft_wrap=True)
