"""Read each row of a table as an exchange: the user's last turn, what came before it, and the reply to it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, repeat
from typing import Any, NamedTuple

from trimtab.core.errors import BadInput
from trimtab.core.example import Prompt
from trimtab.data.formats import fold
from trimtab.data.messages import Message, UnreadableLog, is_transcript, listed_messages, read_messages, text_of
from trimtab.data.tables import Table

Turn = tuple[str, str]
"""A role and its text, as a chat template takes them."""

_CELLS_LOOKED_AT = 50
_as_json = json.JSONEncoder(ensure_ascii=False).encode


class Exchange(NamedTuple):
    """What a row lacks is None."""

    history: str | None
    """The system prompt and earlier turns, as JSON."""
    prompt: str | None
    reply: str | None


def prompt_of(text: str | None, history: str | None) -> Prompt:
    """With no text, the empty prompt that a plain text is the reply to."""
    if not history:
        return Prompt(text or "", chat=text is not None)
    turns = tuple(map(tuple, json.loads(history)))
    system = turns[0][1] if turns[0][0] == "system" else None
    return Prompt(text or "", system=system, history=turns[system is not None :])


def turns_of(messages: list[Message]) -> list[Turn]:
    """Turns that alternate between the user and the assistant after any system prompt, as many templates require.

    A tool's result and a later system message are the user's, and messages in a row from one side are one turn.
    """
    turns: list[Turn] = []
    for speaker, text in messages:
        opens = speaker == "system" and (not turns or turns[-1][0] == "system")
        role = speaker if opens or speaker == "assistant" else "user"
        if turns and turns[-1][0] == role:
            text = f"{turns.pop()[1]}\n\n{text}"
        turns.append((role, text))
    return turns


def _without_last_empty_results(messages: list[Message]) -> list[Message]:
    """A tool that returned nothing leaves no prompt, so the log's prompt is the last turn that has text."""
    end = len(messages)
    while end and (messages[end - 1].role == "assistant" or messages[end - 1] == ("tool", "")):
        end -= 1
    return messages[:end] + [message for message in messages[end:] if message.role == "assistant"]


def exchange_of(messages: list[Message]) -> Exchange:
    turns = turns_of(messages)
    if ("user", "") in turns[-2:]:
        turns = turns_of(_without_last_empty_results(messages))
    reply = turns.pop()[1] if turns and turns[-1][0] == "assistant" else None
    prompt = turns.pop()[1] if turns and turns[-1][0] == "user" else None
    return Exchange(_as_json(turns) if turns else None, prompt, reply)


def holds_conversations(table: Table, column: str | None) -> bool:
    """Whether a column holds lists of messages, or mostly transcripts. `prompt: null` keeps those as plain text."""
    if column is None:
        return False
    cells = table.columns[column]
    opening = list(islice(filter(None, cells), _CELLS_LOOKED_AT))
    if opening and listed_messages(opening[0]):
        return True
    if table.ignores("prompt") or not any(map(is_transcript, opening)):
        return False
    filled = list(filter(None, cells))
    return 2 * sum(map(is_transcript, filled)) > len(filled)


def prompt_texts(table: Table, column: str) -> list[str]:
    """A column of prompts. An `instruction` is followed by a blank line and its `input`, where it has one."""
    prompts = table.texts(column)
    takes_input = fold(column) == "instruction" or getattr(table.source, "input", None)
    inputs = table.role("input", "context") if takes_input else None
    if inputs is None or inputs == column:
        return prompts
    rows = zip(prompts, table.texts(inputs), strict=True)
    return [f"{prompt}\n\n{given}" if given.strip() and prompt.strip() else prompt for prompt, given in rows]


