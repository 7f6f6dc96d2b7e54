"""Test a layout that a study describes, since a wrong one could otherwise give wrong numbers and no error."""

import torch

from trimtab.backends.exact.traced_model import TracedModel
from trimtab.core.edit import Place
from trimtab.core.errors import BadInput
from trimtab.model.tokens import Tokens

_SEQUENCES = [Tokens((3, 4, 5, 6, 7), 2), Tokens((3, 4, 8, 9), 2)]


def _is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    tolerance = 1e-3 if expected.dtype == torch.float32 else 0.1
    error = (actual.float() - expected.to(actual.device).float()).norm()
    return error.item() <= tolerance * expected.float().norm().item()


def _wrong_layout(cause: str) -> BadInput:
    return BadInput(f"`model.layout` does not describe this model: {cause}.")


@torch.no_grad()
def verify_layout(traced: TracedModel) -> None:
    """Refuse a layout unless each block's sublayers add up to its output, and the logits are the model's own."""
    places: set[Place] = {point.place for point in traced.layout.hook_points}
    # An encoder normalises each sum, so its sublayers do not add up.
    additive_layers = range(0 if traced.family.masked_head else traced.depth)
    for batch in traced.lay_out(_SEQUENCES):
        streams = traced.forward(traced.inputs(batch), places)
        for layer in additive_layers:
            written = streams[layer, "attention"] + streams[layer, "mlp"]
            total = streams[layer] + traced.layout.residual_multiplier * written
            if not _is_close(total, streams[layer + 1]):
                block = f"{traced.family.blocks}.{layer}"
                raise _wrong_layout(f"the attention and MLP of {block} do not add up to its output")
        last_layer = streams[traced.depth].flatten(0, 1)
        for index, path in batch.paths.items():
            ids = torch.tensor([_SEQUENCES[index].ids], device=traced.device)
            if not _is_close(traced.unembed(last_layer[path]), traced.model(ids).logits[0]):
                raise _wrong_layout(
                    "its logits come out otherwise. If it has recurrent layers, say `attention: recurrent`"
                )
