"""Run any torch network on the user's inputs, and read its named modules. The network is left as it was."""

import difflib
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from trimtab.backends.module_outputs import ModuleOutput, main_tensor
from trimtab.core.errors import BadInput, listing
from trimtab.model.network_files import Pooling

GREATEST_WIDTH = 16_384
"""An eraser holds a square matrix of a layer's width in float64, which at this width takes 2 GB."""

Inputs = Tensor | Mapping[str, Tensor]
"""The network's one argument, or its keyword arguments. The first axis of each counts the examples."""


def module_named(network: torch.nn.Module, name: str) -> torch.nn.Module:
    modules = dict(network.named_modules(remove_duplicate=False))
    if name not in modules:
        close = difflib.get_close_matches(name, modules, 1)
        hint = f"Did you mean {close[0]!r}?" if close else f"It has {listing(map(repr, filter(None, modules)))}."
        raise BadInput(f"The network has no module called {name!r}. {hint}")
    if isinstance(modules[name], torch.jit.ScriptModule):
        raise BadInput(f"The module {name!r} is TorchScript, which takes no hooks. Give the network as plain torch.")
    return modules[name]


def weights_hash(network: torch.nn.Module) -> str:
    """The hash of a network's parameters and stored buffers, with their names."""
    sha256 = hashlib.sha256()
    for name, value in network.state_dict().items():
        if isinstance(value, Tensor) and not value.is_meta:
            sha256.update(f"{name} {value.dtype} {tuple(value.shape)}".encode())
            sha256.update(value.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return sha256.hexdigest()


def _shuffled_weights(network: torch.nn.Module) -> dict[str, Tensor]:
    """Each parameter with its own values in a random order, which keeps its scale and loses what it has learned."""
    generator = torch.Generator().manual_seed(0)
    shuffled = {}
    for name, parameter in network.named_parameters():
        order = torch.randperm(parameter.numel(), generator=generator).to(parameter.device)
        shuffled[name] = parameter.detach().reshape(-1)[order].reshape(parameter.shape)
    return shuffled


def require_a_width(name: str, width: int) -> None:
    if not 0 < width <= GREATEST_WIDTH:
        raise BadInput(
            f"{name!r} has {width:,} numbers for each example, and a probe takes 1 to {GREATEST_WIDTH:,}. "
            "Pool it, as with `channel_mean` for an image's features or `token_mean` for a sequence's."
        )


@dataclass(frozen=True)
class Batch:
    """Some examples, on the network's device."""

    rows: np.ndarray
    inputs: Inputs

    @property
    def attention_mask(self) -> Tensor | None:
        return self.inputs.get("attention_mask") if isinstance(self.inputs, Mapping) else None


@dataclass(frozen=True)
class NetworkWithInputs:
    """A network, with the distinct examples that it is run on. A row is an index into those."""

    network: torch.nn.Module
    inputs: Inputs
    places: np.ndarray
    """For each row, the index of its example in `inputs` and `correct_outputs`."""
    batch_size: int
    correct_outputs: Tensor | None = None

    @property
    def like(self) -> Tensor:
        """A tensor with the device and the precision that the network takes its inputs in."""
        tensors = chain(self.network.parameters(), self.network.buffers())
        return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Turn off dropout, gradients, and the fused path of torch's transformers, which passes over their modules."""
        modes = {module: module.training for module in self.network.modules()}
        was_fused = torch.backends.mha.get_fastpath_enabled()
        try:
            self.network.eval()
            torch.backends.mha.set_fastpath_enabled(False)
            with torch.no_grad():
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(was_fused)
            for module, was_training in modes.items():
                module.training = was_training

    def _taken(self, tensor: Tensor, rows: np.ndarray) -> Tensor:
        like = self.like
        taken = tensor[torch.from_numpy(self.places[rows])]
        return taken.to(like.device, like.dtype if taken.is_floating_point() else None)

    def batches(self, rows: np.ndarray) -> Iterator[Batch]:
        for start in range(0, len(rows), self.batch_size):
            some = rows[start : start + self.batch_size]
            if isinstance(self.inputs, Tensor):
                yield Batch(some, self._taken(self.inputs, some))
            else:
                yield Batch(some, {name: self._taken(tensor, some) for name, tensor in self.inputs.items()})

    def run(self, batch: Batch, weights: dict[str, Tensor] | None = None) -> Any:
        """The network's output, with other `weights` in place of its own if they are given.

        The network gets a copy of the batch, since it may work in place.
        """
        if isinstance(batch.inputs, Tensor):
            arguments, keywords = [batch.inputs.clone()], {}
        else:
            arguments, keywords = [], {name: tensor.clone() for name, tensor in batch.inputs.items()}
        if weights:
            return torch.func.functional_call(self.network, weights, tuple(arguments), keywords)
        return self.network(*arguments, **keywords)

    def loss(self, batch: Batch, output: Any) -> Float[np.ndarray, " examples"]:
        """Each example's cross-entropy if the correct outputs are classes, and otherwise its mean squared error."""
        assert self.correct_outputs is not None
        given = main_tensor(output, "The network").float()
        correct = self.correct_outputs[torch.from_numpy(self.places[batch.rows])].to(given.device)
        are_numbers = correct.is_floating_point()
        has_one_output = given.shape in ((len(correct),), (len(correct), 1)) and correct.numel() == len(correct)
        if are_numbers and (has_one_output or given.shape == correct.shape):
            losses = (given - correct.reshape(given.shape).float()).square()
        elif has_one_output and 0 <= correct.min() <= correct.max() <= 1:
            is_positive = correct.reshape(given.shape).float()
            losses = torch.nn.functional.binary_cross_entropy_with_logits(given, is_positive, reduction="none")
        elif not are_numbers and _are_classes_of(given, correct):
            losses = torch.nn.functional.cross_entropy(given, correct.long(), reduction="none")
        else:
            raise BadInput(
                f"The network gives the shape {tuple(given.shape)}, which does not fit `correct_outputs` of the shape "
                f"{tuple(correct.shape)} from {correct.min().item():g} to {correct.max().item():g}. Give each "
                "example's class as an index into its logits, or floating-point numbers in the output's shape."
            )
        return losses.reshape(len(correct), -1).mean(dim=1).cpu().numpy()


def _are_classes_of(logits: Tensor, classes: Tensor) -> bool:
    has_a_class_for_each = logits.ndim == 2 and classes.shape == logits.shape[:1]
    return has_a_class_for_each and bool(0 <= classes.min() <= classes.max() < logits.shape[1])


@contextmanager
def hooked(hooks: Sequence[tuple[torch.nn.Module, Callable[..., Any]]]) -> Iterator[None]:
    """Call each hook after its module, with the module, its arguments and its output."""
    with ExitStack() as stack:
        for module, hook in hooks:
            stack.enter_context(module.register_forward_hook(hook))
        yield


def _read_batch(
    runnable: NetworkWithInputs, poolings: Mapping[str, Pooling], batch: Batch, weights: dict[str, Tensor] | None
) -> tuple[dict[str, np.ndarray], Any]:
    """Each module's pooled output, in the order in which they ran, and the network's own output."""
    read: dict[str, np.ndarray] = {}

    def keep(name: str, module: torch.nn.Module, arguments: Any, output: Any) -> None:
        if name in read:
            raise BadInput(f"The module {name!r} runs more than once in a pass. Name one that runs once.")
        pooled = ModuleOutput.of(output, name, poolings[name], len(batch.rows)).pooled(batch.attention_mask)
        require_a_width(name, pooled.shape[1])
        read[name] = pooled.cpu().numpy()

    with hooked([(module_named(runnable.network, name), partial(keep, name)) for name in poolings]):
        output = runnable.run(batch, weights)
    if idle := [name for name in poolings if name not in read]:
        raise BadInput(f"The network does not run {listing(map(repr, idle))}. Name modules that it calls.")
    return read, output


@dataclass(frozen=True)
class Readings:
    activations: dict[str, Float[np.ndarray, "examples width"]]
    """By module, in the order in which the network runs them."""
    loss: Float[np.ndarray, " examples"] | None


def read_modules(runnable: NetworkWithInputs, poolings: Mapping[str, Pooling], *, shuffled: bool = False) -> Readings:
    """Run every example through the network, or with `shuffled`, through one whose weights are shuffled."""
    weights = _shuffled_weights(runnable.network) if shuffled else None
    examples = len(runnable.places)
    activations: dict[str, np.ndarray] = {}
    loss = None if shuffled or runnable.correct_outputs is None else np.empty(examples, np.float32)
    with runnable.evaluating():
        for batch in runnable.batches(np.arange(examples)):
            read, output = _read_batch(runnable, poolings, batch, weights)
            for name, pooled in read.items():
                if name not in activations:
                    activations[name] = np.empty((examples, pooled.shape[1]), np.float32)
                if pooled.shape[1] != activations[name].shape[1]:
                    raise BadInput(f"The width of the module {name!r} differs from batch to batch. Pool it.")
                activations[name][batch.rows] = pooled
            if loss is not None:
                loss[batch.rows] = runnable.loss(batch, output)
    return Readings(activations, loss)
