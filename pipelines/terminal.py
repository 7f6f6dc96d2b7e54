"""What the command line shows a person. All of it is printed as plain text, never as Rich markup."""

import json
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from trimtab.display.control_characters import inert
from trimtab.display.model_tables import labels_of, table_of
from trimtab.display.tries import remarks_on_tries
from trimtab.pipelines.plain_text import console, duration
from trimtab.pipelines.progress_display import progress as progress
from trimtab.stats.rules import with_its_rules
from trimtab.stats.verdict import GROUPS

_MARKS = {"passed": "passed", "failed": "FAILED", "unclear": "unclear"}
_LEAST_COLUMN_WIDTH = 20


def _rows(result: dict[str, Any]) -> str:
    return "{train} train, {select} select and {heldout} held-out rows".format(**result["data"]["rows"])


def _say(*lines: str) -> None:
    for line in lines:
        console().print(inert(line), soft_wrap=True)


def warn(sentence: str) -> None:
    console(stderr=True).print(f"Warning: {inert(sentence)}", soft_wrap=True)


def _verdict(result: dict[str, Any]) -> str:
    return with_its_rules(result["verdict"], result["rules"])


def _needs(result: dict[str, Any]) -> Iterator[str]:
    """A line for each criterion's need of groups. Sections that have the same need share a line."""
    lines = []
    for need in result["groups_needed"]:
        has = "which are yet to be written" if need["has"] is None else f"and has {need['has']}"
        criterion = "Any interval" if need["criterion"] == GROUPS else need["criterion"]
        lines.append(f"{criterion} needs {need['needs']} held-out groups of `{need['data']}`, {has}")
    for number, line in enumerate(dict.fromkeys(lines)):
        yield f"{'' if number else 'Needs:':10}{line}"


def show_check(result: dict[str, Any]) -> None:
    rows = f", with {_rows(result)}" if result["data"] else ". Its contrast set is written when it runs"
    _say(
        f"{result['study']}: the study and its data are in order{rows}.",
        "",
        f"Sections: {', '.join(result['sections'])}",
    )
    for key, roles in result["roles"].items():
        columns = ", ".join(f"{role} is {column!r}" for role, column in roles.items())
        _say(f"Columns:  {columns or 'multiple choice'} (in `{key}`)")
    if groups := result["groups"]:
        _say("Groups:   {train} train, {select} select and {heldout} held-out".format(**groups))
    if copies := result["near_copies"]:
        _say(f"Copies:   {copies} rows have a near copy. These share a group, unless your own columns part them")
    if shares := result.get("shares"):
        written = "{train:.0%} train, {select:.0%} select and {heldout:.0%} held-out".format(**shares)
        _say(f"Shares:   {written}, since the usual shares hold out too few groups")
    _say(*_needs(result))
    if cost := result["estimate"]:
        memory, disk = (decimal(cost[name]) for name in ("memory_bytes", "disk_bytes"))
        length = duration(max(60, cost["seconds"]))
        _say(f"Estimate: about {length} on {cost['device']}, {memory} of memory and {disk} of disk")
        if problem := result.get("model_problem"):
            _say(f"Not checked: {problem}")
    elif "model_problem" in result:
        _say(f"Estimate: none. {result['model_problem']}")
    if shown := result["example"]:
        _say("", "One example as the model sees it. What is read stands between ⟦ and ⟧.", "")
        _say(f"{shown['before'][-1500:]}⟦{shown['read'][:1500]}⟧{shown['after'][:300]}")
    for warning in result["warnings"]:
        _say("", f"Warning: {warning}")


def show_studies(studies: list[dict[str, Any]]) -> None:
    table = Table(
        *(Column(name, overflow="fold") for name in ("Study", "Verdict", "Sections", "Run (UTC)", "Rules", "Notes")),
        box=None,
        pad_edge=False,
    )
    for one in sorted(studies, key=lambda one: one["verdict"] is None):
        notes = []
        if one.get("approved"):
            is_of_other_rules = one["approved_rules"] != one["rules"]
            notes.append(f"approved under the rules of {one['approved_rules']}" if is_of_other_rules else "approved")
        if one.get("night_passed") is False:
            notes.append("its latest night FAILED")
        time = one.get("time", "")[:16].replace("T", " ")
        sections = ", ".join(one.get("sections", ()))
        table.add_row(one["study"], one["verdict"] or "not run", sections, time, one.get("rules"), ", ".join(notes))
    console().print(table)


