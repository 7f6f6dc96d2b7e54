"""Erase at a named module of any torch network, and measure what that does to the network's loss."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from trimtab.backends.any_network import Batch, NetworkWithInputs, hooked, module_named
from trimtab.backends.module_outputs import ModuleOutput, with_main_tensor
from trimtab.core.edit import Step
from trimtab.model.network_files import RecordedLayer

_Vectors = Float[Tensor, "examples positions width"]


def _removed(step: Step, vectors: _Vectors) -> _Vectors:
    """What an erasing step takes from each vector."""
    centre, read, write = (torch.tensor(part, device=vectors.device) for part in (step.centre, step.read, step.write))
    return step.alpha * (vectors - centre) @ read.T @ write


@contextmanager
def erasing(network: torch.nn.Module, layer: RecordedLayer, step: Step) -> Iterator[None]:
    """Apply an erasing step to a module's output, at every position."""

    def erase(module: torch.nn.Module, arguments: Any, output: Any) -> Any:
        given = ModuleOutput.of(output, layer.name, layer.pooling)
        vectors = given.vectors
        return with_main_tensor(output, given.holding(vectors - _removed(step, vectors)))

    with hooked([(module_named(network, layer.name), erase)]):
        yield


def change_sizes(
    runnable: NetworkWithInputs, rows: np.ndarray, layer: RecordedLayer, steps: Sequence[Step]
) -> Float[np.ndarray, " steps"]:
    """The root mean square length of each step's change to the module's output, over all positions but padding."""
    totals, positions = np.zeros(len(steps)), 0.0
    outputs: list[ModuleOutput] = []

    def keep(module: torch.nn.Module, arguments: Any, output: Any) -> None:
        given = ModuleOutput.of(output, layer.name, layer.pooling)
        outputs.append(ModuleOutput(given.tensor.clone(), given.pooling))

    with runnable.evaluating(), hooked([(module_named(runnable.network, layer.name), keep)]):
        for batch in runnable.batches(rows):
            runnable.run(batch)
            output = outputs.pop()
            vectors = output.vectors[output.is_real(batch.attention_mask) > 0]
            totals += torch.stack([_removed(step, vectors).square().sum() for step in steps]).cpu().numpy()
            positions += len(vectors)
    return np.sqrt(totals / positions)


def losses_under(
    runnable: NetworkWithInputs, rows: np.ndarray, layer: RecordedLayer, step: Step | None
) -> Float[np.ndarray, " examples"]:
    """The network's loss on these rows under an erasing step, or with None, as the network is."""

    def loss_on(batch: Batch) -> np.ndarray:
        if step is None:
            return runnable.loss(batch, runnable.run(batch))
        with erasing(runnable.network, layer, step):
            return runnable.loss(batch, runnable.run(batch))

    with runnable.evaluating():
        return np.concatenate([loss_on(batch) for batch in runnable.batches(rows)])


def _divisors(norm: Any, states: Tensor) -> Tensor | None:
    """What a layer, RMS or group norm divides each of these values by. Any other module gives None.

    A batch norm needs no holding, since in evaluation its divisors are fixed.
    """
    states = states.float()
    epsilon = getattr(norm, "eps", None) or getattr(norm, "variance_epsilon", 1e-12)
    if isinstance(norm, torch.nn.GroupNorm):
        groups = states.reshape(len(states), norm.num_groups, -1)
        variances = groups.var(dim=-1, correction=0, keepdim=True)
        return (variances + epsilon).sqrt().expand_as(groups).reshape(states.shape)
    # Networks have classes of their own for these norms, which have only their names in common.
    name = type(norm).__name__.lower()
    shape = tuple(getattr(norm, "normalized_shape", None) or getattr(getattr(norm, "weight", None), "shape", ()))
    if not ("layernorm" in name or "rmsnorm" in name) or not shape or states.shape[-len(shape) :] != shape:
        return None
    axes = tuple(range(-len(shape), 0))
    if isinstance(norm, torch.nn.LayerNorm) or getattr(norm, "bias", None) is not None:
        states = states - states.mean(dim=axes, keepdim=True)
    return (states.square().mean(dim=axes, keepdim=True) + epsilon).sqrt()


def _shift(norm: Any, output: Tensor) -> Tensor | float:
    """What a norm adds after it has divided."""
    if getattr(norm, "bias", None) is None:
        return 0.0
    is_by_channel = isinstance(norm, torch.nn.GroupNorm)
    return norm.bias.float().reshape(-1, *[1] * (output.ndim - 2)) if is_by_channel else norm.bias.float()


def losses_with_norms_held(
    runnable: NetworkWithInputs, rows: np.ndarray, layer: RecordedLayer, step: Step
) -> Float[np.ndarray, " examples"]:
    """The loss under an erasing step, when each norm divides by what it divided by without the step."""
    norms = [module for module in runnable.network.modules() if "norm" in type(module).__name__.lower()]
    originals: dict[Any, deque[Tensor | None]] = defaultdict(deque)

    def record(norm: Any, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        originals[norm].append(_divisors(norm, arguments[0]) if arguments else None)

    def hold(norm: Any, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
        original = originals[norm].popleft() if originals[norm] else None
        divisors = None if original is None else _divisors(norm, arguments[0])
        if original is None or divisors is None or divisors.shape != original.shape:
            return None
        shift = _shift(norm, output)
        return ((output.float() - shift) * (divisors / original) + shift).to(output.dtype)

    losses = []
    with runnable.evaluating():
        for batch in runnable.batches(rows):
            originals.clear()
            with hooked([(norm, record) for norm in norms]):
                runnable.run(batch)
            with hooked([(norm, hold) for norm in norms]), erasing(runnable.network, layer, step):
                losses.append(runnable.loss(batch, runnable.run(batch)))
    return np.concatenate(losses)
