"""Chat `messages`, as the last user's turn, what came before it, and the reply to it."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from trimtab.core.errors import BadInput
from trimtab.core.example import Prompt
from trimtab.data.tables import Table

Messages = list[tuple[str, str]]

_ROLES = {"human": "user", "gpt": "assistant", "developer": "system", "tool": "user", "function": "user"}


class Ending(NamedTuple):
    history: str | None
    """The system prompt and earlier turns, as JSON."""
    prompt: str
    reply: str | None


def prompt_of(text: str | None, history: str | None) -> Prompt:
    """With no text, the empty prompt that a plain text is the reply to."""
    if not history:
        return Prompt(text or "", chat=text is not None)
    turns = tuple(map(tuple, json.loads(history)))
    system = turns[0][1] if turns[0][0] == "system" else None
    return Prompt(text or "", system=system, history=turns[system is not None :])


def history_of(turns: Messages) -> str | None:
    return json.dumps(turns, ensure_ascii=False) if turns else None


def messages_in(cell: Any) -> list[dict[str, Any]] | None:
    """A spreadsheet holds them as JSON text."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    listed = (
        isinstance(cell, list) and cell and all(isinstance(one, dict) and {"role", "from"} & {*one} for one in cell)
    )
    return cell if listed else None


def turns_in(table: Table, column: str, index: int) -> Messages:
    number, turns = table.numbers[index], Messages()

    def wrong(what: str) -> BadInput:
        return BadInput(f"{table.source.name}, row {number}: {column!r} {what}.")

    if (messages := messages_in(table.columns[column][index])) is None:
        raise wrong("is not a list of messages, each with a `role` and a `content`")
    for message in messages:
        role, content = (
            str(message.get("role", message.get("from"))).casefold(),
            message.get("content", message.get("value")),
        )
        if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
            content = "".join(table.text(part["text"], number, column) for part in content)
        if calls := message.get("tool_calls"):
            content = f"{content or ''}\n{json.dumps(calls, ensure_ascii=False, default=str)}".lstrip("\n")
        if (role := _ROLES.get(role, role)) not in ("system", "user", "assistant"):
            raise wrong(f"has the role {role[:40]!r}, and trimtab reads system, user, assistant and tool")
        if not isinstance(content, str) or (role == "system" and turns):
            raise wrong(
                "has a system message that is not the first" if role == "system" else "has a message with no text"
            )
        earlier = (
            f"{turns.pop()[1]}\n\n" if turns and turns[-1][0] == role else ""
        )  # Many templates need them to alternate.
        turns.append((role, earlier + table.text(content, number, column)))
    return turns


def ending_of(turns: Messages, table: Table, index: int) -> Ending:
    reply = turns[-1][1] if turns[-1][0] == "assistant" else None
    *earlier, (role, prompt) = (turns if reply is None else turns[:-1]) or [("", "")]
    if role != "user":
        raise BadInput(
            f"{table.source.name}, row {table.numbers[index]}: a conversation must end with a user's turn, "
            "or with one reply to it."
        )
    return Ending(history_of(earlier), prompt, reply)
