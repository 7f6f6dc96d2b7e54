"""What the command line tells a person about signatures and approvals."""

from pathlib import Path

import typer

from trimtab.audit.ssh import one_line
from trimtab.core.files import Record
from trimtab.pipelines import terminal

_SENTENCES = {
    "unsigned": "is NOT signed, so no signer was checked.",
    "invalid": "has a signature that does NOT match it.",
    "signer_not_checked": "is signed with the key {key}. The signer was NOT checked: for that, give --signers FILE.",
    "signer_not_allowed": "is signed with the key {key}, which is NOT an allowed signer's.",
    "signer_allowed": "is signed by {signer}, an allowed signer, with the key {key}.",
}


def _say(line: str) -> None:
    typer.echo(one_line(line))


def _show_signature(what: str, signature: Record) -> None:
    _say(f"{what} {_SENTENCES[signature['state']].format(**signature)}")


def announce_signing(key: Path) -> None:
    typer.echo(one_line(f"Signing with {key}. If it is a hardware key, touch it."), err=True)


def _show_approval(approval: Record) -> None:
    when = approval["time"][:16].replace("T", " ")
    _say(f"Approval: {approval['direction']}, on {when} UTC, by {approval['by']}: {approval['why']}")
    if not approval["is_of_the_latest_result"]:
        _say(f"The approval is of report/{approval['artifact']['key'][:8]}, and NOT of the latest result here.")
    _show_signature("The approval", approval["signature"])


def show_audit(result: Record) -> None:
    """The audit's findings, and then who approved and who signed."""
    terminal.show_audit(result)
    approval, signature = result["approval"], result["signature"]
    if approval:
        _show_approval(approval)
    elif result["passed"]:
        _say("Approval: none.")
    if signature:
        _show_signature("The bundle", signature)
    if signature and signature["key"] and approval and approval["signature"]["state"] == "unsigned":
        _say("An audit with --signers needs the approval to be signed too: trimtab promote STUDY --sign KEY")


def show_promotion(result: Record) -> None:
    terminal.show_promotion(result)
    if result["kept"]:
        _say(f"{result['by']} had already approved this result, so that approval stays. To replace it, give --sign.")
    if key := result["key"]:
        _say(f"The approval is signed with the key {key}.")
