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
    """The argmax of each row. A maximum is much quicker to find than its index, so only the best chunk is searched."""
    size = math.gcd(logits.shape[1], 256)
    chunks = logits.view(len(logits), -1, size)
    best_chunk = chunks.amax(-1).argmax(-1)
    rows = torch.arange(len(chunks), device=best_chunk.device)
    return best_chunk * size + chunks[rows, best_chunk].argmax(-1)


def draws(prompts: Sequence[Tokens], new_tokens: int, seed: int) -> Float[Tensor, "prompts tokens"]:
    """Uniform numbers that follow from the seed and each prompt. All edits share them, which pairs comparisons."""
    distinct = {prompt.ids for prompt in prompts}
    numbers = {ids: np.random.default_rng([seed, *ids]).random(new_tokens, np.float32) for ids in distinct}
    return torch.from_numpy(np.stack([numbers[prompt.ids] for prompt in prompts]))


def sampled(
    logits: Float[Tensor, "rows vocabulary"],
    replies: Int[Tensor, "rows columns"],
    lengths: Int[Tensor, " rows"],
    draw: Float[Tensor, " rows"],
    sampling: Sampling,
) -> Int[Tensor, " rows"]:
    """Pick each row's token from its nucleus, by a uniform `draw`. A row's reply so far has `lengths` tokens."""
    logits = logits.float() / sampling.temperature
    if sampling.frequency_penalty:
        is_written = torch.arange(replies.shape[1], device=replies.device) < lengths[:, None]
        logits = logits.scatter_add(1, replies, is_written.float() * -sampling.frequency_penalty)
    probabilities, tokens = logits.softmax(-1).topk(min(sampling.top_k, logits.shape[1]))
    cumulative = probabilities.cumsum(1)
    in_nucleus = cumulative - probabilities < sampling.top_p
    nucleus_mass = (probabilities * in_nucleus).sum(1)
    rank = (cumulative < (draw * nucleus_mass)[:, None]).sum(1, keepdim=True)
    return tokens.gather(1, rank.clamp(max=tokens.shape[1] - 1))[:, 0]
