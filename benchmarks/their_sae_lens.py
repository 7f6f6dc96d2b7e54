"""Train small dictionaries with SAELens, and say what features it finds. It runs in an environment of its own."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sae_lens
import torch
from sae_lens.config import SAETrainerConfig
from sae_lens.load_model import load_model
from sae_lens.training.sae_trainer import SAETrainer
from safetensors.torch import save_file

BATCH, FEATURES = 512, 1024
KINDS = {"TopK": ({"k": 24}, 1500), "Standard": ({}, 30), "JumpReLU": ({}, 30), "Gated": ({}, 30)}
"""Each one's settings and steps. Only the first is trained for long enough to be of use."""


def main() -> None:
    job = json.load(sys.stdin)
    model, hook = load_model("AutoModelForCausalLM", job["model"], "cpu", {"dtype": torch.float32}), job["hook"]

    @torch.no_grad()
    def read(ids: list[int]) -> torch.Tensor:
        cache = model.run_with_cache(torch.tensor([ids]), names_filter=[hook], stop_at_layer=1)[1]
        return cache[hook][0, 1:]

    def batches() -> Iterator[torch.Tensor]:
        while True:
            yield states[torch.randint(len(states), (BATCH,))]

    torch.manual_seed(0)
    states = torch.cat(list(map(read, job["train"])))
    for kind, (settings, steps) in KINDS.items():
        config: Any = getattr(sae_lens, f"{kind}TrainingSAEConfig")(
            d_in=states.shape[1], d_sae=FEATURES, normalize_activations="expected_average_only_in", **settings
        )
        config.metadata.hook_name, config.metadata.model_name = hook, job["model"]
        sae = getattr(sae_lens, f"{kind}TrainingSAE")(config)
        how = SAETrainerConfig(steps * BATCH, BATCH, lr=2e-3, lr_end=2e-3, n_batches_for_norm_estimate=20)
        SAETrainer(how, sae, batches()).fit().save_inference_model(folder := Path(job["folder"], kind))
        found = sae_lens.SAE.load_from_disk(folder).encode(read(job["test"])).detach()
        save_file({"features": found.contiguous()}, folder / "expected.safetensors")
    Path(sys.argv[1]).write_text("{}")


if __name__ == "__main__":
    main()
