"""Read activations at every layer in one pass."""

from collections.abc import Sequence

import torch

from trimtab.backends.exact.engine import Engine, retry_with_smaller_batches
from trimtab.backends.protocol import Captured, Spans
from trimtab.core.edit import ORIGINAL, Edit, Site, place_of
from trimtab.model.interventions import Interventions
from trimtab.model.spec import Reading
from trimtab.model.tokens import Tokens


def spans(sequence: Tokens, reading: Reading, counterpart: Tokens | None = None) -> Spans:
    """The tokens of a sequence that a reading takes. For the pool `answer`, `counterpart` is the pair's other side."""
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


@retry_with_smaller_batches
def capture(
    engine: Engine,
    sequences: Sequence[Tokens],
    read: Sequence[Spans],
    layers: Sequence[int] = (),
    edit: Edit = ORIGINAL,
    site: Site = "residual",
) -> Captured:
    """The activations at each sequence's spans, at every layer unless `layers` names some."""
    if not layers:  # The residual stream has one more layer than the model has blocks.
        layers = range(engine.depth + 1 if site == "residual" else engine.depth)
    places = [place_of(layer, site) for layer in layers]
    interventions = Interventions.from_edits([edit], engine.layout)
    pooled = {}
    median_norms = torch.empty(len(places), len(sequences))
    for batch in engine.lay_out(sequences):
        streams = engine.forward(engine.inputs(batch), places, interventions)
        states = torch.stack([streams.pop(place).flatten(0, 1) for place in places])  # Layers, tokens, width.
        norms = torch.linalg.vector_norm(states, dim=-1, dtype=torch.float32).cpu()
        for index, path in batch.paths.items():
            means = [states[:, path[span.start : span.stop]].float().mean(1) for span in read[index]]
            pooled[index] = torch.stack(means, dim=1).cpu()
            after_first_token = path[1:] if len(path) > 1 else path
            median_norms[:, index] = norms[:, after_first_token].median(dim=1).values
    in_order = torch.stack([pooled[index] for index in range(len(sequences))], dim=1)
    return Captured(in_order.numpy(), median_norms.numpy())
