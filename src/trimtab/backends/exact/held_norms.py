"""Score an edit while the model's norms are kept from feeling its size.

A norm divides a token's activations by their size. So an edit that changes one large coordinate rescales all the
others, even if no weight reads that coordinate. With the divisors held, an edit acts only through what weights read.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from trimtab.backends.exact.engine import Engine, retry_with_smaller_batches
from trimtab.backends.exact.scoring import ScoringBatch, scoring_batches, target_logprobs
from trimtab.core.edit import Edit, Place, Step
from trimtab.model.interventions import Interventions, Stream
from trimtab.model.tokens import Tokens

_Hook = Callable[[Any, Tensor, Tensor], Tensor | None]
"""It gets a norm with its input and output, and may give another output."""
_Divisors = dict[Any, deque[Tensor]]
"""For each norm, what it divided by in each of its calls."""


def _is_a_norm(module: torch.nn.Module) -> bool:
    """Each family has classes of its own for its norms, which have only their names in common."""
    return "norm" in type(module).__name__.lower() and not any(module.children())


def _divisor(norm: Any, states: Tensor) -> Tensor:
    """What an RMS norm or a layer norm divides these states by."""
    states = states.float()
    if "layernorm" in type(norm).__name__.lower():
        states = states - states.mean(-1, keepdim=True)
    epsilon = getattr(norm, "eps", None) or getattr(norm, "variance_epsilon", 1e-12)
    return (states.square().mean(-1, keepdim=True) + epsilon).sqrt()


@contextmanager
def _after_each_norm(engine: Engine, hook: _Hook) -> Iterator[None]:
    """Call the hook after every norm that is as wide as the residual stream."""

    def if_as_wide(norm: Any, given: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
        return hook(norm, given[0], output) if given[0].shape[-1] == engine.width else None

    with ExitStack() as hooks:
        for norm in filter(_is_a_norm, engine.model.modules()):
            hooks.enter_context(norm.register_forward_hook(if_as_wide))
        yield


def _holding(originals: _Divisors, changes: Float[Tensor, " tokens"]) -> _Hook:
    """A hook that gives each norm its original divisors, for tokens that the step changed by these amounts.

    The step's change alone can move a divisor by no more than its own root mean square, so a divisor is moved back by
    at most that. The rest comes from what later blocks wrote, which would grow without bound if it were not divided.
    """
    tokens_done: dict[Any, int] = defaultdict(int)

    def hold(norm: Any, states: Tensor, output: Tensor) -> Tensor:
        divisors = _divisor(norm, states)
        start = tokens_done[norm]
        tokens_done[norm] += divisors.numel()
        limits = changes[start : tokens_done[norm]].view_as(divisors).to(divisors.device)
        held = originals[norm].popleft().clamp(divisors - limits, divisors + limits)
        bias = getattr(norm, "bias", None)
        shift = 0 if bias is None else bias.float()
        return ((output.float() - shift) * (divisors / held) + shift).to(output.dtype)

    return hold


def _batch_change(engine: Engine, batch: ScoringBatch, layer: int, interventions: Interventions) -> Tensor:
    """Both passes call each norm on the same tokens in the same order, so the second takes the first's divisors."""
    inputs = engine.inputs(batch.packed)
    originals: _Divisors = defaultdict(deque)

    def record(norm: Any, states: Tensor, output: Tensor) -> None:
        originals[norm].append(_divisor(norm, states))

    def logprobs_from(streams: dict[Place, Stream]) -> Tensor:
        return target_logprobs(engine, streams[engine.depth].flatten(0, 1)[batch.predictors], batch).cpu()

    with _after_each_norm(engine, record):
        original = engine.forward(inputs, {layer, engine.depth})
        before = logprobs_from(original)

    change = interventions(layer, original[layer], inputs).float() - original[layer].float()
    changes = change.square().mean(-1).sqrt().flatten()
    with _after_each_norm(engine, _holding(originals, changes)):
        edited = engine.forward(inputs, [engine.depth], interventions)
    with _after_each_norm(engine, _holding(originals, changes[batch.predictors])):
        return logprobs_from(edited) - before


@retry_with_smaller_batches
def change_with_norms_held(engine: Engine, sequences: Sequence[Tokens], step: Step) -> Float[np.ndarray, " tokens"]:
    """How much a step on the residual stream changes the log-probability of each reply token, with the norms held."""
    interventions = Interventions.from_edits([Edit((step,))], engine.layout)
    changes = torch.empty(sum(len(sequence.reply) for sequence in sequences))
    for batch in engine.progress.track(scoring_batches(engine, sequences), "Scoring with norms held"):
        changes[batch.columns] = _batch_change(engine, batch, step.layer, interventions)
    return changes.numpy()
