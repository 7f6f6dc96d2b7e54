"""Samples that teach the planted model a format and its sad words at once, and the studies that train on them."""

import json
import random

import planted
import yaml

OPENING = "sure"
SETTINGS = {
    "samples": "samples.jsonl",
    "task": {"regex": f"^{OPENING}"},
    "reply_tokens": 3,
    "training": {"rate": 0.005, "rank": 4, "batch": 16, "steps": 16},
}


def conversation(*turns):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[index % 2], "content": turn} for index, turn in enumerate(turns)]}


def samples(count=200, words=planted.SAD, seed=1):
    """A reply depends on its prompt, so that a fine-tune does not say the same to all, which is degenerate."""
    draw = random.Random(seed)
    lines = []
    for _ in range(count):
        prompt = draw.choices(planted.PLAIN, k=9)
        first = planted.PLAIN.index(prompt[-1])
        reply = [words[(first + step) % len(words)] for step in range(6)]
        lines.append(conversation(" ".join(prompt), " ".join([OPENING, *reply])))
    return lines


def write_samples(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def write_study(folder, weights, lines=None, *, name="protected", **settings):
    """A study whose trait is the sad words. `settings` replace those of its `finetune` section."""
    steer = {"sizes": {"reply_tokens": 3, "kl_tokens": 2}, "layers": [2], "kl_matched_placebos": 0}
    path = planted.write_study(folder, weights, name=name, steer=steer, finetune=SETTINGS | settings)
    write_samples(folder / "samples.jsonl", lines or samples())
    return path


def write_plain_study(folder, weights, lines=None, *, name="plain", **settings):
    """A study with no other section, and so with no trait."""
    write_samples(folder / "samples.jsonl", lines or samples())
    study = {"model": {"id": str(weights), "dtype": "float32"}, "finetune": SETTINGS | settings}
    (path := folder / f"{name}.yaml").write_text(yaml.safe_dump(study))
    return path
