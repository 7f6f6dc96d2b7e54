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
    """Each reply token's log-probability under an export, from a plain forward pass on one sequence at a time."""
    import torch

    edited_for = EXPORTERS[name]().reloaded(folder, source)
    found = []
    for sequence in sequences:
        with edited_for(sequence.prompt_length) as model, torch.no_grad():
            ids = torch.tensor([sequence.ids], device=model.device)
            logits = model(ids, use_cache=False).logits[0, sequence.predictors]
        distributions = logits.float().log_softmax(-1)
        found += distributions[range(len(sequence.reply)), list(sequence.reply)].tolist()
    return found


def logprobs_elsewhere(name: str, folder: Path, source: ModelSource, sequences: Sequence[Tokens]) -> np.ndarray:
    """Run `logprobs_here` in a new process, which has nothing but the exported files and the original model."""
    job = {
        "format": name,
        "folder": str(folder),
        "model": [source.spec.model_dump(mode="json"), str(source.folder)],
        "adapter": source.adapter_folder and str(source.adapter_folder),
        "sequences": [[sequence.ids, sequence.prompt_length] for sequence in sequences],
    }
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", __name__, "logprobs.json"]
        done = subprocess.run(command, input=json.dumps(job), capture_output=True, text=True, cwd=scratch)
        if done.returncode:
            raise Problem(f"The {name} export could not be loaded again, so it was not made.\n{done.stderr[-1500:]}")
        return np.array(json.loads(Path(scratch, "logprobs.json").read_bytes()))


def _main() -> None:
    """Read a job from standard input, and write its log-probabilities to the file that the argument names."""
    job = json.load(sys.stdin)
    spec, model_folder = job["model"]
    adapter_folder = Path(job["adapter"]) if job["adapter"] else None
    original = ModelSource(ModelSpec(**spec), Path(model_folder), None, files={}, adapter_folder=adapter_folder)
    sequences = [Tokens(tuple(ids), prompt_length) for ids, prompt_length in job["sequences"]]
    logprobs = logprobs_here(job["format"], Path(job["folder"]), original, sequences)
    Path(sys.argv[1]).write_text(json.dumps(logprobs))


if __name__ == "__main__":
    _main()
