"""Directions, and the edits that write or erase them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float
from safetensors import safe_open
from safetensors.numpy import save_file

from trimtab.core.files import FORMAT, Record, decoded
from trimtab.core.hashing import digest

Scope = Literal["all", "prompt", "reply"]
"""`reply` is every position that predicts a reply token, so it starts at the prompt's last token."""

Site = Literal["residual", "heads", "attention", "neurons", "mlp"]
"""The stream that enters a block, or of that block: its heads, its neurons, or what its attention or MLP adds."""

Place = int | tuple[int, Site]
"""A layer of the residual stream, or a block and a site in it."""

EDIT_FILE = "edit.safetensors"
"""What an artifact that holds an edit calls its file."""

EACH = "each"
"""The position of a direction that has a row for each of a prompt's first tokens."""

LEARNED = "learned"
"""The position of a direction that was trained, and not read anywhere."""

RESIDUAL_NORM, OWN_LENGTH = "the median residual norm", "its own length"
GREATEST_ACTIVATION = "the feature's greatest activation"
AS_TRAINED = "the size that it was trained at"
AS_GIVEN = "what the file holds"
"""The scale of a vector that has its sign already, so that it is never subtracted."""


def place_of(layer: int, site: Site) -> Place:
    return layer if site == "residual" else (layer, site)


def units_of(vectors: Float[np.ndarray, "count width"]) -> Float[np.ndarray, "count width"]:
    """A zero stays zero."""
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-30)).astype(np.float32)


class EditSite(NamedTuple):
    """Where an edit would act, and how much."""

    layer: int
    site: Site = "residual"
    share: float = 1
    position: int | None = None


@dataclass(frozen=True, eq=False)
class Direction:
    """A vector, or several rows that act together. Layer l enters block l, and layer L is the last block's output."""

    layer: int
    position: str
    """Where in each example it was read: `reply`, `answer`, or an offset from the end such as `-1`."""
    vector: Float[np.ndarray, "*rows width"]
    norm: float
    """The length that it has at strength 1."""
    scale: str = RESIDUAL_NORM
    """What that length is, in words."""
    site: Site = "residual"
    layers: tuple[int, ...] = ()
    """Each row's layer, where they are not all at `layer`."""
    centre: Float[np.ndarray, " width"] | None = None
    """The mean activation, from which a clamp is measured."""
    profile: tuple[EditSite, ...] = ()
    """The share to ablate at each layer and site, where it is not the same at all."""

    @property
    def name(self) -> str:
        return f"{self.layer}@{self.position}"

    @property
    def unit(self) -> Float[np.ndarray, "*rows width"]:
        return self.vector / np.linalg.norm(self.vector)

    @property
    def rows(self) -> Float[np.ndarray, "rows width"]:
        """Together they have length 1."""
        return np.atleast_2d(self.unit)

    @property
    def row_layers(self) -> tuple[int, ...]:
        return self.layers or (self.layer,) * len(self.rows)


@dataclass(frozen=True, eq=False, kw_only=True)
class Feature(Direction):
    """Of a dictionary. It writes `read @ (h - centre)` along its direction where that passes the threshold."""

    read: Float[np.ndarray, " width"]
    threshold: float


@dataclass(frozen=True, eq=False, kw_only=True)
class LowRankMap(Direction):
    """A learned edit that adds `writeᵀ(offset - read · h)` at strength 1.

    Its `vector` only describes it: that is the mean of what it adds on the behaviour's prompts, turned to point to the
    data's positive side.
    """

    read: Float[np.ndarray, "rank width"]
    write: Float[np.ndarray, "rank width"]
    offset: Float[np.ndarray, " rank"]


@dataclass(frozen=True, eq=False)
class Step:
    """`h' = h + Wᵀ(beta - alpha · R(h - centre))` at one place, on the tokens in scope.

    At the sites `attention` and `mlp`, a step is a projection: R is W, and `beta` and `centre` are zero.
    """

    layer: int
    read: Float[np.ndarray, "rank width"]
    write: Float[np.ndarray, "rank width"]
    centre: Float[np.ndarray, " width"]
    alpha: float
    beta: Float[np.ndarray, " rank"]
    scope: Scope = "all"
    site: Site = "residual"
    per_position: bool = False
    """Row p acts on the token at position p alone."""

    @classmethod
    def along(cls, rows: np.ndarray, layer: int, *, alpha: float = 0, beta: Any = 0, **where: Any) -> "Step":
        rows = np.ascontiguousarray(np.atleast_2d(rows), np.float32)
        amounts = np.broadcast_to(beta, len(rows)).astype(np.float32)
        return cls(layer, rows, rows, np.zeros_like(rows[0]), float(alpha), amounts, **where)

    @property
    def place(self) -> Place:
        return place_of(self.layer, self.site)

    @property
    def adds(self) -> bool:
        """It adds the same vector wherever it acts."""
        return not (self.alpha or self.per_position)

    @property
    def projects(self) -> bool:
        """It is linear in the activations."""
        return bool(self.alpha) and not (self.beta.any() or self.centre.any() or self.per_position)


@dataclass(frozen=True, eq=False, kw_only=True)
class FeatureStep(Step):
    """A reading at or below the threshold counts as zero. The first token, which dictionaries misread, is spared."""

    threshold: float


@dataclass(frozen=True, eq=False)
class Gate:
    """A linear probe on the original model's residual stream, at the prompt's last token."""

    layer: int
    weights: Float[np.ndarray, " width"]
    bias: float

    def fires(self, stream: Float[np.ndarray, "prompts width"]) -> np.ndarray:
        return stream @ self.weights + self.bias > 0


_TENSORS = ("read", "write", "centre", "beta")
_KINDS = {"affine": Step, "feature": FeatureStep}


def header_of(path: Path) -> Record:
    """What trimtab wrote about a safetensors file. It is empty for anyone else's."""
    with safe_open(path, "numpy") as file:
        written = (file.metadata() or {}).get("trimtab")
    return decoded(written.encode(), path) if written else {}


@dataclass(frozen=True, eq=False)
class Edit:
    """Steps applied in order. With none, it is the original model. With a gate, it is so unless the gate fires."""

    steps: tuple[Step, ...] = ()
    gate: Gate | None = None

    @cached_property
    def identity(self) -> str:
        return digest([self.steps, self.gate])

    def save(self, path: Path, about: Record | None = None, beside: Mapping[str, np.ndarray] | None = None) -> None:
        steps = [
            {"kind": "feature" if isinstance(step, FeatureStep) else "affine"}
            | {name: value for name, value in vars(step).items() if name not in _TENSORS}
            for step in self.steps
        ]
        tensors = {f"{i}.{name}": getattr(step, name) for i, step in enumerate(self.steps) for name in _TENSORS}
        tensors |= {"gate": self.gate.weights} if self.gate else {}
        gate = self.gate and {"layer": self.gate.layer, "bias": self.gate.bias}
        # One metadata key, because safetensors writes several in an order that differs between processes.
        header = json.dumps({"format": FORMAT, "steps": steps, "gate": gate, **(about or {})})
        save_file({**tensors, **(beside or {})}, path, {"trimtab": header})

    @classmethod
    def load(cls, path: Path) -> "Edit":
        header, steps = header_of(path), []
        with safe_open(path, "numpy") as file:
            for i, step in enumerate(header["steps"]):
                tensors = {name: file.get_tensor(f"{i}.{name}") for name in _TENSORS}
                steps.append(_KINDS[step.pop("kind")](**step, **tensors))
            return cls(tuple(steps), header["gate"] and Gate(weights=file.get_tensor("gate"), **header["gate"]))


ORIGINAL = Edit()
