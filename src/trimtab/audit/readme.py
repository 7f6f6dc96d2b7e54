"""The README at the top of a bundle, for a reviewer who has never used trimtab."""

import shlex
import textwrap
from dataclasses import dataclass

from trimtab import __version__
from trimtab.audit.approval import Approval
from trimtab.audit.ssh import one_line
from trimtab.core.files import Record
from trimtab.evaluate.stored_report import PAGE
from trimtab.report.writing import Report
from trimtab.stats.rules import with_its_rules
from trimtab.stats.verdict import Outcome

README = "README.txt"

_MEANINGS: dict[Outcome, str] = {
    "supported": "The result passed every test that the study set for it, on examples that were kept aside for that.",
    "not_supported": "The result failed at least one of the tests that the study set for it.",
    "inconclusive": "There is too little evidence to tell whether the result passes the study's tests.",
    "nothing_qualifies": "Nothing that the study tried was good enough to be given the final test.",
}


@dataclass(frozen=True)
class Cover:
    """What a bundle shows at its top."""

    report: Report | None = None
    """None for a direction that was never evaluated."""
    page: bytes = b""
    """The report's page, up to date."""
    night: Record | None = None
    """The report's latest nightly run."""
    approval: Approval | None = None


def _paragraph(text: str) -> str:
    return textwrap.fill(one_line(text), width=78, break_long_words=False, break_on_hyphens=False)


def _quoted(text: str) -> str:
    """A user's words, indented so that they cannot pass for the README's own."""
    return textwrap.indent(_paragraph(text), "    > ")


def _verdict(cover: Cover) -> list[str]:
    if cover.report is None:
        return [_paragraph("There is none. This direction was fitted but never evaluated, so it has no report.")]
    outcome = cover.report.result.outcome
    verdict = with_its_rules(outcome.replace("_", " "), cover.report.rules)
    paragraphs = [_paragraph(f"The verdict is: {verdict}. {_MEANINGS[outcome]} {PAGE} says what was tested.")]
    if cover.night:
        ending = "passed" if cover.night["passed"] else f"FAILED. {PAGE} says why"
        paragraphs.append(_paragraph(f"The result was last tested again on {cover.night['time'][:10]}, and {ending}."))
    return paragraphs


def _approval(cover: Cover) -> list[str]:
    approval = cover.approval
    if approval is None:
        return ["This file holds no approval."]
    what = "This result"
    if cover.report and approval.artifact != cover.report.reference:
        what = f"The result in {PAGE} is NOT the approved one. Another result, in {approval.artifact.place}/{PAGE},"
    signed = "The approval is signed." if approval.signature else "The approval is not signed."
    return [
        _paragraph(f"{what} was approved on {approval.time[:10]} as {approval.direction}. {signed}"),
        f"{_quoted(f'By: {approval.by}')}\n{_quoted(f'Reason: {approval.why}')}",
    ]


def _contents(cover: Cover) -> list[str]:
    report = f"{PAGE}   The report. Start here: unpack it, and open it in a browser.\n" if cover.report else ""
    return [
        f"{report}bundle.json   The list of results and any approval, for trimtab to read.\n"
        "The folders   Each step from the data to the result, with the hash of\n"
        "              every file, and who ran it with which model and software.",
        _paragraph(
            "The folders include the study's data and the model's replies, so keep this file as private as those. "
            "The model itself is not in it."
        ),
    ]


def _how_to_verify(file_name: str, cover: Cover, is_signed: bool) -> list[str]:
    command = f"    trimtab audit {one_line(shlex.quote(file_name))}"
    start = (
        "Do not rely on this page or on the report until you have verified the zip file. "
        f"Install trimtab {__version__} or later, and run this on the file as you got it. It needs no model or network."
    )
    if not is_signed:
        unsigned = (
            'The first line must say "the audit passed". This file is NOT signed, so that shows only that it was not '
            "damaged by accident. Ask its sender for its SHA-256 by another route, and compare the one that is printed."
        )
        return [_paragraph(start), command, _paragraph(unsigned)]
    paragraphs = [
        _paragraph(start),
        f"{command} --signers allowed_signers",
        _paragraph(
            "allowed_signers is your own list of the people whom you trust, with a name and an SSH public key on each "
            "line. Get it from your organisation, and never with this file."
        ),
        _paragraph(
            'The first line must say "the audit passed", and the last lines name who signed. Then not one byte has '
            "changed since that person signed this file. A signature does not show that the result is right."
        ),
    ]
    if cover.approval and not cover.approval.signature:
        paragraphs.append(_paragraph("That command will fail until the approval is signed too. Ask the sender for it."))
    return paragraphs


def readme(study: str, file_name: str, cover: Cover, is_signed: bool) -> bytes:
    sections = {
        f"Evidence for the study {one_line(study)}": [
            _paragraph(
                "trimtab, a tool that reads and changes the behaviour of language models, made this zip file. It holds "
                "a study's result with all that the result was made from, so that someone else can check it."
            )
        ],
        "The verdict": _verdict(cover),
        "Approval": _approval(cover),
        "What is in this file": _contents(cover),
        "How to verify it": _how_to_verify(file_name, cover, is_signed),
    }
    parts = [part for title, body in sections.items() for part in (f"{title}\n{'-' * len(title)}", *body)]
    return ("\n\n".join(parts) + "\n").encode()
