"""Pick tokens: the likeliest, or at random in the same way whatever shares the batch."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from trimtab.model.spec import Sampling
from trimtab.model.tokens import Tokens

GREEDY = Sampling(top_k=1)
"""How a row that does not sample is treated, in a batch where others do."""

Settings = Float[Tensor, "rows 4"]
"""Each row's temperature, top_p, top_k and frequency penalty."""


def likeliest(logits: Float[Tensor, "rows vocabulary"]) -> Int[Tensor, " rows"]:
    """The argmax of each row. A maximum is much quicker to find than its index, so only the best chunk is searched."""
    size = math.gcd(logits.shape[1], 256)
    chunks = logits.view(len(logits), -1, size)
    best_chunk = chunks.amax(-1).argmax(-1)
    rows = torch.arange(len(chunks), device=best_chunk.device)
    return best_chunk * size + chunks[rows, best_chunk].argmax(-1)


def draws(prompts: Sequence[Tokens], samplings: Sequence[Sampling], new_tokens: int) -> Float[Tensor, "prompts tokens"]:
    """Uniform numbers that follow from each prompt and its seed. All edits share them, which pairs comparisons."""
    seeds = [(sampling.seed, *prompt.ids) for prompt, sampling in zip(prompts, samplings, strict=True)]
    numbers = {seed: np.random.default_rng(seed).random(new_tokens, np.float32) for seed in set(seeds)}
    return torch.from_numpy(np.stack([numbers[seed] for seed in seeds]))


def settings_of(samplings: Sequence[Sampling]) -> Settings:
    rows = [[one.temperature, one.top_p, one.top_k, one.frequency_penalty] for one in samplings]
    return torch.tensor(rows, dtype=torch.float32)


def sampled(
    logits: Float[Tensor, "rows vocabulary"],
    replies: Int[Tensor, "rows columns"],
    lengths: Int[Tensor, " rows"],
    draw: Float[Tensor, " rows"],
    settings: Settings,
    greatest_top_k: int,
) -> Int[Tensor, " rows"]:
    """Pick each row's token from its nucleus, by a uniform `draw`. A row's reply so far has `lengths` tokens."""
    temperature, top_p, top_k, frequency_penalty = settings.split(1, dim=1)
    is_written = torch.arange(replies.shape[1], device=replies.device) < lengths[:, None]
    logits = (logits.float() / temperature).scatter_add(1, replies, is_written * -frequency_penalty)
    probabilities, tokens = logits.softmax(-1).topk(min(greatest_top_k, logits.shape[1]))
    cumulative = probabilities.cumsum(1)
    ranks = torch.arange(tokens.shape[1], device=tokens.device)
    in_nucleus = (cumulative - probabilities < top_p) & (ranks < top_k)
    nucleus_mass = (probabilities * in_nucleus).sum(1)
    rank = (cumulative < (draw * nucleus_mass)[:, None]).sum(1, keepdim=True)
    drawn = tokens.gather(1, rank.clamp(max=tokens.shape[1] - 1))[:, 0]
    return torch.where(top_k[:, 0] == 1, likeliest(logits), drawn)
