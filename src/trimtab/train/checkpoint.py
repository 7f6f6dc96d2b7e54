"""The state of an unfinished training run, in one safetensors file whose header holds the curve as JSON."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from trimtab.core.files import FORMAT, decoded, drafted
from trimtab.train.curve import Curve

_TRAINED, _OPTIMISER = "trained", "optimiser"


@dataclass
class Checkpoint:
    """Where one run keeps its state. The path must differ between runs that differ in anything."""

    path: Path
    every_seconds: float = 60
    _saved_at: float = field(default_factory=time.monotonic)

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self.every_seconds

    def save(self, tensors: Mapping[str, Tensor], optimiser: torch.optim.Optimizer, curve: Curve) -> None:
        """The file is replaced in one rename, so a kill leaves either the earlier state or this one."""
        stored = {f"{_TRAINED}/{name}": tensor for name, tensor in tensors.items()}
        for index, state in optimiser.state_dict()["state"].items():
            stored |= {f"{_OPTIMISER}/{index}/{name}": tensor for name, tensor in state.items()}
        stored = {name: tensor.detach().cpu().contiguous() for name, tensor in stored.items()}
        with drafted(self.path) as draft:
            save_file(stored, draft, {"trimtab": json.dumps({"format": FORMAT, "curve": curve})})
        self._saved_at = time.monotonic()

    def restore(self, tensors: Mapping[str, Tensor], optimiser: torch.optim.Optimizer) -> Curve:
        """Put the saved values in place, and give the curve so far. With no readable file, the run starts afresh."""
        try:
            with safe_open(self.path, "pt") as file:
                curve = decoded(file.metadata()["trimtab"].encode(), self.path)["curve"]
                stored = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except (FileNotFoundError, SafetensorError):
            return []

        with torch.no_grad():
            for name, tensor in tensors.items():
                tensor.copy_(stored.pop(f"{_TRAINED}/{name}"))
        state: dict[int, dict[str, Tensor]] = {}
        for key, tensor in stored.items():
            _, index, name = key.split("/")
            state.setdefault(int(index), {})[name] = tensor
        optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
        return curve

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
