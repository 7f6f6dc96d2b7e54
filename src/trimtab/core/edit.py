"""Directions, and the edits that write or erase them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from jaxtyping import Float
from safetensors import safe_open
from safetensors.numpy import save_file

from trimtab.core.files import FORMAT
from trimtab.core.hashing import digest

Scope = Literal["all", "prompt", "reply"]
"""`reply` is every position that predicts a reply token, so it starts at the prompt's last token."""


@dataclass(frozen=True, eq=False)
class Direction:
    """A vector in the residual stream entering block `layer`. Layer L is the last block's output."""

    layer: int
    position: str
    """Where in each example it was read: `reply`, `answer`, or an offset from the end such as `-1`."""
    vector: Float[np.ndarray, " width"]
    residual_norm: float
    """The median norm of the residual stream at this layer: the unit of strength."""

    @property
    def name(self) -> str:
        return f"{self.layer}@{self.position}"

    @property
    def unit(self) -> Float[np.ndarray, " width"]:
        return self.vector / np.linalg.norm(self.vector)


@dataclass(frozen=True, eq=False)
class Step:
    """`h' = h + Wᵀ(beta - alpha · R(h - centre))` at one layer, on the tokens in scope."""

    layer: int
    read: Float[np.ndarray, "rank width"]
    write: Float[np.ndarray, "rank width"]
    centre: Float[np.ndarray, " width"]
    alpha: float
    beta: Float[np.ndarray, " rank"]
    scope: Scope = "all"

    @classmethod
    def along(cls, unit: np.ndarray, layer: int, *, alpha: float = 0, beta: float = 0, scope: Scope = "all") -> "Step":
        line = np.asarray(unit, np.float32)[None]
        return cls(layer, line, line, np.zeros_like(line[0]), float(alpha), np.array([beta], np.float32), scope)


_STEP_TENSORS = ("read", "write", "centre", "beta")


@dataclass(frozen=True, eq=False)
class Edit:
    """Steps applied in order. With none, it is the original model."""

    steps: tuple[Step, ...] = ()

    @property
    def identity(self) -> str:
        return digest(self.steps)

    def save(self, path: Path) -> None:
        steps = [{"kind": "affine", "layer": s.layer, "alpha": s.alpha, "scope": s.scope} for s in self.steps]
        tensors = {f"{i}.{name}": getattr(step, name) for i, step in enumerate(self.steps) for name in _STEP_TENSORS}
        # One metadata key, because safetensors writes several in an order that differs between processes.
        save_file(tensors, path, {"trimtab": json.dumps({"format": FORMAT, "steps": steps})})

    @classmethod
    def load(cls, path: Path) -> "Edit":
        with safe_open(path, "numpy") as file:
            steps = []
            for i, step in enumerate(json.loads(file.metadata()["trimtab"])["steps"]):
                tensors = {name: file.get_tensor(f"{i}.{name}") for name in _STEP_TENSORS}
                steps.append(Step(layer=step["layer"], alpha=step["alpha"], scope=step["scope"], **tensors))
        return cls(tuple(steps))


ORIGINAL = Edit()
