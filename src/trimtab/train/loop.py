"""The one training loop. It knows trainable tensors, batches and an objective, and nothing of what they stand for."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from accelerate import Accelerator
from jaxtyping import Float
from torch import Tensor

from trimtab.backends.exact.limits import is_out_of_memory
from trimtab.core.errors import BadInput, Problem
from trimtab.core.progress import Progress
from trimtab.model.loading import seeded
from trimtab.train.checkpoint import Checkpoint
from trimtab.train.curve import Curve
from trimtab.train.spec import Optimisation

B = TypeVar("B")


class Position(NamedTuple):
    """How far a run has come."""

    step: int
    """Counted from 0."""
    steps: int


@dataclass(frozen=True)
class Loss:
    """One part of a step's loss. The parts add up, and so do their figures."""

    value: Float[Tensor, ""]
    figures: Mapping[str, Tensor] = field(default_factory=dict)
    """Further numbers for the curve, by name."""


Objective = Callable[[B, Position], Iterable[Loss]]
"""Gives the loss of a batch in parts. Each part's gradient is taken, which frees its memory, before the next is made.

It may draw from torch's random numbers, which are seeded anew for each step.
"""


class Diverged(Problem):
    """A loss or a gradient stopped being finite."""


def train(
    tensors: Mapping[str, Tensor],
    batches: Sequence[B],
    objective: Objective[B],
    settings: Optimisation,
    *,
    seed: int = 0,
    checkpoint: Checkpoint | None = None,
    progress: Progress | None = None,
    doing: str = "Training",
    key: str = "training",
    optimiser_of: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW,
) -> Curve:
    """Take one step for each batch, changing the tensors in place, and give the curve.

    Those of the `tensors` that take a gradient are optimised. Any others are the objective's own state, which is saved
    and restored with them. A run that goes on from its checkpoint ends exactly as if it had never stopped.

    `key` is where the study file holds the settings, for the messages of errors. `optimiser_of` is called as AdamW is.
    """
    progress = progress or Progress()
    parameters = [tensor for tensor in tensors.values() if tensor.requires_grad]
    device = parameters[0].device
    plain_optimiser = optimiser_of(parameters, lr=settings.rate, weight_decay=settings.weight_decay)
    curve = checkpoint.restore(tensors, plain_optimiser) if checkpoint else []
    accelerator = Accelerator(device_placement=False)  # The model has been placed, perhaps over several devices.
    optimiser = accelerator.prepare(plain_optimiser)

    for step in range(len(curve), len(batches)):
        progress.tell(doing, step, len(batches))
        position = Position(step, len(batches))
        with seeded(device, _seed_of(seed, step)), _with_remedies(position, key):
            sums = _accumulate(accelerator, objective(batches[step], position), settings.deterministic)
        sums["gradient_norm"] = accelerator.clip_grad_norm_(parameters, settings.max_gradient_norm)
        figures = {name: value.item() for name, value in sums.items()}
        _require_finite(figures, position, settings, key)

        rate = settings.rate_at(step, len(batches))
        for group in optimiser.param_groups:
            group["lr"] = rate
        optimiser.step()
        optimiser.zero_grad()
        curve.append(figures | {"rate": rate})
        if checkpoint and checkpoint.is_due:
            checkpoint.save(tensors, plain_optimiser, curve)
    progress.tell(doing, len(batches), len(batches))
    return curve


def _seed_of(seed: int, step: int) -> int:
    """Each step has a seed of its own, so a checkpoint need not hold the state of any generator."""
    return int(np.random.SeedSequence([seed, step]).generate_state(1)[0])


def _accumulate(accelerator: Accelerator, parts: Iterable[Loss], deterministic: bool) -> dict[str, Tensor]:
    """Add up the parts' gradients, and give the sums of their losses and figures."""
    sums: dict[str, Tensor] = {}
    for part in parts:
        with _deterministic_kernels(deterministic and part.value.is_cuda):
            accelerator.backward(part.value)
        for name, value in {"loss": part.value, **part.figures}.items():
            sums[name] = sums.get(name, 0) + value.detach()
    return sums


@contextmanager
def _deterministic_kernels(wanted: bool) -> Iterator[None]:
    """On CUDA, attention's backward pass otherwise adds its terms in no fixed order. The switch is the process's."""
    if not wanted or torch.are_deterministic_algorithms_enabled():
        yield
        return
    switches = torch.utils.deterministic
    filled_before = switches.fill_uninitialized_memory  # type: ignore[attr-defined]
    switches.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode("default")
        switches.fill_uninitialized_memory = filled_before  # type: ignore[attr-defined]


@contextmanager
def _with_remedies(position: Position, key: str) -> Iterator[None]:
    """Explain the failures of a step that a setting can cure."""
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise Problem(
                f"The device ran out of memory in step {position.step + 1} of training. Set `{key}.pass_tokens` "
                "to a low number such as 512, shorten the longest samples, or free the device of other programs."
            ) from error
        if "deterministic" in str(error).casefold():
            raise BadInput(
                "Training this model needs a CUDA kernel whose results do not repeat exactly. Allow that with "
                f"`{key}.deterministic: false`. torch said: {str(error).partition(',')[0]}."
            ) from error
        raise


def _require_finite(figures: Mapping[str, float], position: Position, settings: Optimisation, key: str) -> None:
    for name, value in figures.items():
        if math.isfinite(value):
            continue
        remedy = f"Lower `{key}.rate` from {settings.rate:g}, for example to {settings.rate / 10:g}."
        if position.step == 0:
            remedy = "Nothing had been trained yet, so try `model.dtype: float32`, or a weaker edit if there is one."
        raise Diverged(
            f"Training stopped at step {position.step + 1} of {position.steps}, where the {name.replace('_', ' ')} "
            f"was {value}. {remedy}"
        )
