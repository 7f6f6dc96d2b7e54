"""Read the residual stream through the model's own output head: the logit lens, and the tuned lens."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from trimtab.backends.exact.engine import Engine, shrinking
from trimtab.model.tokens import Tokens

States = Float[Tensor, "tokens width"]
Translator = Float[Tensor, "width+1 width"]
"""A matrix with its bias as the last row. It gives what to add to a layer, so zeros are the logit lens."""

_BATCH, _RIDGE = 128, 0.05


@shrinking
def token_states(engine: Engine, sequences: Sequence[Tokens]) -> Float[Tensor, "layers tokens width"]:
    """Every layer at every token but each sequence's first, in the sequences' order. It is kept off the device."""
    layers = range(engine.depth + 1)
    found: dict[int, Tensor] = {}
    for block in engine.progress.track(engine.lay_out(sequences), "Reading tokens"):
        streams = engine.forward(engine.inputs(block), layers)
        stream = torch.stack([streams[layer].flatten(0, 1) for layer in layers]).cpu()
        found |= {index: stream[:, path[1:]] for index, path in block.paths.items()}
    return torch.cat([found[index] for index in range(len(sequences))], dim=1)


def _kl(engine: Engine, states: States, final: States, translator: Translator | None) -> Float[Tensor, " tokens"]:
    states = states.to(engine.device).float()
    if translator is not None:
        states = states + states @ translator[:-1] + translator[-1]
    target = engine.unembed(final.to(engine.device)).log_softmax(-1, dtype=torch.float32)
    own = engine.unembed(states.to(engine.dtype)).log_softmax(-1, dtype=torch.float32)
    return torch.linalg.vecdot(target.exp(), target - own)


@torch.no_grad()
def lens_kl(
    engine: Engine, states: States, final: States, translator: Translator | None
) -> Float[np.ndarray, " tokens"]:
    """KL(final prediction ‖ lens) at each token."""
    translator = None if translator is None else translator.to(engine.device)
    parts = zip(states.split(_BATCH), final.split(_BATCH), strict=True)
    return torch.cat([_kl(engine, *part, translator) for part in parts]).cpu().numpy()


def train_translator(engine: Engine, states: States, final: States, steps: int, seed: int) -> list[Translator]:
    """The tuned lens of Belrose et al. (2023). Ridge regression gives the start, from which few steps on KL are needed.

    It returns both the start and the end, for the select split to choose from.
    """
    own, wanted = states.to(engine.device).float(), (final.float() - states.float()).to(engine.device)
    mean, scale, spread = own.mean(0), own.std(0) + 1e-6, final.float().std(0).median().item()
    standard = (own - mean) / scale
    gram = standard.T @ standard / len(own) + _RIDGE * torch.eye(engine.width, device=engine.device)
    matrix = torch.linalg.solve(gram, standard.T @ (wanted - wanted.mean(0)) / len(own)).requires_grad_()
    bias = wanted.mean(0).requires_grad_()

    def translator() -> Translator:
        return torch.cat([matrix / scale[:, None], (bias - (mean / scale) @ matrix)[None]])

    start = translator().detach().cpu()
    rates = [{"params": [matrix], "lr": 0.3 * spread / engine.width}, {"params": [bias], "lr": 0.02 * spread}]
    optimiser = torch.optim.Adam(rates)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)
    for rows in torch.randint(len(own), (steps, _BATCH), generator=torch.Generator().manual_seed(seed)):
        optimiser.zero_grad()
        _kl(engine, states[rows], final[rows], translator()).mean().backward()
        optimiser.step()
        schedule.step()
    return [start, translator().detach().cpu()]


@torch.no_grad()
def promoted_tokens(engine: Engine, vector: np.ndarray, norm: float, count: int) -> list[list[str]]:
    """The tokens whose logits a direction raises most, and those that it lowers most."""
    step = torch.tensor(vector / np.linalg.norm(vector) * norm, device=engine.device, dtype=engine.dtype)
    toward, away = engine.unembed(torch.stack([step, -step])).float()[:, : len(engine.encoder.tokenizer)]
    ends = [(sign * (toward - away)).topk(count).indices.tolist() for sign in (1, -1)]
    return [[engine.encoder.token_label(token) for token in end] for end in ends]


@torch.no_grad()
def aligned_neurons(engine: Engine, vector: np.ndarray, layer: int, count: int) -> list[tuple[int, int, float]]:
    """Block, neuron and cosine, for the MLP neurons below a layer whose output is most nearly along a direction."""
    unit, found = torch.tensor(vector / np.linalg.norm(vector), device=engine.device, dtype=torch.float32), []
    for index in range(layer):
        if (writes := engine.layout.neuron_writes(index)) is None:
            continue
        cosines = torch.nn.functional.normalize(writes, dim=1) @ unit.to(writes.device)
        found += [(index, neuron, float(cosines[neuron])) for neuron in cosines.abs().topk(count).indices.tolist()]
    return sorted(found, key=lambda neuron: -abs(neuron[2]))[:count]
