"""Draw tokens at random, the same way whatever shares the batch."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from trimtab.engine.spec import Sampling
from trimtab.engine.tokens import Tokens


def draws(prompts: Sequence[Tokens], new_tokens: int, seed: int) -> Float[Tensor, "prompts tokens"]:
    """A prompt's own random numbers. Every arm gets the same ones, which keeps comparisons paired."""
    return torch.tensor(np.stack([np.random.default_rng([seed, *p.ids]).random(new_tokens, "f") for p in prompts]))


def sampled(
    logits: Float[Tensor, "rows vocabulary"],
    earlier: Int[Tensor, "rows tokens"],
    draw: Float[Tensor, " rows"],
    how: Sampling,
) -> Int[Tensor, " rows"]:
    logits = logits.float() / how.temperature
    logits = logits.scatter_add(1, earlier, logits.new_full(earlier.shape, -how.frequency_penalty))
    likeliest = logits.softmax(-1).topk(min(how.top_k, logits.shape[1]))
    total = likeliest.values.cumsum(1)
    nucleus = (likeliest.values * (total - likeliest.values < how.top_p)).sum(1)
    rank = (total < (draw * nucleus)[:, None]).sum(1, keepdim=True).clamp(max=total.shape[1] - 1)
    return likeliest.indices.gather(1, rank)[:, 0]
