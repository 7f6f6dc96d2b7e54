"""Read activations at every layer in one pass."""

from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import embedding_bag
from torch.nn.utils.rnn import pad_sequence

from trimtab.backends.exact.engine import Engine, retry_with_smaller_batches
from trimtab.backends.exact.packing import PackedBatch
from trimtab.backends.protocol import Captured, Spans
from trimtab.core.edit import ORIGINAL, Edit, Place, Site, place_of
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


def _median_over_paths(
    values: Float[Tensor, "layers tokens"], paths: Int[Tensor, "sequences longest"]
) -> Float[Tensor, "layers sequences"]:
    """The median of each path's values. The paths are padded with -1."""
    # Padding that is the least and the greatest value by turns leaves a median where it was.
    is_even = torch.arange(paths.shape[1], device=paths.device) % 2 == 0
    padding = torch.where(is_even, -torch.inf, torch.inf)
    return torch.where(paths >= 0, values[:, paths], padding).median(dim=-1).values


def _capture_pass(
    engine: Engine, batch: PackedBatch, read: Sequence[Spans], places: Sequence[Place], interventions: Interventions
) -> tuple[Float[Tensor, "layers sequences positions width"], Float[Tensor, "layers sequences"]]:
    """The means over the spans of a batch's sequences, and their median norms. Both are on the host."""
    # A copy to the device waits for the work that is queued there, so the indices go before the pass starts.
    in_spans = [path[span.start : span.stop] for index, path in batch.paths.items() for span in read[index]]
    span_tokens = torch.cat(in_spans).to(engine.device)
    span_lengths = torch.tensor([len(tokens) for tokens in in_spans], device=engine.device)
    span_starts = span_lengths.cumsum(0) - span_lengths
    after_first_token = [path[1:] if len(path) > 1 else path for path in batch.paths.values()]
    norm_tokens = pad_sequence(after_first_token, batch_first=True, padding_value=-1).to(engine.device)

    streams = engine.forward(engine.inputs(batch), places, interventions)
    sums, norms = [], []
    for place in places:
        states = streams.pop(place).flatten(0, 1).float()
        sums.append(embedding_bag(span_tokens, states, span_starts, mode="sum"))
        norms.append(torch.linalg.vector_norm(states, dim=-1))
    means = (torch.stack(sums) / span_lengths[:, None]).unflatten(1, (len(batch.paths), -1))
    median_norms = _median_over_paths(torch.stack(norms), norm_tokens)

    on_host = torch.cat([means.flatten(2), median_norms[..., None]], dim=2).cpu()
    return on_host[..., :-1].view(means.shape), on_host[..., -1]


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
    pooled = None
    median_norms = torch.empty(len(places), len(sequences))
    for batch in engine.fill_passes(sequences):
        means, norms = _capture_pass(engine, batch, read, places, interventions)
        if pooled is None:  # The width is the site's own, which the first pass shows.
            pooled = torch.empty(len(places), len(sequences), *means.shape[2:])
        members = torch.tensor(list(batch.paths))
        pooled.index_copy_(1, members, means)
        median_norms.index_copy_(1, members, norms)
    assert pooled is not None
    return Captured(pooled.numpy(), median_norms.numpy())
