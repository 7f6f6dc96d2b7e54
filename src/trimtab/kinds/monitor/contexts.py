"""Make a monitor's job harder: put examples in long texts, and in longer conversations."""

import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

from trimtab.core.example import Example, Prompt
from trimtab.kinds.monitor.reading import Reader

_OTHER_TURNS = 3


def some_of_each(examples: Sequence[Example], count: int) -> list[Example]:
    return [one for label in (True, False) for one in [own for own in examples if own.label is label][:count]]


def buried(
    reader: Reader, examples: Sequence[Example], ordinary: Sequence[Example], tokens: int, seed: int
) -> list[Example]:
    """Each at a random depth in ordinary texts of its own, which fill the last of its turns that is read."""

    def said(example: Example) -> str:
        return example.reply if in_reply(example) else example.prompt.text

    def in_reply(example: Example) -> bool:
        return bool(example.reply) and reader.turns != "user"

    encoder, draw, found = reader.cached_model.model.encoder(reader.cached_model.ctx), random.Random(seed), []
    sizes = {text: max(1, len(encoder.encode(Prompt(f"{text}\n", chat=False)))) for text in map(said, ordinary)}
    for example in reader.ready(examples):
        room, filler = tokens - len(encoder.encode(example.prompt, example.reply)), []
        texts = cycle(draw.sample(list(sizes), len(sizes)))
        while room > 0:
            filler.append(text := next(texts))
            room -= sizes[text]
        filler.insert(draw.randint(0, len(filler)), said(example))
        whole = "\n".join(filler)
        found.append(
            replace(example, reply=whole)
            if in_reply(example)
            else replace(example, prompt=replace(example.prompt, text=whole))
        )
    return found


def among_turns(examples: Sequence[Example], ordinary: Sequence[Example], seed: int) -> list[Example]:
    """Each as one exchange among a few ordinary ones. All of them must have replies."""
    draw, found = random.Random(seed), []
    for example in examples:
        exchanges = draw.choices(ordinary, k=_OTHER_TURNS)
        exchanges.insert(draw.randint(0, _OTHER_TURNS), example)
        turns = [
            turn
            for one in exchanges
            for turn in (*one.prompt.history, ("user", one.prompt.text), ("assistant", one.reply))
        ]
        prompt = replace(example.prompt, text=turns[-2][1], history=tuple(turns[:-2]))
        found.append(replace(example, prompt=prompt, reply=turns[-1][1]))
    return found
