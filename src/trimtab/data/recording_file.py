"""The safetensors file that holds recorded activations. Each array has a row for each distinct example.

examples     the hash of each example, by which the study's rows name it
layer.N      the activations at layer N
shuffled.N   the same in the network with shuffled weights, if they were recorded
inputs       the network's inputs, flattened, if a probe can read them
types        each example's type, for a control task
loss         the network's own loss, if its correct outputs were given
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from trimtab.core.errors import BadInput
from trimtab.core.files import FORMAT, decoded, drafted

EXAMPLES, INPUTS, TYPES, LOSS = "examples", "inputs", "types", "loss"


def layer_key(layer: int) -> str:
    return f"layer.{layer}"


def shuffled_key(layer: int) -> str:
    return f"shuffled.{layer}"


def write_recording(path: Path, network: str, examples: Sequence[str], arrays: Mapping[str, np.ndarray]) -> None:
    """`network` is the hash of the network's description, and `examples` are the examples' hashes in hexadecimal."""
    hashes = np.stack([np.frombuffer(bytes.fromhex(example), np.uint8) for example in examples])
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    header = json.dumps({"format": FORMAT, "network": network})
    with drafted(path) as draft:
        save_file({EXAMPLES: hashes, **contiguous}, draft, {"trimtab": header})


def read_array(path: Path, name: str) -> np.ndarray:
    with safe_open(path, "numpy") as file:
        return file.get_tensor(name)


def read_examples(path: Path) -> list[str]:
    return [row.tobytes().hex() for row in read_array(path, EXAMPLES)]


def checked_arrays(path: Path, network: str, widths: Sequence[int]) -> list[str]:
    """The names of a file's arrays. It is refused unless it was recorded from this network, at these widths."""
    remedy = "Record the activations again from Python."
    try:
        with safe_open(path, "numpy") as file:
            recorded_from = decoded(file.metadata()["trimtab"].encode(), path)["network"]
            names = sorted(file.keys())
            shapes = {name: file.get_slice(name).get_shape() for name in names}
        examples = shapes[EXAMPLES][0]
    except (SafetensorError, IndexError, KeyError, TypeError, ValueError):
        raise BadInput(f"{path.name} is not a recording that trimtab wrote. {remedy}") from None
    has_layers = all(shapes.get(layer_key(layer)) == [examples, width] for layer, width in enumerate(widths))
    if recorded_from != network or not has_layers:
        raise BadInput(f"{path.name} was not recorded from the network that the study names as its `model`. {remedy}")
    return names
