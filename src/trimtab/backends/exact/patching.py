"""Read and overwrite MLP neurons at the last token of prompts.

A token's lead is its logit minus the largest other logit. Where the lead is positive, a greedy reply opens with it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from trimtab.backends.exact.engine import Engine, retry_with_smaller_batches
from trimtab.core.edit import Place
from trimtab.model.interventions import BatchIndex, Stream
from trimtab.model.tokens import Tokens

Values = Float[np.ndarray, "prompts blocks neurons"]


def _logit_lead(engine: Engine, states: Float[Tensor, "prompts width"], token: int) -> Float[Tensor, " prompts"]:
    logits = engine.unembed(states).float()
    others = logits.index_fill(1, torch.tensor([token], device=logits.device), -torch.inf)
    return logits[:, token] - others.amax(1)


def _at_tokens(by_block: Sequence[Stream], tokens: Int[Tensor, " prompts"]) -> Float[Tensor, "prompts blocks neurons"]:
    device = by_block[0].device  # A model may be spread over several.
    return torch.stack([block.flatten(0, 1)[tokens].to(device) for block in by_block], dim=1).float().cpu()


@retry_with_smaller_batches
def neuron_values(engine: Engine, prompts: Sequence[Tokens], token: int) -> tuple[Values, Values, np.ndarray]:
    """At each prompt's last token: the neurons' values, the slope of the token's lead in each neuron, and that lead."""
    places: list[Place] = [(block, "neurons") for block in range(engine.depth)]
    indices: list[int] = []
    values, slopes, leads = [], [], []
    for batch in engine.progress.track(engine.lay_out(prompts), "Reading neurons"):
        inputs = engine.inputs(batch)
        last_tokens = batch.last_tokens()
        embedded = engine.forward(inputs, [0])[0].requires_grad_()
        with torch.enable_grad():
            streams = engine.forward(inputs, [*places, engine.depth], resume=(0, embedded))
            neurons = [streams[place] for place in places]
            last_states = streams[engine.depth].to(engine.device).flatten(0, 1)[last_tokens]
            lead = _logit_lead(engine, last_states, token)
            gradients = torch.autograd.grad(lead.sum(), neurons)
        indices += batch.paths
        values.append(_at_tokens(neurons, last_tokens))
        slopes.append(_at_tokens(gradients, last_tokens))
        leads.append(lead.detach().cpu())
    order = np.argsort(indices)
    return torch.cat(values).numpy()[order], torch.cat(slopes).numpy()[order], torch.cat(leads).numpy()[order]


@dataclass(frozen=True)
class _NeuronPatch:
    """Overwrites a different set of neurons in each copy of a batch, at each prompt's last token."""

    sets: Bool[Tensor, "sets blocks neurons"]
    values: Float[Tensor, "prompts blocks neurons"]
    last_tokens: Int[Tensor, " prompts"]

    def __contains__(self, place: Place) -> bool:
        return isinstance(place, tuple) and place[1] == "neurons"

    def __call__(self, place: Place, stream: Stream, batch: BatchIndex) -> Stream:
        assert isinstance(place, tuple)
        block, _ = place
        patched = stream.reshape(len(self.sets), -1, stream.shape[-1]).clone()
        chosen = self.sets[:, None, block].to(stream.device)
        values = self.values[:, block].to(stream)
        patched[:, self.last_tokens] = torch.where(chosen, values, patched[:, self.last_tokens])
        return patched.view(stream.shape)


@retry_with_smaller_batches
def patched_leads(
    engine: Engine, prompts: Sequence[Tokens], token: int, sets: Bool[np.ndarray, "sets blocks neurons"], values: Values
) -> Float[np.ndarray, "sets prompts"]:
    """The token's lead after each prompt, when each set of neurons is given that prompt's `values`."""
    leads = np.empty((len(sets), len(prompts)), np.float32)
    for batch in engine.lay_out(prompts):
        inputs = engine.inputs(batch)
        members = list(batch.paths)
        last_tokens = batch.last_tokens()
        sets_per_pass = max(1, engine.limits.batch_tokens // inputs.ids.numel())
        for first in engine.progress.track(range(0, len(sets), sets_per_pass), "Patching neurons"):
            some_sets = torch.tensor(sets[first : first + sets_per_pass])
            patch = _NeuronPatch(some_sets, torch.tensor(values[members]), last_tokens)
            streams = engine.forward(inputs.repeated(len(some_sets)), [engine.depth], patch)
            last_states = streams[engine.depth].reshape(len(some_sets), -1, engine.width)[:, last_tokens]
            by_set = torch.stack([_logit_lead(engine, states, token) for states in last_states])
            leads[first : first + sets_per_pass, members] = by_set.cpu().numpy()
    return leads
