"""Read the residual stream through the model's own output head: the logit lens, and the tuned lens."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from trimtab.backends.exact.engine import Engine, retry_with_smaller_batches
from trimtab.model.tokens import Tokens

States = Float[Tensor, "tokens width"]
Translator = Float[Tensor, "width+1 width"]
"""A matrix with its bias as the last row. It gives what to add to a layer, so zeros are the logit lens."""

_BATCH = 128
_RIDGE = 0.05


@retry_with_smaller_batches
def token_states(engine: Engine, sequences: Sequence[Tokens]) -> Float[Tensor, "layers tokens width"]:
    """Every layer at every token but each sequence's first, in the sequences' order. The result is on the CPU."""
    layers = range(engine.depth + 1)
    found: dict[int, Tensor] = {}
    for batch in engine.progress.track(engine.lay_out(sequences), "Reading tokens"):
        streams = engine.forward(engine.inputs(batch), layers)
        stream = torch.stack([streams[layer].flatten(0, 1) for layer in layers]).cpu()
        found |= {index: stream[:, path[1:]] for index, path in batch.paths.items()}
    return torch.cat([found[index] for index in range(len(sequences))], dim=1)


def _kl(engine: Engine, states: States, final: States, translator: Translator | None) -> Float[Tensor, " tokens"]:
    states = states.to(engine.device).float()
    if translator is not None:
        states = states + states @ translator[:-1] + translator[-1]
    final_logprobs = engine.unembed(final.to(engine.device)).log_softmax(-1, dtype=torch.float32)
    lens_logprobs = engine.unembed(states.to(engine.dtype)).log_softmax(-1, dtype=torch.float32)
    return torch.linalg.vecdot(final_logprobs.exp(), final_logprobs - lens_logprobs)


@torch.no_grad()
def lens_kl(
    engine: Engine, states: States, final: States, translator: Translator | None
) -> Float[np.ndarray, " tokens"]:
    """KL(final prediction ‖ lens) at each token. Without a translator, the lens is the logit lens."""
    if translator is not None:
        translator = translator.to(engine.device)
    batches = zip(states.split(_BATCH), final.split(_BATCH), strict=True)
    kl = [_kl(engine, batch_states, batch_final, translator) for batch_states, batch_final in batches]
    return torch.cat(kl).cpu().numpy()


def train_translator(engine: Engine, states: States, final: States, steps: int, seed: int) -> list[Translator]:
    """Fit the tuned lens of Belrose et al. (2023) for one layer.

    Ridge regression gives a start, from which a few gradient steps on the KL are enough. Both the start and the end
    are returned, so that the select split can choose between them.
    """
    inputs = states.to(engine.device).float()
    residuals = (final.float() - states.float()).to(engine.device)
    mean = inputs.mean(0)
    scale = inputs.std(0) + 1e-6
    standardised = (inputs - mean) / scale
    gram = standardised.T @ standardised / len(inputs) + _RIDGE * torch.eye(engine.width, device=engine.device)
    covariance = standardised.T @ (residuals - residuals.mean(0)) / len(inputs)
    matrix = torch.linalg.solve(gram, covariance).requires_grad_()
    bias = residuals.mean(0).requires_grad_()

    def translator() -> Translator:
        """The matrix and the bias for states that have not been standardised."""
        raw_matrix = matrix / scale[:, None]
        raw_bias = bias - (mean / scale) @ matrix
        return torch.cat([raw_matrix, raw_bias[None]])

    start = translator().detach().cpu()
    spread = final.float().std(0).median().item()
    rates = [{"params": [matrix], "lr": 0.3 * spread / engine.width}, {"params": [bias], "lr": 0.02 * spread}]
    optimiser = torch.optim.Adam(rates)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, start_factor=1, end_factor=0, total_iters=steps)
    generator = torch.Generator().manual_seed(seed)
    for rows in torch.randint(len(inputs), (steps, _BATCH), generator=generator):
        optimiser.zero_grad()
        loss = _kl(engine, states[rows], final[rows], translator()).mean()
        loss.backward()
        optimiser.step()
        schedule.step()
    return [start, translator().detach().cpu()]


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
