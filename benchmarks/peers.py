"""Extraction and steered generation against the steering-vectors package, which gets batches of 32."""

import argparse
import csv
import json
import statistics
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
from measuring import SMALL, Measure, measure

from trimtab.core.edit import Edit, Step
from trimtab.core.example import Prompt
from trimtab.engine.capture import capture
from trimtab.engine.engine import Engine
from trimtab.engine.generation import generate
from trimtab.engine.source import locate
from trimtab.engine.spec import ModelSpec

ROOT = Path(__file__).parents[1]
PAIRS, PROMPTS, ARMS, TOKENS, LAYER = 128, 32, 20, 32, 15


def steering_vectors(**job: Any) -> dict[str, Any]:
    """Its vectors are by our layers."""
    command = [ROOT / "build/steering-vectors/bin/python", Path(__file__).with_name("their_steering_vectors.py")]
    return json.loads(
        subprocess.run(command, input=json.dumps(job), stdout=subprocess.PIPE, text=True, check=True).stdout
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    engine = Engine.load(source := locate(ModelSpec(id=SMALL)))
    with (ROOT / "studies/data/refusal.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))[:PAIRS]
    encoder, sides, multipliers = engine.encoder, ("positive", "negative"), np.linspace(-1, 1, ARMS).tolist()
    prompts = [Prompt(row["prompt"]) for row in rows]

    def extraction() -> np.ndarray:
        sequences = [
            encoder.encode(prompt, row[side]) for prompt, row in zip(prompts, rows, strict=True) for side in sides
        ]
        pooled = capture(engine, sequences, [[range(len(one) - 1, len(one))] for one in sequences]).pooled[:, :, 0]
        return (pooled[:, 0::2] - pooled[:, 1::2]).mean(axis=1)

    def generation() -> Any:
        edits = [Edit((Step.along(vectors[LAYER], LAYER, beta=multiplier),)) for multiplier in multipliers]
        return generate(engine, list(map(encoder.encode, prompts[:PROMPTS])), edits, TOKENS)

    vectors, rounds = extraction(), []
    for _ in range(parser.parse_args().repeats):
        theirs = steering_vectors(
            model=str(source.folder),
            dtype=str(engine.dtype).removeprefix("torch."),
            device=str(engine.device),
            pairs=[
                [encoder.render(prompt) + row[side] for side in sides]
                for prompt, row in zip(prompts, rows, strict=True)
            ],
            prompts=list(map(encoder.render, prompts[:PROMPTS])),
            **{"index": -1, "layer": LAYER, "multipliers": multipliers, "tokens": TOKENS},
        )
        rounds.append((theirs, {"extraction": measure(extraction), "generation": measure(generation)}))
    for name in ("extraction", "generation"):
        slow = statistics.median(theirs[name] for theirs, _ in rounds)
        fast = sorted((ours[name] for _, ours in rounds), key=lambda one: one.seconds)[len(rounds) // 2]
        print(
            f"{name:10} steering-vectors {Measure(slow, theirs['peak'], None)}   ours {fast}",
            f"  {slow / fast.seconds:.2f} times faster",
        )


if __name__ == "__main__":
    main()
