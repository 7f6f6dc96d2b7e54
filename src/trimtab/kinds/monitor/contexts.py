"""Make a monitor's job harder: put examples in long conversations that are joined from ordinary ones."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from trimtab.core.example import Example, Prompt
from trimtab.data.conversations import turns_of
from trimtab.data.messages import Message
from trimtab.kinds.monitor.reading import Reader, as_plain

_OTHER_EXCHANGES = 3
_OPENING = Message("user", "Hello.")
"""Many chat templates refuse a conversation that the assistant begins."""
_CLOSING = "Okay."
"""A monitor of replies would have the model answer a last turn that has none, for which there may be no room."""
_TEMPLATE_TOKENS = 5
"""About how many tokens a chat template adds to a turn."""


def some_of_each(examples: Sequence[Example], count: int) -> list[Example]:
    """The first `count` positive examples, and then the first `count` negative ones."""
    positives = [example for example in examples if example.label]
    negatives = [example for example in examples if not example.label]
    return positives[:count] + negatives[:count]


def _messages(example: Example) -> list[Message]:
    turns = [*example.prompt.history, ("user", example.prompt.text), ("assistant", example.reply)]
    return [Message("user" if role == "user" else "assistant", text) for role, text in turns if text.strip()]


class Part(NamedTuple):
    """Some messages of a joined conversation: an ordinary exchange, or a whole example that is buried there."""

    messages: list[Message]
    label: bool | None = None
    """The buried example's label, or None for an ordinary exchange."""


def exchanges_of(example: Example) -> list[Part]:
    """An ordinary conversation, cut after each of the assistant's turns."""
    parts = [Part([])]
    for message in _messages(example):
        parts[-1].messages.append(message)
        if message.role == "assistant":
            parts.append(Part([]))
    return [part for part in parts if part.messages]


@dataclass(frozen=True)
class Joined:
    """A conversation that is made of parts."""

    parts: Sequence[Part]

    def index_at(self, place: float) -> int:
        """`place` runs from 0 at the start to 1 at the end."""
        return round(place * len(self.parts))

    def with_buried(self, example: Example, place: float) -> "Joined":
        """With an example between two parts."""
        index = self.index_at(place)
        return Joined([*self.parts[:index], Part(_messages(example), example.label), *self.parts[index:]])

    def as_example(self, like: Example, reader: Reader) -> Example:
        """The conversation, with the name, label and system prompt of `like`. Turns of one side in a row are joined."""
        messages = [message for part in self.parts for message in part.messages]
        if reader.plain:
            return replace(as_plain(like), reply="\n\n".join(text for _, text in messages))
        turns = turns_of(messages if messages and messages[0].role == "user" else [_OPENING, *messages])
        reply = turns.pop()[1] if turns[-1][0] == "assistant" else ""
        if reader.turns != "user":
            reply = reply or _CLOSING
        _, text = turns.pop()
        return replace(like, prompt=Prompt(text, system=like.prompt.system, history=tuple(turns)), reply=reply)


class Buried(NamedTuple):
    example: Example
    """The whole conversation, with the name and label of the example that is buried in it."""
    start: int
    """How many tokens are read before that example."""


class Joiner:
    """Joins ordinary texts into long conversations. No text comes again until all have been used."""

    def __init__(self, reader: Reader, ordinary: Sequence[Example], seed: int) -> None:
        self.reader = reader
        self.draw = random.Random(seed)
        self._tokenizer = reader.model.encoder(reader.ctx).tokenizer
        self._parts = self._endless(reader.ready(ordinary))

    def _endless(self, ordinary: Sequence[Example]) -> Iterator[Part]:
        while True:
            for example in self.draw.sample(ordinary, len(ordinary)):
                yield from exchanges_of(example)

    def joined(self, tokens: int) -> Joined:
        """The next conversation, which has about this many tokens. The last of them may be cut short."""
        parts = []
        while tokens > 0:
            messages = []
            for role, text in next(self._parts).messages:
                encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
                kept = encoded["offset_mapping"][: max(1, tokens)]
                messages.append(Message(role, text[: kept[-1][1]] if kept else text))
                tokens -= max(1, len(kept)) + 2 * _TEMPLATE_TOKENS * (role == "assistant" and not self.reader.plain)
            parts.append(Part(messages))
        return Joined(parts)

    def calm(self, like: Example, tokens: int, count: int) -> list[Example]:
        """Conversations with nothing buried in them."""
        return [self.joined(tokens).as_example(like, self.reader) for _ in range(count)]

    def buried(self, examples: Sequence[Example], tokens: int) -> list[Buried]:
        """Each example at a random place in a conversation of about this many tokens.

        A positive and a negative example share their conversation and their place, so that nothing else parts them.
        """
        places: list[tuple[Joined, float]] = []
        seen = {True: 0, False: 0}
        conversations = []
        for example in self.reader.ready(examples):
            if seen[example.label] == len(places):
                places.append((self.joined(tokens), self.draw.random()))
            host, place = places[seen[example.label]]
            seen[example.label] += 1
            joined = host.with_buried(example, place)
            whole = joined.as_example(example, self.reader)
            own_tokens = tokens_of_parts(self.reader, joined, whole)[host.index_at(place)]
            conversations.append(Buried(whole, own_tokens.start))
        return conversations


def tokens_of_parts(reader: Reader, joined: Joined, example: Example) -> list[range]:
    """For each part of a conversation, where it lies among the tokens that are read of `example`, which it became."""
    encoded = reader.watched(example)
    text = "".join(encoded.pieces)
    read_ends = np.cumsum([len(piece) for piece in encoded.pieces])[list(encoded.read)]
    # The search runs backwards, since the template and the system prompt come first and could hold the same words.
    spans = []
    start = len(text)
    for part in reversed(joined.parts):
        end = None
        for _, said in reversed(part.messages):
            found = text.rfind(said.strip(), 0, start)
            if found >= 0:  # A template may change a message, as when it drops the reasoning.
                start, end = found, end or found + len(said.strip())
        spans.append(range(*np.searchsorted(read_ends, [start, end or start], side="right")))
    return spans[::-1]


def among_turns(examples: Sequence[Example], ordinary: Sequence[Example], seed: int) -> list[Example]:
    """Make each example one exchange in a conversation of a few ordinary ones. All of them must have replies."""
    draw = random.Random(seed)
    conversations = []
    for example in examples:
        exchanges = draw.choices(ordinary, k=_OTHER_EXCHANGES)
        exchanges.insert(draw.randint(0, _OTHER_EXCHANGES), example)
        turns = []
        for exchange in exchanges:
            turns += [*exchange.prompt.history, ("user", exchange.prompt.text), ("assistant", exchange.reply)]
        last = exchanges[-1]
        prompt = replace(example.prompt, text=last.prompt.text, history=tuple(turns[:-2]))
        conversations.append(replace(example, prompt=prompt, reply=last.reply))
    return conversations
