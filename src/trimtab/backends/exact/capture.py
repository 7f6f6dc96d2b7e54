"""Read activations at every layer in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float

from trimtab.backends.exact.engine import Engine, shrinking
from trimtab.core.edit import ORIGINAL, Edit, Site, place_of
from trimtab.model.interventions import Interventions
from trimtab.model.spec import Reading
from trimtab.model.tokens import Tokens

Spans = list[range]
"""For each position that is cached, the token indices whose mean it is."""


@dataclass(frozen=True)
class Captured:
    pooled: Float[np.ndarray, "layers examples positions width"]
    norms: Float[np.ndarray, "layers examples"]
    """Each example's median norm over its tokens."""


def spans(sequence: Tokens, reading: Reading, counterpart: Tokens | None = None) -> Spans:
    """The tokens that a reading takes. `answer` needs the other side of the pair."""
    if reading.pool == "answer" and counterpart:
        indices = [sequence.answer_index(counterpart)]
    elif reading.pool == "reply" and sequence.reply:
        return [range(sequence.prompt_length, len(sequence))]
    elif reading.pool == "text":
        return [range(min(1, len(sequence) - 1), len(sequence))]
    else:
        # The first token's norm can be a hundred times the others', so a short text repeats its second instead.
        floor = min(1, len(sequence) - 1)
        indices = [max(floor, index) for index in range(len(sequence) - reading.tokens, len(sequence))]
    return [range(index, index + 1) for index in indices]


@shrinking
def capture(
    engine: Engine,
    sequences: Sequence[Tokens],
    read: Sequence[Spans],
    layers: Sequence[int] = (),
    edit: Edit = ORIGINAL,
    site: Site = "residual",
) -> Captured:
    """At every layer, unless some are named."""
    places = [place_of(layer, site) for layer in layers or range(engine.depth + (site == "residual"))]
    pooled, norms, interventions = {}, torch.empty(len(places), len(sequences)), Interventions([edit], engine.layout)
    for block in engine.lay_out(sequences):
        streams = engine.forward(engine.inputs(block), places, interventions)
        stream = torch.stack([streams.pop(place).flatten(0, 1) for place in places])
        norm = torch.linalg.vector_norm(stream, dim=-1, dtype=torch.float32).cpu()
        for index, path in block.paths.items():
            means = [stream[:, path[span.start : span.stop]].float().mean(1) for span in read[index]]
            pooled[index] = torch.stack(means, dim=1).cpu()
            norms[:, index] = norm[:, path[1:] if len(path) > 1 else path].median(dim=1).values
    return Captured(torch.stack([pooled[i] for i in range(len(sequences))], dim=1).numpy(), norms.numpy())
