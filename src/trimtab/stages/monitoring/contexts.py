"""Make a monitor's job harder: put examples in long texts, and in longer conversations."""

import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

from trimtab.core.example import Example, Prompt
from trimtab.engine.tokens import Encoder

_OTHER_TURNS = 3


def some_of_each(examples: Sequence[Example], count: int) -> list[Example]:
    return [one for label in (True, False) for one in [own for own in examples if own.label is label][:count]]


def buried(
    encoder: Encoder, examples: Sequence[Example], ordinary: Sequence[Example], tokens: int, seed: int
) -> list[Example]:
    """Each at a random depth in ordinary texts of its own, which fill the turn that it stands in."""
    draw, found = random.Random(seed), []
    texts = [one.reply or one.prompt.text for one in ordinary]
    sizes = {text: len(encoder.encode(Prompt(f"{text}\n", chat=False))) for text in texts}
    for example in examples:
        room, filler = tokens - len(encoder.encode(example.prompt, example.reply)), []
        for text in cycle(draw.sample(texts, len(texts))):
            if room <= 0:
                break
            room, filler = room - max(1, sizes[text]), [*filler, text]
        filler.insert(draw.randint(0, len(filler)), example.reply or example.prompt.text)
        whole = "\n".join(filler)
        found.append(
            replace(example, reply=whole)
            if example.reply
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
