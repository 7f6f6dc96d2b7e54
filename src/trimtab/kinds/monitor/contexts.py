"""Make a monitor's job harder: put examples in long texts, and in longer conversations."""

import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

from trimtab.core.example import Example, Prompt
from trimtab.kinds.monitor.reading import Reader

_OTHER_EXCHANGES = 3


def some_of_each(examples: Sequence[Example], count: int) -> list[Example]:
    """The first `count` positive examples, and then the first `count` negative ones."""
    positives = [example for example in examples if example.label]
    negatives = [example for example in examples if not example.label]
    return positives[:count] + negatives[:count]


def buried(
    reader: Reader, examples: Sequence[Example], ordinary: Sequence[Example], tokens: int, seed: int
) -> list[Example]:
    """Lengthen each example to about `tokens` tokens.

    The last turn that the monitor reads is filled with ordinary texts, and its own text stands at a random place there.
    """

    def reads_the_reply(example: Example) -> bool:
        return bool(example.reply) and reader.turns != "user"

    def last_turn_read(example: Example) -> str:
        return example.reply if reads_the_reply(example) else example.prompt.text

    encoder = reader.model.encoder(reader.ctx)
    draw = random.Random(seed)
    filler_tokens = {}
    for text in map(last_turn_read, ordinary):
        line = Prompt(f"{text}\n", chat=False)
        filler_tokens[text] = max(1, len(encoder.encode(line)))

    lengthened = []
    for example in reader.ready(examples):
        room = tokens - len(encoder.encode(example.prompt, example.reply))
        fillers = cycle(draw.sample(list(filler_tokens), len(filler_tokens)))
        lines = []
        while room > 0:
            filler = next(fillers)
            lines.append(filler)
            room -= filler_tokens[filler]
        lines.insert(draw.randint(0, len(lines)), last_turn_read(example))
        whole = "\n".join(lines)
        if reads_the_reply(example):
            lengthened.append(replace(example, reply=whole))
        else:
            lengthened.append(replace(example, prompt=replace(example.prompt, text=whole)))
    return lengthened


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
