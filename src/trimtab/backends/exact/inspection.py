"""Test a layout that a study describes, since a wrong one could otherwise give wrong numbers and no error."""

import torch

from trimtab.backends.exact.engine import Engine
from trimtab.core.edit import Place
from trimtab.core.errors import BadInput
from trimtab.model.tokens import Tokens

_SEQUENCES = [Tokens((3, 4, 5, 6, 7), 2), Tokens((3, 4, 8, 9), 2)]


def _same(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    tolerance = 1e-3 if theirs.dtype == torch.float32 else 0.1
    return bool((ours.float() - theirs.to(ours.device).float()).norm() <= tolerance * theirs.float().norm().item())


@torch.no_grad()
def verify_layout(engine: Engine) -> None:
    def wrong(what: str) -> BadInput:
        return BadInput(f"`model.layout` does not describe this model: {what}.")

    places: set[Place] = {tap.place for tap in engine.layout.taps}
    for block in engine.lay_out(_SEQUENCES):
        streams = engine.forward(engine.inputs(block), places)
        for layer in range(0 if engine.family.masked_head else engine.depth):
            written = streams[layer, "attention"] + streams[layer, "mlp"]
            total = streams[layer] + engine.layout.residual_multiplier * written
            if not _same(total, streams[layer + 1]):
                raise wrong(f"the attention and MLP of {engine.family.blocks}.{layer} do not add up to its output")
        for index, path in block.paths.items():
            own = engine.model(torch.tensor([_SEQUENCES[index].ids], device=engine.device)).logits[0]
            if not _same(engine.unembed(streams[engine.depth].flatten(0, 1)[path]), own):
                raise wrong("its logits come out otherwise. If it has recurrent layers, say `attention: recurrent`")
