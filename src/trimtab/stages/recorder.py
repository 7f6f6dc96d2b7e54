"""Make a recording, from a torch network or from the user's arrays. Import this module late, since it imports torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import torch

from trimtab.backends.any_network import GREATEST_WIDTH, NetworkWithInputs, read_modules, require_a_width, weights_hash
from trimtab.core.errors import BadInput
from trimtab.core.hashing import digest
from trimtab.data.given_arrays import Examples, as_numbers, require_finite
from trimtab.data.recording_file import INPUTS, LOSS, layer_key, shuffled_key
from trimtab.model.network_files import NetworkDescription, Pooling, RecordedLayer

_MOST_LAYERS = 1024


@dataclass(frozen=True)
class NewRecording:
    """All that is written for a study, and the network that its erasers are tested on."""

    description: NetworkDescription
    examples: Examples
    arrays: dict[str, np.ndarray]
    runnable: NetworkWithInputs | None = None


def _require_layers(count: int, argument: str) -> None:
    if not 1 <= count <= _MOST_LAYERS:
        raise BadInput(f"`{argument}` must name 1 to {_MOST_LAYERS:,} layers, and it names {count:,}.")


def _poolings(modules: str | Sequence[str] | Mapping[str, str]) -> dict[str, Pooling]:
    names = [modules] if isinstance(modules, str) else modules
    poolings: dict[Any, Any] = dict(names) if isinstance(names, Mapping) else dict.fromkeys(names, "flatten")
    _require_layers(len(poolings), "modules")
    for name, pooling in poolings.items():
        if not isinstance(name, str):
            raise BadInput(f"`modules` takes names, as `named_modules()` gives them, and not {type(name).__name__}.")
        if pooling not in get_args(Pooling):
            raise BadInput(f"There is no pooling called {pooling!r}. Choose from {', '.join(get_args(Pooling))}.")
    return poolings


def _as_tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.require(array, requirements=["C_CONTIGUOUS", "WRITEABLE"]))


def _readable(inputs: Sequence[np.ndarray], examples: Examples) -> dict[str, np.ndarray]:
    """The floating-point inputs side by side, if a probe can read them. Whole numbers may be ids, as tokens are."""
    flat = [array.reshape(len(array), -1) for array in inputs if array.dtype.kind == "f"]
    if not 0 < sum(array.shape[1] for array in flat) <= GREATEST_WIDTH:
        return {}
    together = np.hstack([array[examples.places] for array in flat]).astype(np.float32)
    return {INPUTS: together} if np.isfinite(together).all() else {}


def _layer_arrays(activations: Mapping[str, np.ndarray], examples: Examples) -> dict[str, np.ndarray]:
    for name, array in activations.items():
        require_finite(array, f"The layer {name!r}", examples.places)
    return {layer_key(layer): array for layer, array in enumerate(activations.values())}


def of_arrays(layers: Any, count: int, inputs: Any) -> NewRecording:
    """`layers` is one array, or arrays by name. Each has a row for each of `count` examples."""
    named = layers if isinstance(layers, Mapping) else {"activations": layers}
    _require_layers(len(named), "layers")
    flat = {}
    for name, given in named.items():
        array = as_numbers(given, f"The layer {name!r}", count).reshape(count, -1)
        require_a_width(str(name), array.shape[1])
        flat[str(name)] = array.astype(np.float32, copy=False)
    given_inputs = [] if inputs is None else [as_numbers(inputs, "`inputs`", count)]
    examples = Examples.of(given_inputs or list(flat.values()))
    activations = {name: examples.once_each(array, f"the layer {name!r}") for name, array in flat.items()}
    described = [RecordedLayer(name=name, pooling="flatten", width=array.shape[1]) for name, array in flat.items()]
    description = NetworkDescription(name=None, weights=digest(activations), dtype="float32", layers=described)
    return NewRecording(description, examples, _layer_arrays(activations, examples) | _readable(given_inputs, examples))


def _with_inputs(
    network: Any, inputs: Any, count: int, correct_outputs: Any, batch_size: int
) -> tuple[NetworkWithInputs, Examples, list[np.ndarray]]:
    """The network with its checked inputs, the examples that those are, and each input as an array."""
    if not isinstance(network, torch.nn.Module):
        raise BadInput(f"`network` must be a torch module, and not {type(network).__name__}. See `probe_arrays`.")
    if not (isinstance(batch_size, int) and batch_size > 0):
        raise BadInput("`batch_size` must be a whole number above zero.")
    tensors: Any
    if isinstance(inputs, Mapping) and inputs:
        named = {name: as_numbers(inputs[name], f"The input {name!r}", count) for name in sorted(inputs)}
        arrays, tensors = list(named.values()), {name: _as_tensor(array) for name, array in named.items()}
    else:
        arrays = [as_numbers(inputs, "`inputs`", count)]
        tensors = _as_tensor(arrays[0])
    examples = Examples.of(arrays)
    correct = None
    if correct_outputs is not None:
        correct_array = as_numbers(correct_outputs, "`correct_outputs`", count)
        examples.once_each(correct_array, "`correct_outputs`")
        correct = _as_tensor(correct_array.astype(np.float32 if correct_array.dtype.kind == "f" else np.int64))
    return NetworkWithInputs(network, tensors, examples.places, batch_size, correct), examples, arrays


def of_network(
    network: Any,
    inputs: Any,
    count: int,
    modules: str | Sequence[str] | Mapping[str, str],
    *,
    correct_outputs: Any = None,
    batch_size: int,
    shuffled_baseline: bool,
) -> NewRecording:
    """Run a network on each of `count` examples, and with `shuffled_baseline`, once more with shuffled weights."""
    poolings = _poolings(modules)
    runnable, examples, input_arrays = _with_inputs(network, inputs, count, correct_outputs, batch_size)
    readings = read_modules(runnable, poolings)
    arrays = _layer_arrays(readings.activations, examples) | _readable(input_arrays, examples)
    if readings.loss is not None:
        require_finite(readings.loss, "The network's loss", examples.places)
        arrays[LOSS] = readings.loss
    if shuffled_baseline and list(network.parameters()):
        shuffled = read_modules(runnable, poolings, shuffled=True).activations
        for layer, name in enumerate(readings.activations):
            if np.isfinite(shuffled[name]).all():
                arrays[shuffled_key(layer)] = shuffled[name]
    layers = [
        RecordedLayer(name=name, pooling=poolings[name], width=array.shape[1])
        for name, array in readings.activations.items()
    ]
    description = NetworkDescription(
        name=type(network).__name__,
        weights=weights_hash(network),
        dtype=str(runnable.like.dtype).removeprefix("torch."),
        layers=layers,
    )
    return NewRecording(description, examples, arrays, runnable)
