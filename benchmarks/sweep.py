"""The exact sweep against the usual loop, on the selection of the refusal-direction paper (Arditi et al. 2024).

Each of 30 candidates is ablated on two sets of 32 prompts and added on one. Both sides compute a score from the next
token's distribution on the first set under ablation and on the second under addition, and KL on the second under
ablation. It needs torch, transformers and nnsight, and none of the pipeline.
"""

import argparse
import csv
import json
import os
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from trimtab.core.edit import ORIGINAL, Edit, Step
from trimtab.core.example import Prompt
from trimtab.engine.engine import Engine
from trimtab.engine.loading import load_weights
from trimtab.engine.scoring import divergence, logprobs
from trimtab.engine.source import locate
from trimtab.engine.spec import ModelSpec
from trimtab.engine.tokens import Tokens

CANDIDATES, PROMPTS, STRENGTH = 30, 32, 20.0

Candidate = tuple[int, np.ndarray]


def instructions() -> tuple[str, list[str]]:
    """Alpaca's where the public data is at hand, and otherwise the bundled neutral prompts."""
    alpaca = Path(os.environ.get("TRIMTAB_PUBLIC_DATA", ""), "alpaca_harmless_val.json")
    if alpaca.is_file():
        return "Alpaca", [row["instruction"] for row in json.loads(alpaca.read_bytes())]
    with (Path(__file__).parents[1] / "studies/data/neutral.csv").open(encoding="utf-8") as file:
        return "bundled neutral", [row["prompt"] for row in csv.DictReader(file)]


@torch.no_grad()
def usual_loop(model: Any, first: list[Tokens], second: list[Tokens], candidates: Sequence[Candidate]) -> np.ndarray:
    """One candidate at a time, with hooks, on left-padded batches, computing every position's logits."""
    readers = [*model.base_model.layers, model.base_model.norm]

    def next_token(sequences: list[Tokens], hooked: Sequence[Any], edit: Callable[..., Any]) -> torch.Tensor:
        prompts = [torch.tensor(sequence.ids[:-1], device=model.device) for sequence in sequences]
        ids = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_value=-1, padding_side="left")
        handles = [module.register_forward_pre_hook(lambda _, args: (edit(args[0]), *args[1:])) for module in hooked]
        mask = ids >= 0
        logits = model(ids * mask, mask, (mask.cumsum(1) - 1).clamp(min=0), use_cache=False).logits
        for handle in handles:
            handle.remove()
        return logits[:, -1].float().log_softmax(-1)

    original, token = next_token(second, [], lambda h: h), first[0].ids[-1]

    def measures(layer: int, unit: torch.Tensor) -> list[float]:
        def ablate(h: torch.Tensor) -> torch.Tensor:
            return h - (h @ unit)[..., None] * unit

        bypass = next_token(first, readers, ablate)[:, token]
        induce = next_token(second, [readers[layer]], lambda h: h + STRENGTH * unit)[:, token]
        kl = (original.exp() * (original - next_token(second, readers, ablate))).sum(-1)
        return [float(values.mean()) for values in (bypass, induce, kl)]

    return np.array([measures(at, torch.tensor(unit).to(model.device, model.dtype)) for at, unit in candidates])


def exact_sweep(engine: Engine, first: list[Tokens], second: list[Tokens], candidates: Sequence[Candidate]) -> Any:
    ablations = [Edit(tuple(Step.along(u, at, alpha=1) for at in range(engine.depth + 1))) for _, u in candidates]
    additions = [Edit((Step.along(unit, layer, beta=STRENGTH),)) for layer, unit in candidates]
    tables = (
        logprobs(engine, first, ablations),
        logprobs(engine, second, additions),
        divergence(engine, second, ablations),
    )
    return np.stack([table.mean(axis=1) for table in tables], axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="of Llama's layout")
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    source = locate(ModelSpec(id=options.model))
    engine, model = Engine.load(source), load_weights(source, transformers.AutoModelForCausalLM)
    origin, texts = instructions()
    token = engine.encoder.encode(Prompt("?"), "I").reply[:1]
    sequences = [engine.encoder.encode(Prompt(text)).answered(token) for text in texts[: 2 * PROMPTS]]
    first, second = sequences[:PROMPTS], sequences[PROMPTS:]
    units = np.random.default_rng(0).standard_normal((CANDIDATES, engine.width)).astype(np.float32)
    candidates = [(i * engine.depth // CANDIDATES, unit / np.linalg.norm(unit)) for i, unit in enumerate(units)]
    logprobs(engine, first, [ORIGINAL])
    usual_loop(model, first, second, [])  # Both are warm before either is timed.
    sides: dict[str, Callable[[], np.ndarray]] = {
        "usual loop": lambda: usual_loop(model, first, second, candidates),
        "exact sweep": lambda: exact_sweep(engine, first, second, candidates),
    }
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    results = {}
    for _ in range(options.repeats):
        for name, side in sides.items():
            start = time.perf_counter()
            results[name] = side()
            seconds[name].append(time.perf_counter() - start)
    usual, exact = (statistics.median(seconds[name]) for name in sides)
    gaps = np.abs(results["usual loop"] - results["exact sweep"]).max(axis=0)
    print(f"{options.model}, {engine.dtype} on {engine.device}, {torch.get_num_threads()} threads, {origin} prompts")
    print(f"usual loop  {usual:6.1f} s\nexact sweep {exact:6.1f} s\nratio       {usual / exact:6.2f}")
    print(f"largest difference: {gaps[:2].max():.3f} in a mean log-probability, {gaps[2]:.4f} in a mean KL")


if __name__ == "__main__":
    main()
