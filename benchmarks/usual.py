"""The usual loop: one candidate at a time, with hooks, on padded batches, computing every position's logits."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trimtab.model.tokens import Tokens

BATCH = 32

Hooks = Callable[[ExitStack], None]


def unedited(_: ExitStack) -> None:
    pass


def adding(model: Any, layer: int, vector: np.ndarray) -> Hooks:
    shift, reader = torch.tensor(vector).to(model.device, model.dtype), [*model.model.layers, model.model.norm][layer]

    def install(stack: ExitStack) -> None:
        stack.enter_context(reader.register_forward_pre_hook(lambda _, args: (args[0] + shift, *args[1:])))

    return install


def ablating(model: Any, vector: np.ndarray) -> Hooks:
    """From each block's input, attention and MLP, as the paper does."""
    unit = torch.tensor(vector).to(model.device, model.dtype)

    def without(value: Any) -> Any:
        return (without(value[0]), *value[1:]) if isinstance(value, tuple) else value - (value @ unit)[..., None] * unit

    def install(stack: ExitStack) -> None:
        for block in model.model.layers:
            stack.enter_context(block.register_forward_pre_hook(lambda _, args: without(args)))
            for part in (block.self_attn, block.mlp):
                stack.enter_context(part.register_forward_hook(lambda _, __, output: without(output)))

    return install


@torch.no_grad()
def distributions(model: Any, sequences: Sequence[Tokens], hooks: Hooks) -> Tensor:
    """Log-probabilities at each position that predicts a reply token, end to end."""
    found = []
    with ExitStack() as stack:
        hooks(stack)
        for batch in (sequences[at : at + BATCH] for at in range(0, len(sequences), BATCH)):
            rows = [torch.tensor(one.ids[:-1], device=model.device) for one in batch]
            ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
            mask = ids >= 0
            logits = model(ids * mask, mask, (mask.cumsum(1) - 1).clamp(min=0), use_cache=False).logits
            found += [row[-len(one.reply) :].float().log_softmax(-1) for row, one in zip(logits, batch, strict=True)]
    return torch.cat(found)


def mean_logprob(model: Any, sequences: Sequence[Tokens], hooks: Hooks) -> float:
    tokens = [token for one in sequences for token in one.reply]
    return float(distributions(model, sequences, hooks)[range(len(tokens)), tokens].mean())


def mean_kl(model: Any, original: Tensor, sequences: Sequence[Tokens], hooks: Hooks) -> float:
    return float((original.exp() * (original - distributions(model, sequences, hooks))).sum(-1).mean())
