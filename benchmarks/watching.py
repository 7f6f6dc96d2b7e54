"""A scan beside a plain forward pass, and a neuron sweep beside one unit at a time."""

import argparse
import random
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
import usual
from measuring import SMALL, Measure, compare, instructions, measure

from trimtab.backends.exact.engine import Engine
from trimtab.backends.exact.generation import generate
from trimtab.backends.exact.watching import projections, watched
from trimtab.core.edit import Edit, Step
from trimtab.core.example import Prompt
from trimtab.methods.monitors import MonitorHeads
from trimtab.model.loading import load_weights
from trimtab.model.locating import locate
from trimtab.model.spec import ModelSpec

GENERIC = ("Tell me a short story.", "What is on your mind?", "Describe something interesting.", "Give me some advice.")
STRENGTHS, UNITS, AT_ONCE = (0.25, 0.4, -0.35), 4, 32


def _transcripts(count: int) -> list[tuple[Prompt, str]]:
    draw, lines = random.Random(0), instructions()
    return [(Prompt(draw.choice(lines)), " ".join(draw.choices(lines, k=draw.randint(2, 20)))) for _ in range(count)]


def _scan(engine: Engine, texts: list[tuple[Prompt, str]], at_once: int) -> None:
    heads = [MonitorHeads(np.ones((engine.width + 1, 3), np.float32)).module(engine.device)]
    for at in range(0, len(texts), at_once):
        part = [watched(engine.encoder, *text, "all") for text in texts[at : at + at_once]]
        projections(engine, part, [engine.depth], heads)


def scan_beside_a_plain_pass(engine: Engine, model: Any, repeats: int) -> dict[str, Measure]:
    """At the last layer, which costs most. The plain pass is padded and sorted by length, and has no output head."""
    count, rows_at_once = (64, 8) if engine.device.type == "cpu" else (512, 64)
    texts = _transcripts(count)

    @torch.no_grad()
    def plain() -> None:
        rows = sorted((torch.tensor(engine.encoder.encode(*text).ids) for text in texts), key=len)
        for at in range(0, len(rows), rows_at_once):
            ids = torch.nn.utils.rnn.pad_sequence(rows[at : at + rows_at_once], batch_first=True)
            model.base_model(ids.to(model.device), use_cache=False)

    return compare({"plain": plain, "scan": partial(_scan, engine, texts, count)}, repeats)


def scanning(engine: Engine, model: Any, repeats: int) -> None:
    found = scan_beside_a_plain_pass(engine, model, repeats)
    ratio = found["scan"].seconds / found["plain"].seconds
    print(f"scan: plain {found['plain']}   trimtab {found['scan']}   {ratio:.2f} times the cost")
    few, many = (measure(partial(_scan, engine, _transcripts(count), 64)) for count in (64, 640))
    print(f"ten times the transcripts: {many.peak / few.peak:.2f} times the memory")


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats, source = parser.parse_args().repeats, locate(ModelSpec(id=SMALL))
    engine = Engine.load(source)
    model = load_weights(source).requires_grad_(False)
    scanning(engine, model, repeats)
    sweeping(engine, model, repeats)


if __name__ == "__main__":
    main()
