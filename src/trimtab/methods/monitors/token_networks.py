"""The rolling-attention and MultiMax probes (Kramár et al. 2026): a small network on each token, trained on texts.

A text's score comes from its highest tokens, so the network learns most from those tokens of a negative text that look
most like the trait. On a few hundred texts, that alone teaches it single words. So, unlike in the paper, its features
get noise, and each token is also trained towards its text's label.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, linear, pad

from trimtab.methods.monitors.poolings import NETWORK_HEADS
from trimtab.methods.solvers.devices import to_device, to_host
from trimtab.methods.solvers.standardising import Standardised

_HIDDEN = 100
_STEPS = 400
_FEWEST_STEPS = 60
_MOST_EPOCHS = 30
_TOKENS_PER_CLASS = 512
"""About this many tokens of each class make one batch."""
_LEARNING_RATE = 2e-3
_DECAY = 0.1
_DROPOUT = 0.3
_NOISE = 2
"""The standard deviation of the noise that is added to each standardised feature."""
_NOISE_ROWS = 4096

Layer = tuple[Float[Tensor, "outputs inputs"], Float[Tensor, " outputs"]]
TextLogits = Callable[[Float[Tensor, "tokens outputs"], Int[Tensor, " tokens"], int, int], Float[Tensor, " texts"]]
"""A pooling that has gradients. It is given each token's outputs and text, the number of texts, and the window."""


def _highest_by_text(rows: Float[Tensor, "tokens columns"], text_of: Tensor, texts: int) -> Tensor:
    lowest = rows.new_full((texts, rows.shape[1]), -math.inf)
    return lowest.scatter_reduce(0, text_of[:, None].expand_as(rows), rows, "amax")


def multimax_logits(outputs: Tensor, text_of: Tensor, texts: int, window: int) -> Tensor:
    """`multimax` pooling, of texts whose tokens lie end to end."""
    return _highest_by_text(outputs, text_of, texts).sum(dim=1)


def rolling_attention_logits(outputs: Tensor, text_of: Tensor, texts: int, window: int) -> Tensor:
    """`rolling_attention` pooling, of texts whose tokens lie end to end."""
    values, scores = pad(outputs.T, (window - 1, 0)).unfold(1, window, 1).mT.chunk(2)
    in_other_text = text_of != pad(text_of, (window - 1, 0), value=-1).unfold(0, window, 1).T
    weights = scores.masked_fill(in_other_text, -math.inf).softmax(dim=1)
    by_window = (weights * values).sum(dim=(0, 1))
    return _highest_by_text(by_window[:, None], text_of, texts)[:, 0]


def _initial_layer(inputs: int, outputs: int, generator: torch.Generator, device: str) -> Layer:
    """The weights are drawn on the CPU, so that every device starts alike."""
    weights = torch.empty(outputs, inputs).uniform_(-1, 1, generator=generator) / math.sqrt(inputs)
    return weights.to(device).requires_grad_(), torch.zeros(outputs, device=device, requires_grad=True)


def _forward(layers: Sequence[Layer], features: Tensor) -> Tensor:
    for weights, bias in layers[:-1]:
        features = linear(features, weights, bias).relu()
    return linear(features, *layers[-1])


def _batches(texts: np.ndarray, lengths: np.ndarray, draw: np.random.Generator) -> Iterator[list[int]]:
    """Endless batches of these texts, which go through all of them before any comes again."""
    batch, tokens = [], 0
    while True:
        for text in draw.permutation(texts).tolist():
            batch.append(text)
            tokens += lengths[text]
            if tokens >= _TOKENS_PER_CLASS:
                yield batch
                batch, tokens = [], 0


def fit_network(
    texts: Sequence[Float[np.ndarray, "tokens width"]],
    labels: np.ndarray,
    text_logits: TextLogits,
    outputs: int,
    window: int,
    seed: int,
    device: str,
) -> tuple[Float[np.ndarray, "inputs+1 outputs"], ...]:
    """Train a network whose pooled outputs give each text's label. The last row of each layer holds its biases."""
    standard = Standardised.of(np.concatenate(texts), device)
    token_count, width = standard.values.shape
    lengths = np.array([len(text) for text in texts])
    tokens_of = np.split(np.arange(token_count), np.cumsum(lengths)[:-1])
    generator, draw = torch.Generator().manual_seed(seed), np.random.default_rng(seed)
    layers = [_initial_layer(*shape, generator, device) for shape in pairwise((width, _HIDDEN, _HIDDEN, outputs))]
    # Drawing noise for every token would take longer than the step, so each token takes a row of these tables.
    is_kept = torch.rand(_NOISE_ROWS, width, generator=generator) > _DROPOUT
    masks = (is_kept / (1 - _DROPOUT)).to(device)
    noise = (_NOISE * torch.randn(_NOISE_ROWS, width, generator=generator)).to(device)

    steps = int(np.clip(_MOST_EPOCHS * token_count / (2 * _TOKENS_PER_CLASS), _FEWEST_STEPS, _STEPS))
    parameters = [tensor for layer in layers for tensor in layer]
    optimiser = torch.optim.AdamW(parameters, _LEARNING_RATE, weight_decay=_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)
    by_class = [_batches(np.flatnonzero(labels == label), lengths, draw) for label in (True, False)]
    for _, positives, negatives in zip(range(steps), *by_class, strict=False):
        batch = positives + negatives
        tokens = to_device(np.concatenate([tokens_of[text] for text in batch]), device, torch.int64)
        text_of = to_device(np.repeat(np.arange(len(batch)), lengths[batch]), device, torch.int64)
        rows = to_device(draw.integers(_NOISE_ROWS, size=len(tokens)), device, torch.int64)
        by_token = _forward(layers, standard.values[tokens] * masks[rows] + noise[rows])
        targets = to_device(labels[batch], device)
        on_texts = binary_cross_entropy_with_logits(text_logits(by_token, text_of, len(batch), window), targets)
        on_tokens = binary_cross_entropy_with_logits(by_token[:, :NETWORK_HEADS].sum(dim=1), targets[text_of])
        loss = on_texts + on_tokens
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()

    on_raw_features = [standard.raw(*layers[0]), *((to_host(weights), to_host(bias)) for weights, bias in layers[1:])]
    return tuple(np.vstack([weights.T, bias]).astype(np.float32) for weights, bias in on_raw_features)
