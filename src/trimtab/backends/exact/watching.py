"""Read activations token by token, in conversations of any length."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from trimtab.backends.exact.engine import Engine, retry_with_smaller_batches
from trimtab.backends.exact.gates import closed
from trimtab.backends.exact.packing import PackedBatch
from trimtab.core.edit import ORIGINAL, Edit
from trimtab.core.example import Prompt, Turns
from trimtab.model.interventions import Interventions
from trimtab.model.tokens import Encoder, Tokens

_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
"""Unicode's noncharacters, which show where a template has put each turn."""
_LONGEST_PASS = 8192

Reduce = Callable[[Float[Tensor, "layers tokens width"]], Tensor]
"""It runs on the model's device. It gives three axes, and results are joined along the second."""


@dataclass(frozen=True)
class Watched:
    """A conversation's tokens, and which of them to read."""

    ids: tuple[int, ...]
    read: Sequence[int]
    """The indices of the tokens whose activations are wanted."""
    pieces: Sequence[str] = ()
    """Each token's text."""
    prompt_length: int = 1
    """How many of the tokens are the prompt. Only an edit needs to know, for its scope and its gate."""


def watched(encoder: Encoder, prompt: Prompt, reply: str, turns: Turns, edit: Edit = ORIGINAL) -> Watched:
    """Tokenize a conversation, and find the tokens of what the chosen turns say.

    The template's own tokens, reasoning markers and the system prompt are not read. `edit` is the one that the model
    will have while it reads.
    """

    def marked(role: str, text: str) -> str:
        text = text.replace(_OPEN, "").replace(_CLOSE, "")
        body = text.strip()
        if not body or turns not in ("all", role):
            return text
        return text.replace(body, _OPEN + body + _CLOSE, 1)

    # Splitting gives stretches of text, with a mark between each two.
    parts = re.split(f"([{_OPEN}{_CLOSE}])", encoder.render(prompt, reply, marked))
    stretches, marks = parts[::2], parts[1::2]
    text = "".join(stretches)
    stretch_is_read = [False, *(mark == _OPEN for mark in marks)]
    character_is_read = np.repeat(stretch_is_read, [len(stretch) for stretch in stretches])
    read_characters_before = np.concatenate([[0], character_is_read.cumsum()])

    encoded = encoder.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    starts, ends = np.reshape(encoded["offset_mapping"], (-1, 2)).astype(int).T
    token_is_read = read_characters_before[ends] > read_characters_before[starts]
    pieces = [text[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    prefix = [] if encoder.uses_template(prompt) else [encoder.first_token]
    read = np.flatnonzero(token_is_read) + len(prefix)
    ids = (*prefix, *encoded["input_ids"])
    prompt_length = max(1, len(ids) - len(encoder.encode_anew(prompt, reply).reply)) if edit.steps else 1
    return Watched(ids, read.tolist(), [""] * len(prefix) + pieces, prompt_length)


def longest_pass(engine: Engine) -> int:
    """The most tokens that are read in one piece. A longer text is read in windows."""
    return min(engine.config.max_position_embeddings, _LONGEST_PASS)


class _Window(NamedTuple):
    """A part of a text that fits one pass."""

    text: int
    """The index of the text."""
    tokens: Tokens
    read: list[int]


def _windows(texts: Sequence[Watched], size: int) -> Iterator[_Window]:
    """Cut texts into windows. Each repeats its text's first token, so that no other token gets that one's huge norm."""
    for text_index, text in enumerate(texts):
        if not text.read:
            continue
        for start in range(1, text.read[-1] + 1, size - 1):
            end = start + size - 1
            read = [index - start + 1 for index in text.read if start <= index < end]
            if read:
                ids = text.ids[:1] + text.ids[start:end]
                # The first token is in an edit's `reply` scope only where it is the whole prompt.
                scope_start = max(text.prompt_length - start, int(text.prompt_length > 1))
                yield _Window(text_index, Tokens(ids, 1, scope_start), read)


def gate_is_closed(engine: Engine, texts: Sequence[Watched], edit: Edit) -> Bool[np.ndarray, " texts"]:
    """True for each text on which an edit's gate does not fire. Of a long prompt, the gate sees the end."""
    size = longest_pass(engine)
    prompts = [text.ids[:1] + text.ids[1 : text.prompt_length][1 - size :] for text in texts]
    return closed(engine, [Tokens(ids, len(ids)) for ids in prompts], [edit])[0]


def _read_pass(
    engine: Engine,
    batch: PackedBatch,
    windows: Sequence[_Window],
    layers: Sequence[int],
    pool: Reduce | None,
    project: Reduce,
    interventions: Interventions,
) -> Sequence[Float[Tensor, "layers tokens values"]]:
    """What is read from each of a batch's windows. It comes to the host in one copy."""
    read = [path.numpy()[windows[index].read] for index, path in batch.paths.items()]
    counts = [len(tokens) for tokens in read]
    # Windows that start alike share tokens, and each is projected once.
    distinct, index_of_token = torch.from_numpy(np.concatenate(read)).unique(return_inverse=True)
    distinct = distinct.to(engine.device)

    streams = engine.forward(engine.inputs(batch), layers, interventions)
    states = torch.stack([streams[layer].flatten(0, 1)[distinct] for layer in layers])
    del streams
    values = project(states.float())
    if pool is None:
        return values.cpu().index_select(1, index_of_token).split(counts, dim=1)
    pooled = [pool(values[:, tokens]) for tokens in index_of_token.to(engine.device).split(counts)]
    return torch.cat(pooled, dim=1).cpu().split([one.shape[1] for one in pooled], dim=1)


@retry_with_smaller_batches
def readings(
    engine: Engine,
    texts: Sequence[Watched],
    layers: Sequence[int],
    pool: Reduce | None = None,
    project: Reduce = lambda states: states,
    edit: Edit = ORIGINAL,
) -> list[Float[np.ndarray, "layers tokens values"]]:
    """For each text, the activations at the tokens that are read, while the model has this edit.

    A text too long for one pass is read in windows, whose results are joined. `project` maps each token by itself, so
    it is given all of a pass's tokens at once. `pool` is then given the tokens of one window at a time.
    """
    windows = list(_windows(texts, longest_pass(engine)))
    is_closed = gate_is_closed(engine, texts, edit)
    reduced: dict[int, Tensor] = {}
    for acting, gate_closed in ((edit, False), (ORIGINAL, True)):
        indices = [index for index, window in enumerate(windows) if is_closed[window.text] == gate_closed]
        own = [windows[index] for index in indices]
        interventions = Interventions.from_edits([acting], engine.layout)
        for batch in engine.fill_passes([window.tokens for window in own]):
            values = _read_pass(engine, batch, own, layers, pool, project, interventions)
            reduced.update(zip((indices[index] for index in batch.paths), values, strict=True))

    # A text with nothing to read gets a result of the right shape, with no tokens.
    one_token = project(torch.zeros(len(layers), 1, engine.width, device=engine.device))
    like = pool(one_token) if pool else one_token
    empty = np.empty((like.shape[0], 0, like.shape[2]), np.float32)
    parts_of_text = [[empty] for _ in texts]
    for index, window in enumerate(windows):
        parts_of_text[window.text].append(reduced[index].numpy())
    return [np.concatenate(parts, axis=1) for parts in parts_of_text]


def projections(
    engine: Engine,
    texts: Sequence[Watched],
    layers: Sequence[int],
    heads: Sequence[Callable[[Float[Tensor, "tokens width"]], Float[Tensor, "tokens values"]]],
    edit: Edit = ORIGINAL,
) -> list[Float[np.ndarray, "layers tokens values"]]:
    """For each text, what each layer's heads give at each token that is read. The heads are on the model's device."""

    def project(states: Float[Tensor, "layers tokens width"]) -> Tensor:
        return torch.stack([own(at_layer) for own, at_layer in zip(heads, states, strict=True)])

    return readings(engine, texts, layers, project=project, edit=edit)