def show_comparison(result: dict[str, Any]) -> None:
    for pair in result["pairs"]:
        (one, other), (layer, other_layer) = pair["studies"], pair["layers"]
        told = f"{one} (layer {layer}) and {other} (layer {other_layer}): "
        if pair["cosine"] is None:
            _say(told + ("their directions have other shapes." if pair["same_model"] else "they are of other models."))
            continue
        beside = pair["cosine_at_one_layer"] if layer != other_layer else None
        told += f"cosine {pair['cosine']:+.2f}" + (
            "" if beside is None else f", and {beside:+.2f} with both at layer {layer}"
        )
        _say(f"{told}. Isotropic random directions have about ±{pair['chance']:.2f}.")


def show_scan(result: dict[str, Any]) -> None:
    _say(
        "{alarms:,} of {transcripts:,} transcripts raised an alarm, and {uncertain:,} were near the threshold.".format(
            **result
        ),
        *[f"{result['unread']:,} could not be read, and have no score. The column `problem` says why."]
        * bool(result["unread"]),
        f"The monitor's verdict is {_verdict(result)}. Its threshold was set to fire on at most "
        f"{result['false_alarms']:.1%} of the study's ordinary chat, and holds only for transcripts like that.",
        f"Scores:   {result['scores']}",
        f"Heat map: {result['heat_map']}",
    )


