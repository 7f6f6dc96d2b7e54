"""Erase a concept at every layer in turn (Belrose et al. 2023). Import this module late, since it imports torch."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trimtab.backends.exact.engine import Engine, retry_with_smaller_batches
from trimtab.core.edit import ORIGINAL, Edit
from trimtab.methods.erasers import ERASERS
from trimtab.methods.probes import Labelled, Task
from trimtab.model.interventions import Interventions, Stream
from trimtab.model.tokens import Tokens

_NUMBERS_KEPT = 2**29
"""The most activations that are kept on the host between layers. Batches beyond that run again from the first layer."""


@retry_with_smaller_batches
def fit_scrub(
    engine: Engine, sequences: Sequence[Tokens], spans: Sequence[range], targets: np.ndarray, task: Task, device: str
) -> Edit:
    """LEACE at each layer, fitted to the mean over each sequence's span as the erasers before it leave the stream.

    The stream is kept from one layer to the next, so the whole scrub runs each block once.
    """
    batches = engine.lay_out([replace(sequence, scope_start=1) for sequence in sequences])
    numbers_so_far = np.cumsum([batch.ids.numel() * engine.width for batch in batches])
    kept: dict[int, Stream] = {}
    edit = ORIGINAL
    for layer in engine.progress.track(range(engine.depth + 1), "Scrubbing"):
        interventions = Interventions.from_edits([edit], engine.layout)
        features = np.empty((len(sequences), engine.width), np.float32)
        for number, batch in enumerate(batches):
            resume = (layer - 1, kept[number].to(engine.device)) if number in kept else None
            stream = engine.forward(engine.inputs(batch), [layer], interventions, resume)[layer].cpu()
            if numbers_so_far[number] <= _NUMBERS_KEPT:
                kept[number] = stream
            states = stream.flatten(0, 1)
            for index, path in batch.paths.items():
                span = spans[index]
                features[index] = states[path[span.start : span.stop]].float().mean(dim=0).numpy()

        remaining = Labelled(features, targets)
        erasure = ERASERS["leace"](remaining, remaining, task, 0, device)  # LEACE uses no select split and no penalty.
        if erasure.rank:
            edit = Edit((*edit.steps, erasure.step(layer)))
    return edit
