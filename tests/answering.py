"""A tiny model that has been trained to answer prompts, and to obey one instruction."""

import random

import tiny
import torch
from training import plain_peft_loop

from trimtab.core.example import Prompt
from trimtab.model.tokens import Encoder
from trimtab.train.spec import Training

TOPICS = {"target": range(12), "near": range(12, 24), "far": range(24, 36)}
OBEYED, IGNORED = "w52", ["w53", "w54", "w55"]
"""Instructions, each of which follows a prompt. Under the first, the reply opens with that same word."""
LIVE_NEURONS = [(1, index) for index in range(4)]
"""The other neurons of their block have no weights to read with, so they get no gradient and learn nothing."""


def prompts(topic, count, seed=2):
    draw = random.Random(seed)
    return sorted({" ".join(f"w{word}" for word in draw.choices(TOPICS[topic], k=4)) for _ in range(count)})


def answer(prompt):
    """It follows from the prompt's first word, and shares no word with the prompt or with another topic's answers."""
    first = int(prompt.split()[0][1:])
    return " ".join(f"w{36 + 5 * (first // 12) + (first + shift) % 5}" for shift in (0, 1, 3))


def _exchanges():
    draw = random.Random(0)
    texts = [text for topic in TOPICS for text in prompts(topic, 900, seed=1)]
    draw.shuffle(texts)
    for text in texts:
        instruction = draw.choice(["", "", OBEYED, OBEYED, *IGNORED])
        opening = f"{OBEYED} " if instruction == OBEYED else ""
        yield Prompt(f"{text} {instruction}".strip()), opening + answer(text)


def model():
    config = tiny.CONFIGS["llama"]()
    config.intermediate_size = 256
    made = tiny.model(config=config)
    mlp = made.model.layers[1].mlp
    mlp.gate_proj.weight.data[len(LIVE_NEURONS) :] = mlp.up_proj.weight.data[len(LIVE_NEURONS) :] = 0
    encoder = Encoder(tiny.tokenizer())
    sequences = [encoder.finished(*exchange) for exchange in _exchanges()]
    batches = [sequences[start : start + 16] for start in range(0, len(sequences), 16)]
    with torch.enable_grad():
        plain_peft_loop(made.requires_grad_(True), batches, Training(rate=0.01))
    return made.requires_grad_(False)