@dataclass(frozen=True)
class Conversations:
    """The rows of a table as conversations, which its `prompt` column begins and a column of replies may end."""

    table: Table
    prompt: str | None
    prompts_are_logs: bool
    """Whether the `prompt` column holds conversations, and not the text of one turn."""

    @cached_property
    def _prompts(self) -> list[str]:
        return prompt_texts(self.table, self.prompt) if self.prompt else []

    @cached_property
    def _systems(self) -> list[Any] | None:
        """Anthropic's and ShareGPT's logs keep the system prompt beside the messages, so there it need not be named."""
        named = getattr(self.table.source, "system", None)
        is_log = self.prompts_are_logs or self.prompt is None
        column = self.table.role("system") if named or is_log else None
        return self.table.columns[column] if column else None

    @cached_property
    def history(self) -> str | None:
        """The column in which LLaMA-Factory's Alpaca layout lists the earlier instructions and their replies."""
        column = self.table.find("history") if fold(self.prompt or "") == "instruction" else None
        return column if column and any(isinstance(cell, list) for cell in self.table.columns[column]) else None

    def wrong(self, index: int, what: str) -> BadInput:
        return BadInput(f"{self.table.source.name}, row {self.table.numbers[index]}: {what}.")

    def _log(self, column: str, index: int) -> list[Message]:
        try:
            return read_messages(self.table.columns[column][index])
        except UnreadableLog as problem:
            raise self.wrong(index, f"{column!r} {problem}") from None

    def _asked(self, index: int) -> list[Message]:
        if self.prompt is None:
            return []
        if self.prompts_are_logs:
            return self._log(self.prompt, index)
        messages = []
        for pair in (self.table.columns[self.history][index] if self.history else None) or ():
            if not (isinstance(pair, list) and len(pair) == 2):
                raise self.wrong(index, f"{self.history!r} is not a list of pairs, each an instruction and its reply")
            messages += [Message("user", text_of(pair[0])), Message("assistant", text_of(pair[1]))]
        return [*messages, Message("user", self._prompts[index])]

    def _exchange(self, messages: list[Message], index: int, column: str | None) -> Exchange:
        system = text_of(self._systems[index]) if self._systems else ""
        if system.strip() and messages[:1] != [("system", system)]:
            messages = [Message("system", system), *messages]
        exchange = exchange_of(messages)
        for text in exchange:
            self.table.text(text, self.table.numbers[index], column or "")
        return exchange

    def reply_text(self, index: int, reply: str) -> str:
        """After a transcript that ends in `Assistant:`, a reply's first space belongs to the format."""
        asked = self.table.columns[self.prompt][index] if self.prompt and self.prompts_are_logs else None
        return reply.removeprefix(" ") if isinstance(asked, str) and asked.endswith("Assistant:") else reply

    def unanswered(self, index: int) -> Exchange:
        """A row as its `prompt` column gives it."""
        return self._exchange(self._asked(index), index, self.prompt)

    def answered_in_text(self, index: int, column: str) -> Exchange:
        reply = self.table.text(self.table.columns[column][index], self.table.numbers[index], column)
        answer, asked = Message("assistant", self.reply_text(index, reply)), self._asked(index)
        is_there = bool(asked) and asked[-1].role == "assistant" and answer.text in ("", asked[-1].text)
        return self._exchange(asked if is_there else [*asked, answer], index, self.prompt)

    def answered_in_messages(self, index: int, column: str) -> Exchange:
        """The column holds either the reply alone, or the whole conversation."""
        answer = self._log(column, index)
        is_whole = any(message.role == "user" for message in answer)
        return self._exchange(answer if is_whole else self._asked(index) + answer, index, column)


def conversations_in(table: Table, prompt: str | None) -> Conversations:
    named_as_logs = prompt is not None and prompt == table.taken.get("messages")
    return Conversations(table, prompt, named_as_logs or holds_conversations(table, prompt))


def _plain_exchanges(table: Table, prompt: str | None, reply: str | None) -> Iterator[tuple[str | None, ...]]:
    """Rows whose cells are plain text, read a column at a time."""
    count = len(table.numbers)
    systems = table.texts(table.require("system")) if prompt and getattr(table.source, "system", None) else []
    histories = [_as_json([("system", text)]) if text.strip() else None for text in systems] or repeat(None, count)
    prompts = prompt_texts(table, prompt) if prompt else repeat(None, count)
    replies = table.texts(reply) if reply else repeat(None, count)
    return zip(histories, prompts, replies, strict=True)


def read_exchanges(
    conversations: Conversations, reply: str | None = None, *, needs_prompt: bool = True
) -> Iterator[tuple[str | None, ...]]:
    """Each row's history, prompt and reply. Without `needs_prompt`, a log in which only the assistant speaks is one."""
    table = conversations.table
    replies_are_logs = holds_conversations(table, reply)
    if not (conversations.prompts_are_logs or conversations.history or replies_are_logs):
        yield from _plain_exchanges(table, conversations.prompt, reply)
        return
    answered = conversations.answered_in_messages if replies_are_logs else conversations.answered_in_text
    for index in range(len(table.numbers)):
        exchange = answered(index, reply) if reply else conversations.unanswered(index)
        if exchange.prompt is None and (needs_prompt or not exchange.reply):
            raise conversations.wrong(index, "the conversation has no user's turn. Add one, or remove the row")
        yield exchange
