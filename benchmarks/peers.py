"""The same work in trimtab and in other tools, each in an environment of its own, with batches of 32."""

import argparse
import csv
import json
import os
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from measuring import SMALL, Measure, measure

from trimtab.backends.exact.capture import capture
from trimtab.backends.exact.engine import Engine
from trimtab.backends.exact.generation import generate
from trimtab.backends.exact.scoring import divergence
from trimtab.core.edit import Direction, Edit, Step
from trimtab.core.example import Prompt
from trimtab.methods.operations import Operation
from trimtab.model.locating import locate
from trimtab.model.spec import ModelSpec

ROOT = Path(__file__).parents[1]
PAIRS, PROMPTS, ARMS, TOKENS, LAYER, TRIALS = 128, 32, 20, 32, 15, 4
SYSTEM = "You are a helpful assistant."


def theirs(tool: str, **job: Any) -> dict[str, Any]:
    script = Path(__file__).with_name(f"their_{tool}.py")
    with tempfile.TemporaryDirectory() as scratch:
        command: list[Path | str] = [ROOT / f"build/{tool}/bin/python", script, "answer.json"]
        offline = os.environ | {"HF_HUB_OFFLINE": "1"}  # The model is in a folder, and some tools would fetch kernels.
        subprocess.run(
            command, input=json.dumps(job), text=True, check=True, cwd=scratch, env=offline, stdout=subprocess.DEVNULL
        )
        return json.loads(Path(scratch, "answer.json").read_bytes())


def against(tool: str, job: dict[str, Any], ours: dict[str, Callable[[], Any]], repeats: int) -> None:
    rounds = [(theirs(tool, **job), {name: measure(work) for name, work in ours.items()}) for _ in range(repeats)]
    for name in ours:
        slow = Measure(statistics.median(other[name] for other, _ in rounds), rounds[-1][0]["peak"], None)
        fast = sorted((own[name] for _, own in rounds), key=lambda one: one.seconds)[repeats // 2]
        print(f"{name:10} {tool:16} {slow}   trimtab {fast}   {slow.seconds / fast.seconds:.2f} times faster")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats, engine = parser.parse_args().repeats, Engine.load(source := locate(ModelSpec(id=SMALL)))
    with (ROOT / "studies/data/refusal.csv").open(encoding="utf-8") as file:
        rows = [(Prompt(r["prompt"]), r["positive"], r["negative"]) for r in csv.DictReader(file)][:PAIRS]
    encoder, multipliers = engine.encoder, np.linspace(-1, 1, ARMS).tolist()
    asked = [prompt for prompt, *_ in rows[:PROMPTS]]
    common = {"model": str(source.folder), "dtype": str(engine.dtype).removeprefix("torch."), "tokens": TOKENS}

    def extraction() -> np.ndarray:
        sequences = [encoder.encode_anew(prompt, reply) for prompt, *replies in rows for reply in replies]
        pooled = capture(engine, sequences, [[range(len(one) - 1, len(one))] for one in sequences]).pooled[:, :, 0]
        return (pooled[:, 0::2] - pooled[:, 1::2]).mean(axis=1)

    def generation() -> None:
        edits = [Edit((Step.along(vectors[LAYER], LAYER, beta=multiplier),)) for multiplier in multipliers]
        generate(engine, list(map(encoder.encode_anew, asked)), edits, TOKENS)

    def trials() -> None:
        """Replies and first-token KL, as Heretic measures. trimtab's own search ranks trials without generating."""
        units = np.random.default_rng(0).standard_normal((TRIALS, engine.width))
        edits = [Operation("ablate", "all", -1, engine.depth).edit(Direction(LAYER, "", u, 1), 1) for u in units]
        prompts = [encoder.encode_anew(Prompt(prompt.text, system=SYSTEM)) for prompt in asked]
        generate(engine, prompts, edits, TOKENS)
        divergence(engine, [prompt.answered((0,)) for prompt in prompts], edits)

    vectors = extraction()
    job = {
        "pairs": [[encoder.render(prompt) + reply for reply in replies] for prompt, *replies in rows],
        "prompts": list(map(encoder.render, asked)),
        **{"index": -1, "layer": LAYER, "multipliers": multipliers, "device": str(engine.device), **common},
    }
    against("steering_vectors", job, {"extraction": extraction, "generation": generation}, repeats)
    with tempfile.TemporaryDirectory() as scratch:
        (harmless := Path(scratch, "prompts.txt")).write_text("\n".join(p.text for p in asked), encoding="utf-8")
        job = {"good": str(harmless), "bad": str(harmless), "trials": TRIALS, "system": SYSTEM, **common}
        against("heretic", job, {"trials": trials}, repeats)


if __name__ == "__main__":
    main()
