"""Which prompts each edit acts on."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool

from trimtab.backends.exact.capture import capture
from trimtab.backends.exact.engine import Engine
from trimtab.core.edit import Edit
from trimtab.model.tokens import Tokens


def closed(engine: Engine, sequences: Sequence[Tokens], edits: Sequence[Edit]) -> Bool[np.ndarray, "edits sequences"]:
    """Where an edit has a gate that does not fire, so that the model is the original."""
    found = np.zeros((len(edits), len(sequences)), bool)
    if layers := sorted({edit.gate.layer for edit in edits if edit.gate}):
        prompts = [sequence.answered(()) for sequence in sequences]
        streams = capture(engine, prompts, [[range(len(p) - 1, len(p))] for p in prompts], layers).pooled[:, :, 0]
        for i, edit in enumerate(edits):
            if edit.gate:
                found[i] = ~edit.gate.fires(streams[layers.index(edit.gate.layer)])
    return found
