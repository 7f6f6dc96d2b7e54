"""Load an export in a process of its own, and score some replies with it."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trimtab.core.errors import Problem
from trimtab.export import EXPORTERS
from trimtab.model.source import ModelSource
from trimtab.model.spec import ModelSpec
from trimtab.model.tokens import Tokens


def logprobs_here(name: str, folder: Path, source: ModelSource, sequences: Sequence[Tokens]) -> list[float]:
    """One sequence at a time, by the model's own forward pass."""
    import torch

    found, edited = [], EXPORTERS[name]().reloaded(folder, source)
    for one in sequences:
        with edited(one.prompt_length) as model, torch.no_grad():
            logits = model(torch.tensor([one.ids], device=model.device), use_cache=False).logits[0, one.predictors]
            found += logits.float().log_softmax(-1)[range(len(one.reply)), list(one.reply)].tolist()
    return found


def logprobs_elsewhere(name: str, folder: Path, source: ModelSource, sequences: Sequence[Tokens]) -> np.ndarray:
    job = {
        "format": name,
        "folder": str(folder),
        "model": [source.spec.model_dump(mode="json"), str(source.folder)],
        "sequences": [[one.ids, one.prompt_length] for one in sequences],
    }
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", __name__, "logprobs.json"]
        done = subprocess.run(command, input=json.dumps(job), capture_output=True, text=True, cwd=scratch)
        if done.returncode:
            raise Problem(f"The {name} export could not be loaded again, so it was not made.\n{done.stderr[-1500:]}")
        return np.array(json.loads(Path(scratch, "logprobs.json").read_bytes()))


if __name__ == "__main__":
    job = json.load(sys.stdin)
    original = ModelSource(ModelSpec(**job["model"][0]), Path(job["model"][1]), None, {})
    scored = [Tokens(tuple(ids), length) for ids, length in job["sequences"]]
    Path(sys.argv[1]).write_text(json.dumps(logprobs_here(job["format"], Path(job["folder"]), original, scored)))
