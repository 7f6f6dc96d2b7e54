"""Which prompts each edit acts on."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool

from trimtab.backends.exact.capture import capture
from trimtab.backends.exact.engine import Engine
from trimtab.core.edit import Edit
from trimtab.model.tokens import Tokens


def closed(engine: Engine, sequences: Sequence[Tokens], edits: Sequence[Edit]) -> Bool[np.ndarray, "edits sequences"]:
    """True where an edit has a gate that does not fire on a sequence's prompt, so that the edit does not act."""
    is_closed = np.zeros((len(edits), len(sequences)), bool)
    layers = sorted({edit.gate.layer for edit in edits if edit.gate})
    if not layers or not sequences:
        return is_closed
    prompts = [sequence.answered(()) for sequence in sequences]
    last_tokens = [[range(len(prompt) - 1, len(prompt))] for prompt in prompts]
    states = capture(engine, prompts, last_tokens, layers).pooled[:, :, 0]
    for index, edit in enumerate(edits):
        if edit.gate:
            is_closed[index] = ~edit.gate.fires(states[layers.index(edit.gate.layer)])
    return is_closed
