"""Read anyone's vectors from a GGUF or safetensors file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Float
from safetensors import SafetensorError

from trimtab.core.edit import Edit, header_of
from trimtab.core.errors import BadInput, listing
from trimtab.core.hashing import file_digest
from trimtab.data.fitted_rows import FITTED_ON, FittedRows
from trimtab.export.control_vector import control_vector_header, read_control_vector

_LARGEST_FILE = 2**28

Found = list[tuple[int | None, np.ndarray]]
"""Vectors, each with its layer if the file gives one."""


@dataclass(frozen=True, eq=False)
class Vectors:
    """The vectors of one file."""

    name: str
    rows: Float[np.ndarray, "rows width"]
    layers: Sequence[int | None]
    """None where the file does not say."""
    scaled: bool
    """Whether the vectors are meant to be added all at once, as they stand."""


@dataclass(frozen=True)
class Provenance:
    """What a file of vectors says about where it comes from. Another tool's file has only its hash."""

    sha256: str
    fitted_on: FittedRows | None
    report: str | None
    """For an export, the place of its report in the store that it was made in."""
    direction: str | None
    """For a version in MLflow, the hash of its direction."""


def _of_edit(path: Path) -> tuple[Found, bool]:
    """The vectors of an edit that trimtab wrote, and whether they are already scaled."""
    edit = Edit.load(path)
    if not edit.gate and all(step.adds and step.site == "residual" for step in edit.steps):
        return [(step.layer, step.beta @ step.write) for step in edit.steps], True
    if not edit.gate and all(step.projects and len(step.read) == 1 for step in edit.steps):
        return [(header_of(path).get("layer"), edit.steps[0].read[0])], False
    raise BadInput(
        f"{path.name} holds an edit that is more than vectors to add or one to ablate, so it cannot be imported."
    )


def _of_tensors(path: Path, offset: int) -> Found:
    """The vectors of any other safetensors file. `offset` is added to the layers that the file gives."""
    from safetensors.torch import load_file  # NumPy has no bfloat16.

    header = header_of(path)
    found: Found = []
    tensors = {name: tensor.double().squeeze().numpy() for name, tensor in load_file(path).items()}
    is_alone = not header and len(tensors) == 1
    for name, tensor in sorted(tensors.items()):
        numbers = re.findall(r"\d+", name)
        if header and tensor.ndim == 1:
            found.append((int(header["layer"]), tensor))
        elif tensor.ndim == 1 and len(numbers) == 1:
            found.append((int(numbers[0]) + offset, tensor))
        elif is_alone and tensor.ndim == 1:
            found.append((None, tensor))
        elif is_alone and tensor.ndim == 2:
            found += enumerate(tensor, offset)
        else:
            raise BadInput(
                f"{path.name} holds {listing(tensors, 4)}. It must hold one vector, one matrix with a row for each "
                "layer, or vectors with their layer's number in their names."
            )
    return found


def read_vectors(path: Path, layer: int | None, *, counts_outputs: bool) -> Vectors:
    """Read a file of vectors.

    `layer` is used for a vector whose layer the file does not give. With `counts_outputs`, the number N in another
    tool's safetensors file means the output of block N, which is layer N + 1.
    """
    if not path.is_file() or path.suffix.lower() not in (".gguf", ".safetensors"):
        raise BadInput(f"There is no .gguf or .safetensors file {path}. Other formats can run code, so convert them.")
    if path.stat().st_size > _LARGEST_FILE:
        raise BadInput(f"{path.name} is larger than 256 MiB, so it is not a file of vectors.")
    found: Found
    try:
        if path.suffix.lower() == ".gguf":
            found, scaled = [*read_control_vector(path).items()], True
        elif "steps" in header_of(path):
            found, scaled = _of_edit(path)
        else:
            found, scaled = _of_tensors(path, offset=int(counts_outputs)), False
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise BadInput(f"{path.name} could not be read as vectors: {error}.") from error
    shapes = {row.shape for _, row in found}
    all_finite_vectors = all(row.ndim == 1 and np.isfinite(row).all() for _, row in found)
    if len(shapes) != 1 or not all_finite_vectors:
        raise BadInput(f"{path.name} must hold finite vectors of one width.")
    rows = np.stack([row for _, row in found]).astype(np.float32)
    layers = [layer if given is None else given for given, _ in found]
    return Vectors(path.name, rows, layers, scaled)


def read_provenance(path: Path) -> Provenance:
    """Of a file that `read_vectors` has accepted."""
    try:
        header = control_vector_header(path) if path.suffix.lower() == ".gguf" else header_of(path)
        return Provenance(
            sha256=file_digest(path),
            fitted_on=FittedRows.from_json(header[FITTED_ON]) if FITTED_ON in header else None,
            report=str(header["report"]["artifact"]) if "report" in header else None,
            direction=str(header["hash"]) if "hash" in header else None,
        )
    except (KeyError, TypeError, ValueError) as error:
        raise BadInput(f"What {path.name} says about its origin cannot be read: {error}. Export it again.") from error
