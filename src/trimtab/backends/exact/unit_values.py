"""Read some units at every token of texts, and the distribution of the token that follows a text."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float

from trimtab.backends.exact.engine import Engine, retry_with_smaller_batches
from trimtab.core.edit import Edit, Place
from trimtab.model.interventions import Interventions
from trimtab.model.tokens import Tokens


@retry_with_smaller_batches
def projected_tokens(
    engine: Engine, sequences: Sequence[Tokens], place: Place, rows: Float[np.ndarray, "units size"]
) -> list[Float[np.ndarray, "tokens units"]]:
    """For each sequence, the product of each row with the activations at a place, at every token."""
    matrix = torch.tensor(rows, device=engine.device).T
    found: dict[int, np.ndarray] = {}
    for batch in engine.fill_passes(sequences):
        activations = engine.forward(engine.inputs(batch), [place])[place].flatten(0, 1)
        products = (activations.float() @ matrix).cpu().numpy()
        found |= {index: products[path.numpy()] for index, path in batch.paths.items()}
    return [found[index] for index in range(len(sequences))]


@retry_with_smaller_batches
def next_token_probabilities(engine: Engine, sequence: Tokens, edit: Edit) -> Float[np.ndarray, " vocabulary"]:
    """The probability of each token after a sequence, while the model has an edit that has no gate."""
    (batch,) = engine.lay_out([sequence])
    interventions = Interventions.from_edits([edit], engine.layout)
    last_layer = engine.forward(engine.inputs(batch), [engine.depth], interventions)[engine.depth]
    logits = engine.unembed(last_layer.flatten(0, 1)[batch.last_tokens()])
    return logits[0].float().softmax(-1).cpu().numpy()
