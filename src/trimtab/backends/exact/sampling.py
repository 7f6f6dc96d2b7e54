"""Pick tokens: the likeliest, or at random in the same way whatever shares the batch."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from trimtab.model.spec import Sampling
from trimtab.model.tokens import Tokens


def likeliest(logits: Float[Tensor, "rows vocabulary"]) -> Int[Tensor, " rows"]:
    """The argmax. A maximum is much quicker to find than its place, so the place is sought in one block only."""
    size = math.gcd(logits.shape[1], 256)
    blocks = logits.view(len(logits), -1, size)
    best = blocks.amax(-1).argmax(-1)
    return best * size + blocks[torch.arange(len(blocks), device=best.device), best].argmax(-1)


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
    top = logits.softmax(-1).topk(min(how.top_k, logits.shape[1]))
    total = top.values.cumsum(1)
    nucleus = (top.values * (total - top.values < how.top_p)).sum(1)
    rank = (total < (draw * nucleus)[:, None]).sum(1, keepdim=True).clamp(max=total.shape[1] - 1)
    return top.indices.gather(1, rank)[:, 0]
