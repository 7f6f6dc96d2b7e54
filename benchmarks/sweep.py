"""The exact sweep against the usual loop, on the selection of the refusal-direction paper (Arditi et al. 2024).

Each candidate is ablated on two sets of prompts and added on one. Both sides compute a score from the next token's
distribution on the first set under ablation and on the second under addition, and KL on the second under ablation.
It needs torch, transformers and nnsight, and none of the pipeline.
"""

import argparse
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import usual
from large_models import CONFIGS, random_model
from measuring import SMALL, Products, compare, instructions, product_rate

from trimtab.backends.exact.engine import Engine
from trimtab.backends.exact.scoring import divergence, logprobs
from trimtab.core.edit import Edit, Step
from trimtab.core.example import Prompt
from trimtab.model.loading import load_weights
from trimtab.model.locating import locate
from trimtab.model.spec import ModelSpec
from trimtab.model.tokens import Tokens

STRENGTH = 20.0

Candidate = tuple[int, np.ndarray]
Work = tuple[list[Tokens], list[Tokens], Sequence[Candidate]]


def usual_loop(model: Any, first: list[Tokens], second: list[Tokens], candidates: Sequence[Candidate]) -> np.ndarray:
    original = usual.distributions(model, second, usual.unedited)
    return np.array(
        [
            [
                usual.mean_logprob(model, first, usual.ablating(model, unit)),
                usual.mean_logprob(model, second, usual.adding(model, layer, STRENGTH * unit)),
                usual.mean_kl(model, original, second, usual.ablating(model, unit)),
            ]
            for layer, unit in candidates
        ]
    )


def exact_sweep(engine: Engine, first: list[Tokens], second: list[Tokens], candidates: Sequence[Candidate]) -> Any:
    places = [(0, "residual"), *((layer, site) for layer in range(engine.depth) for site in ("attention", "mlp"))]
    ablations = [Edit(tuple(Step.along(u, at, alpha=1, site=site) for at, site in places)) for _, u in candidates]
    additions = [Edit((Step.along(unit, layer, beta=STRENGTH),)) for layer, unit in candidates]
    tables = (
        logprobs(engine, first, ablations),
        logprobs(engine, second, additions),
        divergence(engine, second, ablations),
    )
    return np.stack([table.mean(axis=1) for table in tables], axis=1)


def work(engine: Engine, kind: str, prompts: int, candidates: int) -> Work:
    encoder, texts = engine.encoder, instructions()
    texts *= 1 + 2 * prompts // len(texts)
    if kind == "long":
        asked = [encoder.encode(Prompt(" ".join(texts[at:][:300]))).ids for at in range(2 * prompts)]
        asked = [(*ids[:1995], *ids[-5:]) for ids in asked]
    else:
        asked = [encoder.encode(Prompt(text)).ids for text in texts[: 2 * prompts]]
    if kind == "no system prompt":
        asked = [ids[ids.index(ids[0], 1) :] for ids in asked]
    token = encoder.encode(Prompt("?"), "I").reply[:1]
    sequences = [Tokens(ids + token, len(ids)) for ids in asked]
    units = np.random.default_rng(0).standard_normal((candidates, engine.width)).astype(np.float32)
    placed = [(i * engine.depth // candidates, unit / np.linalg.norm(unit)) for i, unit in enumerate(units)]
    return sequences[:prompts], sequences[prompts:], placed


def against_the_usual_loop(name: str, engine: Engine, model: Any, job: Work, repeats: int) -> None:
    for warming in (lambda *few: exact_sweep(engine, *few), lambda *few: usual_loop(model, *few)):
        warming(job[0][:1], job[1][:1], job[2][:1])
    products = Products(engine.model)

    def counted_sweep() -> Any:
        with products.counting():  # Both sides may run one model, and only the exact sweep's products count.
            return exact_sweep(engine, *job)

    ours, theirs = compare({"ours": counted_sweep, "usual": lambda: usual_loop(model, *job)}, repeats).values()
    share = products.operations / repeats / ours.seconds / product_rate(engine.device, engine.dtype)
    print(
        f"{name:17} usual {theirs}   exact {ours}   {theirs.seconds / ours.seconds:.2f} times faster, at {share:.0%} "
        f"of the product rate; results differ by at most {np.abs(ours.result - theirs.result).max():.3f}"
    )


def scaling(engine: Engine, repeats: int) -> None:
    """Smallest first, since a process seldom gives memory back."""
    jobs = {
        "base": work(engine, "", 16, 5),
        "candidates": work(engine, "", 16, 50),
        "prompts": work(engine, "", 160, 5),
    }
    exact_sweep(engine, *jobs["base"])
    base = compare({"base": partial(exact_sweep, engine, *jobs.pop("base"))}, repeats)["base"]
    for name, job in jobs.items():
        more = compare({name: partial(exact_sweep, engine, *job)}, repeats)[name]
        print(f"Ten times the {name}: time {more.seconds / base.seconds:.1f}x, memory {more.peak / base.peak:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    engine = Engine.load(source := locate(ModelSpec(id=SMALL)))
    rate = product_rate(engine.device, engine.dtype) / 1e9
    print(f"{SMALL}, {engine.dtype} on {engine.device}, {torch.get_num_threads()} threads, {rate:.0f} GFLOP/s")
    scaling(engine, repeats)
    model = load_weights(source).requires_grad_(False)
    for kind, prompts, candidates in (("reference", 32, 30), ("no system prompt", 32, 8), ("long", 1, 2)):
        against_the_usual_loop(kind, engine, model, work(engine, kind, prompts, candidates), repeats)
    for name in ("1B", "8B") if engine.device.type == "cuda" else ():
        model = random_model(CONFIGS[name](), engine.device)
        large = Engine(model, engine.encoder)
        against_the_usual_loop(f"{name}, random", large, model, work(large, "", 32, 30), repeats)


if __name__ == "__main__":
    main()
