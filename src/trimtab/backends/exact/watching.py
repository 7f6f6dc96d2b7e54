"""Read activations token by token, in conversations of any length."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from trimtab.backends.exact.engine import Engine, shrinking
from trimtab.core.example import Prompt, Turns
from trimtab.model.tokens import Encoder, Tokens

_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
"""Unicode's noncharacters, which show where a template has put each turn."""
_LONGEST_PASS = 8192


@dataclass(frozen=True)
class Watched:
    ids: tuple[int, ...]
    read: Sequence[int]
    """The tokens whose activations are wanted."""
    pieces: Sequence[str] = ()
    """Each token's text."""


def watched(encoder: Encoder, prompt: Prompt, reply: str, turns: Turns) -> Watched:
    """What the turns say is read. The template's own tokens, reasoning markers and the system prompt are not."""

    def marked(role: str, text: str) -> str:
        text = text.replace(_OPEN, "").replace(_CLOSE, "")
        body = text.strip()
        if not body or turns not in ("all", role):
            return text
        return text.replace(body, _OPEN + body + _CLOSE, 1)

    templated = encoder.uses_template(prompt)
    parts = re.split(f"([{_OPEN}{_CLOSE}])", encoder.render(prompt, reply, marked))
    text = "".join(parts[::2])
    inside = np.repeat([False, *(mark == _OPEN for mark in parts[1::2])], [len(part) for part in parts[::2]])
    found = encoder.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    starts, ends = np.reshape(found["offset_mapping"], (-1, 2)).astype(int).T
    before, first = np.concatenate([[0], inside.cumsum()]), [] if templated else [encoder.first_token]
    read = np.flatnonzero(before[ends] > before[starts]) + len(first)
    pieces = [""] * len(first) + [text[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    return Watched((*first, *found["input_ids"]), read.tolist(), pieces)


def _windows(one: Watched, size: int) -> Iterator[tuple[Tokens, list[int]]]:
    """Each begins with the first token, whose norm is far larger than the others'."""
    for start in range(1, one.read[-1] + 1, size - 1):
        if read := [index - start + 1 for index in one.read if start <= index < start + size - 1]:
            yield Tokens(one.ids[:1] + one.ids[start : start + size - 1], 1), read


@shrinking
def readings(
    engine: Engine,
    texts: Sequence[Watched],
    layers: Sequence[int],
    reduce: Callable[[Float[Tensor, "layers tokens width"]], Tensor] = lambda states: states,
) -> list[Float[np.ndarray, "layers tokens values"]]:
    """`reduce` runs on the device. A text too long for one pass is read in windows, whose results are joined."""
    size = min(engine.config.max_position_embeddings, _LONGEST_PASS)
    windows = [(i, *window) for i, one in enumerate(texts) if one.read for window in _windows(one, size)]
    reduced: dict[int, Tensor] = {}
    for block in engine.lay_out([tokens for _, tokens, _ in windows]):
        streams = engine.forward(engine.inputs(block), layers)
        stream = torch.stack([streams[layer].flatten(0, 1) for layer in layers])
        reduced |= {at: reduce(stream[:, path[windows[at][2]]].float()).cpu() for at, path in block.paths.items()}
    found = [[reduce(torch.zeros(len(layers), 1, engine.width, device=engine.device))[:, :0].cpu()] for _ in texts]
    for at, (index, *_) in enumerate(windows):
        found[index].append(reduced[at])
    return [torch.cat(parts, dim=1).numpy() for parts in found]


def projections(
    engine: Engine, texts: Sequence[Watched], layers: Sequence[int], heads: Float[np.ndarray, "layers width+1 heads"]
) -> list[Float[np.ndarray, "layers tokens heads"]]:
    """Each head's last row is its bias."""
    weights = torch.tensor(heads, device=engine.device)
    return readings(engine, texts, layers, lambda states: torch.baddbmm(weights[:, -1:], states, weights[:, :-1]))
