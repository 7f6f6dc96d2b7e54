"""Read and overwrite MLP neurons at the last token of prompts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from trimtab.backends.exact.engine import Engine, shrinking
from trimtab.core.edit import Place
from trimtab.model.tokens import Tokens

Values = Float[np.ndarray, "prompts blocks neurons"]


def _lead(engine: Engine, states: Float[Tensor, "prompts width"], token: int) -> Float[Tensor, " prompts"]:
    """The token's logit over the best of the others. Where it is positive, a greedy reply opens with the token."""
    logits = engine.unembed(states).float()
    return logits[:, token] - logits.index_fill(1, torch.tensor([token], device=logits.device), -torch.inf).amax(1)


@shrinking
def neuron_values(engine: Engine, prompts: Sequence[Tokens], token: int) -> tuple[Values, Values, np.ndarray]:
    """The neurons' values, the slope of the token's lead in each, and that lead."""
    places: list[Place] = [(block, "neurons") for block in range(engine.depth)]
    found: dict[int, tuple[Tensor, ...]] = {}
    for block in engine.progress.track(engine.lay_out(prompts), "Reading neurons"):
        inputs, last = engine.inputs(block), torch.stack([path[-1] for path in block.paths.values()])
        entering = engine.forward(inputs, [0])[0].requires_grad_()
        with torch.enable_grad():
            streams = engine.forward(inputs, [*places, engine.depth], resume=(0, entering))
            leads = _lead(engine, streams[engine.depth].to(engine.device).flatten(0, 1)[last], token)
            slopes = torch.autograd.grad(leads.sum(), values := [streams[place] for place in places])
        taken = [torch.stack([one.flatten(0, 1)[last].float().cpu() for one in side], 1) for side in (values, slopes)]
        found |= dict(zip(block.paths, zip(*taken, leads.detach().cpu(), strict=True), strict=True))
    values_of, slopes_of, leads_of = (torch.stack([found[i][part] for i in sorted(found)]).numpy() for part in range(3))
    return values_of, slopes_of, leads_of


@dataclass(frozen=True)
class _Patch:
    """Stands in for a bank of edits."""

    sets: Bool[Tensor, "arms blocks neurons"]
    values: Float[Tensor, "prompts blocks neurons"]
    last: Int[Tensor, " prompts"]

    def __contains__(self, place: Place) -> bool:
        return isinstance(place, tuple) and place[1] == "neurons"

    def apply(self, place: Any, stream: Tensor, rows: Any) -> Tensor:
        patched = stream.reshape(len(self.sets), -1, stream.shape[-1]).clone()
        chosen, values = self.sets[:, None, place[0]].to(stream.device), self.values[:, place[0]].to(stream)
        patched[:, self.last] = torch.where(chosen, values, patched[:, self.last])
        return patched.view(stream.shape)


@shrinking
def patched_leads(
    engine: Engine, prompts: Sequence[Tokens], token: int, sets: Bool[np.ndarray, "arms blocks neurons"], values: Values
) -> Float[np.ndarray, "arms prompts"]:
    """The token's lead when each set of neurons is given each prompt's values."""
    leads = np.empty((len(sets), len(prompts)), np.float32)
    for block in engine.lay_out(prompts):
        inputs, members = engine.inputs(block), list(block.paths)
        last, size = torch.stack([path[-1] for path in block.paths.values()]), engine.limits.batch_tokens
        count = max(1, size // inputs.ids.numel())
        for at in engine.progress.track(range(0, len(sets), count), "Patching neurons"):
            patch: Any = _Patch(own := torch.tensor(sets[at : at + count]), torch.tensor(values[members]), last)
            final = engine.forward(inputs.repeated(len(own)), [engine.depth], patch)[engine.depth]
            for arm, states in enumerate(final.reshape(len(own), -1, engine.width)[:, last], at):
                leads[arm, members] = _lead(engine, states, token).cpu().numpy()
    return leads
