"""Heretic's side of a comparison. It runs in an environment of its own, with no trimtab."""

import json
import resource
import sys
import time
from pathlib import Path

import torch
from heretic.config import Settings
from heretic.evaluator import Evaluator
from heretic.model import AbliterationParameters, Model


def main() -> None:
    job = json.load(sys.stdin)
    sys.argv, answer = sys.argv[:1], Path(sys.argv[1])
    sets = {f"{kind}_evaluation_prompts": {"dataset": job[kind]} for kind in ("good", "bad")}
    options = {
        "batch_size": 32,
        "max_response_length": job["tokens"],
        "response_prefix": "",
        "system_prompt": job["system"],
    }
    settings = Settings(model=job["model"], dtypes=[job["dtype"]], seed=0, **options, **sets)
    evaluator = Evaluator(settings, model := Model(settings))
    depth, width = len(model.get_layers()), model.model.config.hidden_size
    shares = dict.fromkeys(model.get_abliterable_components(), AbliterationParameters(1, depth / 2, 1, depth))
    start = time.perf_counter()
    for _ in range(job["trials"]):
        model.reset_model()
        model.abliterate(torch.nn.functional.normalize(torch.randn(depth + 1, width)), depth / 2, shares)
        evaluator.get_score()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    answer.write_text(json.dumps({"trials": time.perf_counter() - start, "peak": peak}))


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    main()
