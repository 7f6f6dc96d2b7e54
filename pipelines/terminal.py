"""What the command line shows a person. All of it is printed as plain text, never as Rich markup."""

import json
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from trimtab.core.progress import Listener

_MARKS = {"passed": "passed", "failed": "FAILED", "unclear": "unclear"}
_LINE_EVERY_SECONDS = 10


def console(**where: Any) -> Console:
    return Console(**where, markup=False, highlight=False, emoji=False)


@contextmanager
def progress() -> Iterator[Listener]:
    """A bar on a terminal. Elsewhere, a line when the step changes and now and then within it."""
    screen = console(stderr=True)
    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as bar:
        task, step, printed = bar.add_task("starting", total=None), "", time.monotonic()

        def show(doing: str, finished: int, total: int) -> None:
            nonlocal step, printed
            # Never done, so that the clock runs.
            bar.update(task, description=doing, completed=finished, total=total + 0.001)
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
    screen, steer = console(), result.get("steer", {})
    content = json.loads(Path(result["report"]).with_suffix(".json").read_bytes())
    screen.print(f"\n{result['study']}: {result['verdict']}", style="bold")
    if steer.get("layer") is not None:
        screen.print(f"Layer {steer['layer']}, strength {steer['strength']:g}, from {_rows(result)}.")
    if "probe" in result:
        screen.print(f"The probe reads layer {result['probe']['layer']}, from {_rows(result)}.")
    remarks = [
        remark
        for part in (content.get("evidence", {}), *content["parts"].values())
        for remark in part.get("remarks", ())
    ]
    gates = Table.grid(padding=(0, 2))
    for gate in (gate for section in content["sections"].values() for gate in section["gates"]):
        gates.add_row(_MARKS[gate["state"]], gate["name"], gate["reason"])
    screen.print("", gates, "", *remarks, sep="\n")
    screen.print(f"Report: {result['report']}", soft_wrap=True)


def _say(*lines: str) -> None:
    for line in lines:
        console().print(line, soft_wrap=True)


def show_export(result: dict[str, Any]) -> None:
    _say(
        f"Wrote {result['path']}. The study's verdict is {result['verdict']}.",
        f"Loaded in a fresh process, its log-probabilities are {result['gap']:.2g} per token from the evaluated "
        f"edit's, and {result['moved']:.2g} from the original model's.",
    )


def turns() -> Iterator[str]:
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if turn := console(stderr=True).input("> " * sys.stdin.isatty()).strip():
                yield turn


def show_replies(screen: Console, replies: list[str]) -> None:
    table = Table(*(Column(name, ratio=1, overflow="fold") for name in ("Original", "Edited")), expand=True)
    table.add_row(
        *(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", reply) for reply in replies)
    )  # A terminal obeys these.
    screen.print(table)


def show_nights(nights: list[dict[str, Any]]) -> None:
    lines = [f"{night['study']}: {'passed' if night['passed'] else 'FAILED'}. {night['summary']}" for night in nights]
    _say(*lines or ["No study has an edit to evaluate again."])


def show_audit(result: dict[str, Any]) -> None:
    _say(f"{result['study']}: the audit {'passed' if result['passed'] else 'FAILED'}.")
    _say(*(f"  {fault}" for fault in result["faults"]))
    _say(f"Hashed {result['files_hashed']} files. {result['caches_freed']} caches are absent; no evidence is in them.")
    _say(
        {
            False: "No held-out row reached a fit or a choice.",
            True: "Held-out rows reached a fit or a choice.",
            None: "Nothing can be said of the held-out rows until the faults are mended.",
        }[result["heldout_reached_a_fit_or_choice"]]
    )
    for model in result["models"]:
        _say(f"Model: {model['id']}, revision {model['revision'] or 'local'}, weights {model['weights'][:16]}")
    for data in result["data"]:
        rows = "{train} train, {select} select, {heldout} held-out".format(**data["rows"])
        _say(f"Data:  {', '.join(data['files'])} ({rows}), fingerprint {data['fingerprint'][:16]}")
    table = Table("Artifact", "Content", "Made (UTC)", "By", "Dagster run", box=None, pad_edge=False)
    for one in result["artifacts"]:
        by, run = one["origin"].get("user"), one["origin"].get("dagster_run") or ""
        table.add_row(one["artifact"][:-24], one["content"][:8], one["created"][:16].replace("T", " "), by, run[:8])
    console().print("", table, "")
    for one in result.get("replay", ()):
        _say(f"Replay {'passed' if one['passed'] else 'FAILED'}: {one['statement']}")
    if bundle := result.get("bundle"):
        _say(f"Bundle: {bundle['path']}", f"SHA-256: {bundle['sha256']}")


def show_dependents(result: dict[str, Any]) -> None:
    _say(f"{len(result['dependents'])} results were made from {result['source']}.")
    for one in result["dependents"]:
        what = "{stage}/{key}".format(**one["artifact"])
        _say(f"  {one['study']}, as {' and '.join(one['as'])}: {what}", f"    {', '.join(one['directions'])}")


def show_garbage(result: dict[str, Any]) -> None:
    table = Table("Kind", "Folders", "Size", box=None, pad_edge=False)
    for kind, found in result["kinds"].items():
        table.add_row(kind, str(found["folders"]), decimal(found["bytes"]))
    console().print(table)
    size = decimal(result["bytes"])
    _say(f"Freed {size}." if result["deleted"] else f"This would free {size}. To delete it: trimtab gc --yes")