def _show_side_by_side(results: list[dict[str, Any]]) -> None:
    """A column for each model. Those that do not fit the screen go into further tables."""
    screen = console()
    header, rows = table_of(results)
    at_once = max(2, screen.width // _LEAST_COLUMN_WIDTH - 1)
    for start in range(0, len(rows), at_once):
        titles, *lines = zip(["", *header[1:]], *rows[start : start + at_once], strict=True)
        table = Table(*(Column(inert(title), overflow="fold") for title in titles), box=box.HORIZONTALS, pad_edge=False)
        for line in lines:
            table.add_row(*map(inert, line))
        screen.print(table)


def _show_retest(retest: dict[str, Any]) -> None:
    results = [retest["original"], retest["retested"]]
    first, other = labels_of(results)
    _say("", f"This is a retest: {retest['original']['study']} chose on {first}, and nothing was fitted to {other}.")
    _show_side_by_side(results)
    _say(*(f"Significantly worse on {other}: {sentence}" for sentence in retest["worse"]))
    if retest["retested"]["verdict"] == "supported":
        _say(f"To approve it for {other}: trimtab promote {retest['retested']['study']} --why REASON")


def show_models(result: dict[str, Any]) -> None:
    """One study's results on several models."""
    if compared := result["comparison"]:
        console().print(f"\n{compared['study']} on {len(compared['models'])} models", style="bold")
        _show_side_by_side([model for model in compared["models"] if model["verdict"]])
    for label, run in zip(labels_of(result["runs"]), result["runs"], strict=True):
        if "error" in run:
            _say(f"{label} has no result. {run['error']}")
        else:
            _say(f"{label} is the study {run['study']}: {run['verdict']}", f"  {run['report']}")
    if compared:
        _say("", f"Comparison: {compared['report']}", f"MLflow:     {compared['mlflow']}")
    if "error" in result:
        _say("", result["error"])


def _show_section(key: str, section: dict[str, Any]) -> None:
    """One section under its own heading: what it found, and each of its criteria."""
    from trimtab.kinds.registry import KINDS  # Commands that show no result need not wait for this import.

    screen = console()
    screen.print(inert(f"\n{KINDS[key].title}: {section['verdict']}"), style="bold")
    _say(*section["summary"])
    criteria = Table.grid(padding=(0, 2))
    for criterion in section["gates"]:
        criteria.add_row(_MARKS[criterion["state"]], inert(criterion["name"]), inert(criterion["reason"]))
    screen.print("", criteria, sep="\n")


def show_result(result: dict[str, Any]) -> None:
    screen = console()
    content = json.loads(Path(result["report"]).with_suffix(".json").read_bytes())
    sections = content["sections"].values()
    screen.print(f"\n{result['study']}: {result['verdict']}", style="bold")
    for night in filter(None, [*content["nights"][-1:], content.get("approved_night")]):
        if not night["passed"]:
            _say(f"Its latest night FAILED, on {night['time'][:10]}. {night['summary']}")
    _say(f"The data has {_rows(result)}.")
    for key, section in content["sections"].items():
        _show_section(key, section)
    remarks = [inert(remark) for section in sections for remark in section["remarks"]]
    remarks += remarks_on_tries(content["tries"], content["heldout_log"])
    if "retest" in result:
        _show_retest(result["retest"])
    screen.print("", *remarks, sep="\n")
    _say(*(f"Adapter: {result[key]['adapter']}" for key in content["sections"] if result[key].get("adapter")))
    screen.print(f"Report: {result['report']}", soft_wrap=True)


def show_promotion(result: dict[str, Any]) -> None:
    _say(f"{result['direction']} is now {result['alias']}. Its verdict is {_verdict(result)}.")


def show_export(result: dict[str, Any]) -> None:
    if "monitor" in result:
        _say(
            f"Wrote {result['path']}. The monitor's verdict is {_verdict(result)}.",
            "`trimtab scan` and `trimtab.load_monitor` take that file, and need no home for it.",
        )
        return
    _say(
        f"Wrote {result['path']}. The study's verdict is {_verdict(result)}.",
        f"Loaded in a fresh process, it matches the evaluated edit: its log-probabilities differ by {result['gap']:.2g}"
        f" per token, where {result['tolerance']:.2g} is allowed. They are {result['moved']:.2g} from the original's.",
        f"It is for {', '.join(result['runtimes'])}.",
        *result["notes"],
    )


def turns() -> Iterator[str]:
    """The prompts that a person types, until Ctrl-D or Ctrl-C."""
    signal.siginterrupt(signal.SIGINT, True)  # Importing polars makes a wait for input go on after Ctrl-C.
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if turn := console(stderr=True).input("> " * sys.stdin.isatty()).strip():
                yield turn


def show_replies(screen: Console, replies: list[str]) -> None:
    table = Table(*(Column(name, ratio=1, overflow="fold") for name in ("Original", "Edited")), expand=True)
    table.add_row(*map(inert, replies))
    screen.print(table)


def show_nights(nights: list[dict[str, Any]]) -> None:
    lines = [f"{night['study']}: {'passed' if night['passed'] else 'FAILED'}. {night['summary']}" for night in nights]
    _say(*lines or ["No study has an edit or a monitor to evaluate again."])


def show_audit(result: dict[str, Any]) -> None:
    _say(f"{result['study']}: the audit {'passed' if result['passed'] else 'FAILED'}.")
    _say(*(f"  {fault}" for fault in result["faults"]))
    _say(f"It compared {result['files_hashed']} files with their recorded hashes.")
    if result["caches_freed"]:
        _say(f"{result['caches_freed']} caches are absent. They only save time, and hold no evidence.")
    unknown = "Nothing can be said of the held-out rows until the faults are mended."
    if result["imports_of_unknown_origin"]:
        unknown = (
            "It is unknown which rows the imported direction was fitted on, so held-out rows may be among them. "
            "None reached a fit or a choice that this study made."
        )
    _say(
        {
            False: "No held-out row reached a fit or a choice.",
            True: "Held-out rows reached a fit or a choice.",
            None: unknown,
        }[result["heldout_reached_a_fit_or_choice"]]
    )
    for one in result["verdicts"]:
        _say(f"Verdict: {one['verdict']}, under the rules of trimtab {one['rules']} ({one['artifact'][:-24]})")
    for model in result["models"]:
        adapter = f" with the adapter {model['adapter']}" if "adapter" in model else ""
        _say(f"Model: {model['id']}{adapter}, revision {model['revision'] or 'local'}, weights {model['weights'][:16]}")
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
