"""Check the arrays that a user gives from Python, and turn their labels into the rows of a study."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from trimtab.core.errors import BadInput, listing

_HASH_BYTES = 16


def as_array(given: Any, name: str, examples: int | None = None) -> np.ndarray:
    """A list, array, tensor or column as an array. If the number of `examples` is known, it must have as many rows."""
    if hasattr(given, "detach"):  # It is a torch tensor. NumPy has no bfloat16.
        given = given.detach().cpu()
        given = given.float() if given.is_floating_point() and given.element_size() < 4 else given
        given = given.numpy()
    try:
        array = np.asarray(given)
    except (TypeError, ValueError) as error:
        raise BadInput(f"{name} is not an array whose rows all have one shape: {error}") from None
    if array.ndim == 0 or not array.size:
        raise BadInput(f"{name} must be an array with a row for each example, and it is empty or no array.")
    if examples not in (None, len(array)):
        raise BadInput(f"{name} has {len(array):,} rows, but there are {examples:,} labels.")
    return array


def as_numbers(given: Any, name: str, examples: int) -> np.ndarray:
    array = as_array(given, name, examples)
    if array.dtype.kind not in "biuf":
        raise BadInput(f"{name} must hold numbers, and it holds {array.dtype}.")
    return array


def as_texts(given: Any, name: str, examples: int) -> list[str]:
    """One value for each example, such as its group. A missing one becomes an empty text, which is refused later."""
    array = as_array(given, name, examples)
    if array.ndim != 1:
        raise BadInput(f"{name} must have one value for each example, and it has the shape {array.shape}.")
    return ["" if value is None or value != value else str(value) for value in array.tolist()]


def require_finite(array: np.ndarray, name: str, places: np.ndarray) -> None:
    """`places` holds the index that each of the array's rows has among the user's examples."""
    is_finite = np.isfinite(array.reshape(len(array), -1)).all(axis=1)
    if not is_finite.all():
        raise BadInput(
            f"{name} holds a NaN or an infinity, for the examples at {listing(np.sort(places[~is_finite]))}."
        )


@dataclass(frozen=True)
class Examples:
    """The user's examples, each known by the hash of its content. Copies of an example have one hash."""

    hashes: list[str]
    """In the user's order."""
    distinct: list[str]
    """Sorted, so that a recording does not depend on the user's order."""
    places: np.ndarray
    """For each distinct hash, the index of the first example that has it."""
    first_copies: np.ndarray
    """For each example, the index of the first that has its hash."""

    @classmethod
    def of(cls, arrays: Sequence[np.ndarray]) -> "Examples":
        """An example is its row in each of the arrays. Its hash does not depend on their precision."""
        hashes = []
        for rows in zip(*arrays, strict=True):
            sha256 = hashlib.sha256()
            for row in rows:
                sha256.update(np.asarray(row, np.float32 if row.dtype.kind == "f" else np.int64).tobytes())
            hashes.append(sha256.digest()[:_HASH_BYTES].hex())
        distinct, places, inverse = np.unique(hashes, return_index=True, return_inverse=True)
        return cls(hashes, distinct.tolist(), places, places[inverse])

    def once_each(self, array: np.ndarray, name: str) -> np.ndarray:
        """An array's row for each distinct example. Copies of an example must agree in it, but for rounding."""
        copies = np.flatnonzero(self.first_copies != np.arange(len(self.hashes)))
        for copy, first in zip(copies, self.first_copies[copies], strict=True):
            rounding = 0.02 * np.abs(array[first]).max() if array.dtype.kind == "f" else 0
            if not np.allclose(array[copy], array[first], rtol=0, atol=rounding, equal_nan=True):
                raise BadInput(f"The examples at {first} and {copy} are the same, but differ in {name}. Remove one.")
        return array[self.places]


@dataclass(frozen=True)
class LabelledRows:
    """The columns of a study's data, apart from the examples' hashes."""

    columns: dict[str, Any]
    roles: dict[str, Any]
    """The keys of `data` that say which column is which."""
    count: int

    @classmethod
    def of(cls, labels: Any, by_role: Mapping[str, Any]) -> "LabelledRows":
        """Floating-point labels are numbers to predict, unless all are 0 or 1. `by_role` has `group` and `split`."""
        array = as_array(labels, "`labels`")
        count = len(array)
        is_binary = array.dtype.kind == "f" and array.size == count and bool(np.isin(array, (0, 1)).all())
        columns: dict[str, Any]
        roles: dict[str, Any]
        if array.dtype.kind == "f" and not is_binary:
            require_finite(array, "`labels`", np.arange(count))
            numbers = array.reshape(count, -1).astype(np.float64).T
            columns = {f"value_{index}": column for index, column in enumerate(numbers)}
            roles = {"targets": list(columns)}
        else:
            classes = array.astype(int) if is_binary else array
            columns = {"label": as_texts(classes.ravel() if classes.size == count else classes, "`labels`", count)}
            roles = {"label": "label"}
        for role, given in by_role.items():
            if given is not None:
                columns[role] = as_texts(given, f"`{role}s`", count)
                roles[role] = role
        return cls(columns, roles | {"text": "example", "near_copies": "keep"}, count)

    def require_one_class_each(self, examples: Examples) -> None:
        """With two classes a contract would refuse such copies too, but with a remedy that is meant for files."""
        classes = self.columns.get("label", [])
        if len(set(classes)) != 2:
            return
        for copy, first in enumerate(examples.first_copies):
            if classes[copy] != classes[first]:
                raise BadInput(
                    f"The examples at {first} and {copy} are the same, but differ in `labels`. Remove one. If only "
                    "their activations are the same, give `probe_arrays` the `inputs` that tell them apart."
                )

    def table(self, examples: Examples) -> pl.DataFrame:
        return pl.DataFrame({"example": examples.hashes, **self.columns})
