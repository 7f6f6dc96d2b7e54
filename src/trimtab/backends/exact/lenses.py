"""Read the residual stream through the model's own output head: the logit lens, and the tuned lens."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from trimtab.backends.exact.engine import Engine, retry_with_smaller_batches
from trimtab.backends.exact.scoring import OriginalDistributions
from trimtab.model.tokens import Tokens

States = Float[Tensor, "tokens width"]
Translator = Float[Tensor, "width+1 width"]
"""A matrix with its bias as the last row. It gives what to add to a layer, so zeros are the logit lens."""

Lens = tuple[States, Translator | None]
"""A layer's states and their translator. Without a translator, it is the logit lens."""

_BATCH = 128
_LAYERS_AT_ONCE = 8
"""Layers that are read together share the work of the model's final prediction, and each takes memory."""
_RIDGE = 0.05


@retry_with_smaller_batches
def token_states(engine: Engine, sequences: Sequence[Tokens]) -> Float[Tensor, "layers tokens width"]:
    """Every layer at every token but each sequence's first, in the sequences' order. The result is on the CPU."""
    layers = range(engine.depth + 1)
    found: dict[int, Tensor] = {}
    for batch in engine.progress.track(engine.fill_passes(sequences, share=1 / 4), "Reading tokens"):
        streams = engine.forward(engine.inputs(batch), layers)
        stream = torch.stack([streams[layer].flatten(0, 1) for layer in layers]).cpu()
        found |= {index: stream[:, path[1:]] for index, path in batch.paths.items()}
    return torch.cat([found[index] for index in range(len(sequences))], dim=1)


def layer_groups(depth: int) -> list[range]:
    """The layers below the last, in the groups that are to be trained or tested together."""
    return [range(depth)[start : start + _LAYERS_AT_ONCE] for start in range(0, depth, _LAYERS_AT_ONCE)]


def _kl(engine: Engine, final: OriginalDistributions, lens: Lens) -> Float[Tensor, " tokens"]:
    states, translator = lens
    states = states.to(engine.device).float()
    if translator is not None:
        states = states + states @ translator[:-1] + translator[-1]
    return final.divergence(states.to(engine.dtype))


@torch.no_grad()
def lens_kls(engine: Engine, lenses: Sequence[Lens], final: States) -> Float[np.ndarray, "lenses tokens"]:
    """KL(final prediction ‖ lens) at each token."""
    on_device = [(states, None if own is None else own.to(engine.device)) for states, own in lenses]
    kls = []
    for start in range(0, len(final), _BATCH):
        batch = slice(start, start + _BATCH)
        prediction = OriginalDistributions(engine, final[batch].to(engine.device))
        kls.append(torch.stack([_kl(engine, prediction, (states[batch], own)) for states, own in on_device]))
    return torch.cat(kls, dim=1).cpu().numpy()


class _TrainedTranslator:
    """One layer's translator, which starts from ridge regression and is trained on standardised states."""

    def __init__(self, engine: Engine, states: States, final: States) -> None:
        inputs = states.to(engine.device).float()
        residuals = final.to(engine.device).float() - inputs
        self._mean = inputs.mean(0)
        self._scale = inputs.std(0) + 1e-6
        standardised = (inputs - self._mean) / self._scale
        gram = standardised.T @ standardised / len(inputs) + _RIDGE * torch.eye(engine.width, device=engine.device)
        covariance = standardised.T @ (residuals - residuals.mean(0)) / len(inputs)
        self.matrix = torch.linalg.solve(gram, covariance).requires_grad_()
        self.bias = residuals.mean(0).requires_grad_()

    def for_raw_states(self) -> Translator:
        matrix = self.matrix / self._scale[:, None]
        bias = self.bias - (self._mean / self._scale) @ self.matrix
        return torch.cat([matrix, bias[None]])


def train_translators(
    engine: Engine, layers: Sequence[States], final: States, steps: int, seed: int
) -> list[tuple[Translator, Translator]]:
    """Fit the tuned lens of Belrose et al. (2023) for each of some layers.

    Ridge regression gives a start, from which a few gradient steps on the KL are enough. Both the start and the end
    are returned, so that the select split can choose between them.
    """
    trained = [_TrainedTranslator(engine, states, final) for states in layers]
    starts = [translator.for_raw_states().detach().cpu() for translator in trained]
    spread = final.float().std(0).median().item()
    matrices = {"params": [translator.matrix for translator in trained], "lr": 0.3 * spread / engine.width}
    biases = {"params": [translator.bias for translator in trained], "lr": 0.02 * spread}
    optimiser = torch.optim.Adam([matrices, biases])
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, start_factor=1, end_factor=0, total_iters=steps)
    generator = torch.Generator().manual_seed(seed)
    for rows in torch.randint(len(final), (steps, _BATCH), generator=generator):
        prediction = OriginalDistributions(engine, final[rows].to(engine.device))
        optimiser.zero_grad()
        for states, translator in zip(layers, trained, strict=True):
            _kl(engine, prediction, (states[rows], translator.for_raw_states())).mean().backward()
        optimiser.step()
        schedule.step()
    ends = [translator.for_raw_states().detach().cpu() for translator in trained]
    return list(zip(starts, ends, strict=True))


@torch.no_grad()
def promoted_tokens(engine: Engine, vector: np.ndarray, norm: float, count: int) -> list[list[str]]:
    """The tokens whose logits a direction of length `norm` raises most, and those whose logits it lowers most."""
    step = torch.tensor(vector / np.linalg.norm(vector) * norm, device=engine.device, dtype=engine.dtype)
    vocabulary = len(engine.encoder.tokenizer)  # The output head may have unused rows beyond these.
    toward, away = engine.unembed(torch.stack([step, -step])).float()[:, :vocabulary]
    raised = (toward - away).topk(count).indices.tolist()
    lowered = (away - toward).topk(count).indices.tolist()
    return [[engine.encoder.token_label(token) for token in tokens] for tokens in (raised, lowered)]


@torch.no_grad()
def aligned_neurons(engine: Engine, vector: np.ndarray, layer: int, count: int) -> list[tuple[int, int, float]]:
    """Block, neuron and cosine, for the MLP neurons below a layer whose output is most nearly along a direction."""
    unit = torch.tensor(vector / np.linalg.norm(vector), device=engine.device, dtype=torch.float32)
    found = []
    for block in range(layer):
        writes = engine.layout.neuron_writes(block)
        if writes is None:
            continue
        cosines = torch.nn.functional.normalize(writes, dim=1) @ unit.to(writes.device)
        most_aligned = cosines.abs().topk(count).indices.tolist()
        found += [(block, neuron, float(cosines[neuron])) for neuron in most_aligned]
    return sorted(found, key=lambda entry: -abs(entry[2]))[:count]
