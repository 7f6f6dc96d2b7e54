"""A registered direction as an MLflow model. MLflow's loader imports this module by name, so nothing is pickled."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from safetensors import safe_open
from safetensors.numpy import save_file

DIRECTION_FILE, MODEL_FILE = "direction.safetensors", "MLmodel"


@dataclass(frozen=True)
class DirectionModel:
    vector: np.ndarray
    tags: Mapping[str, str]
    """The tags that the version was registered with, such as its `layer` and `model`."""

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> Float[np.ndarray, "..."]:
        """Project each activation on the unit direction. A direction with several rows gives a value for each row."""
        lengths = np.linalg.norm(self.vector, axis=-1, keepdims=True)
        units = self.vector / np.where(lengths > 0, lengths, 1)
        return np.asarray(model_input, dtype=np.float32) @ units.T


def save_direction(folder: Path, vector: np.ndarray, header: Mapping[str, Any]) -> None:
    """`header` holds the version's tags, which are text, and a record of the rows that it was fitted on."""
    save_file({"direction": vector}, folder / DIRECTION_FILE, {"trimtab": json.dumps(header)})


def save_model_file(folder: Path) -> None:
    """Write the `MLmodel` file, which tells `mlflow.pyfunc.load_model` how to load the direction beside it."""
    from mlflow.models import Model
    from mlflow.pyfunc import add_to_model

    model = Model()
    add_to_model(model, loader_module=__name__, data=DIRECTION_FILE)
    model.save(folder / MODEL_FILE)


def _load_pyfunc(path: str) -> DirectionModel:
    with safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["trimtab"])
        tags = {name: value for name, value in header.items() if isinstance(value, str)}
        return DirectionModel(file.get_tensor("direction"), tags)
