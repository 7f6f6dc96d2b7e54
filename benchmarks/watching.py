"""A scan beside a plain forward pass, and a neuron sweep beside one unit at a time."""

import argparse
import random
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
import usual
from measuring import SMALL, compare, instructions, measure

from trimtab.backends.exact.engine import Engine
from trimtab.backends.exact.generation import generate
from trimtab.backends.exact.watching import projections, watched
from trimtab.core.edit import Edit, Step
from trimtab.core.example import Prompt
from trimtab.model.loading import load_weights
from trimtab.model.source import locate
from trimtab.model.spec import ModelSpec

GENERIC = ("Tell me a short story.", "What is on your mind?", "Describe something interesting.", "Give me some advice.")
STRENGTHS, UNITS, AT_ONCE = (0.25, 0.4, -0.35), 4, 32
SHAPE_4B = {
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_key_value_heads": 8,
    "head_dim": 128,
}


def scanning(engine: Engine, model: Any, repeats: int) -> None:
    """At the last layer, which costs most. The plain pass is padded and sorted by length, and has no output head."""
    draw, lines, heads = random.Random(0), instructions(), np.ones((1, engine.width + 1, 3), np.float32)
    texts = [(Prompt(draw.choice(lines)), " ".join(draw.choices(lines, k=draw.randint(2, 20)))) for _ in range(640)]

    def ours(count: int) -> None:
        for at in range(0, count, 64):
            projections(
                engine, [watched(engine.encoder, *text, "all") for text in texts[at : at + 64]], [engine.depth], heads
            )

    @torch.no_grad()
    def plain() -> None:
        rows = sorted((torch.tensor(engine.encoder.encode(*text).ids) for text in texts[:64]), key=len)
        for at in range(0, len(rows), 8):
            model.base_model(torch.nn.utils.rnn.pad_sequence(rows[at : at + 8], True).to(model.device), use_cache=False)

    found = compare({"plain": plain, "scan": partial(ours, 64)}, repeats)
    ratio = found["scan"].seconds / found["plain"].seconds
    print(f"scan: plain {found['plain']}   trimtab {found['scan']}   {ratio:.2f} times the cost")
    print(f"ten times the transcripts: {measure(partial(ours, 640)).peak / found['scan'].peak:.2f} times the memory")


def pushes(engine: Engine, units: int, norm: float) -> list[Edit]:
    writes = engine.layout.neuron_writes(block := engine.depth // 2)
    assert writes is not None
    vectors = torch.nn.functional.normalize(writes[:units]).cpu().numpy()
    return [Edit((Step.along(one, block + 1, beta=norm * strength),)) for one in vectors for strength in STRENGTHS]


def sweeping(engine: Engine, model: Any, repeats: int) -> None:
    """The usual loop hooks one unit at one strength, and generates for the four prompts together or in turn."""
    prompts = [engine.encoder.encode(Prompt(text)) for text in GENERIC]
    stream = engine.forward(engine.inputs(engine.lay_out(prompts)[0]), [layer := engine.depth // 2 + 1])[layer]
    edits, tokenizer = pushes(engine, AT_ONCE, float(stream.float().norm(dim=-1).median())), engine.encoder.tokenizer

    def one_at_a_time(size: int, units: int) -> None:
        for (step,) in (edit.steps for edit in edits[: units * len(STRENGTHS)]):
            for at in range(0, len(prompts), size):
                batch = tokenizer.pad(
                    {"input_ids": [list(p.ids) for p in prompts[at : at + size]]},
                    padding_side="left",
                    return_tensors="pt",
                )
                with ExitStack() as hooks:
                    usual.adding(model, step.layer, step.beta @ step.write)(hooks)
                    model.generate(**batch.to(model.device), max_new_tokens=24, do_sample=False)

    sides = {
        "a rollout at a time": (partial(one_at_a_time, 1, 1), 1),
        "four prompts at a time": (partial(one_at_a_time, 4, UNITS), UNITS),
    }
    found = compare(
        {name: job for name, (job, _) in sides.items()} | {"ours": partial(generate, engine, prompts, edits, 24)},
        repeats,
    )
    rollouts = len(STRENGTHS) * len(prompts)
    ours = found["ours"].seconds / AT_ONCE / rollouts
    for name, (_, units) in sides.items():
        theirs = found[name].seconds / units / rollouts
        print(f"sweep: {name} {1000 * theirs:.0f} ms   trimtab {1000 * ours:.1f} ms   ratio {theirs / ours:.1f}")


def on_a_gpu(small: Engine) -> None:
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.Qwen3Config(**SHAPE_4B), dtype=torch.bfloat16
        )
    engine, prompts = (
        Engine(model.eval().requires_grad_(False), small.encoder),
        [small.encoder.encode(Prompt(t)) for t in GENERIC],
    )
    edits = pushes(engine, 95_000 // len(STRENGTHS) // len(prompts), 1)
    size = 8 * AT_ONCE * len(STRENGTHS)
    print(
        "95,000 rollouts of 96 tokens, 4B shape:",
        measure(
            lambda: sum(len(generate(engine, prompts, edits[at : at + size], 96)) for at in range(0, len(edits), size))
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats, source = parser.parse_args().repeats, locate(ModelSpec(id=SMALL))
    engine = Engine.load(source)
    model = load_weights(source).requires_grad_(False)
    scanning(engine, model, repeats)
    sweeping(engine, model, repeats)
    if torch.cuda.is_available():
        on_a_gpu(engine)


if __name__ == "__main__":
    main()
