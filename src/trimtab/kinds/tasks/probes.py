"""Train a task's probes on any features, and keep them in a file for each task."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int
from safetensors import safe_open
from safetensors.numpy import save_file

from trimtab.core.artifact import Artifact
from trimtab.kinds.tasks.rows import TaskRows
from trimtab.kinds.tasks.spec import ProbeTraining

NamedArrays = Mapping[str, np.ndarray]
Features = Float[np.ndarray, "layers rows inputs"]

_FARTHEST = 100
"""Features are kept in float16, so one that is more standard deviations than this from its mean is cut short."""


@dataclass(frozen=True)
class Scaling:
    """What gives each input of one layer a mean of zero and a standard deviation of one on the train split."""

    mean: Float[np.ndarray, "1 inputs"]
    scale: Float[np.ndarray, "1 inputs"]

    @classmethod
    def of(cls, train: Float[np.ndarray, "rows inputs"]) -> "Scaling":
        from trimtab.methods.solvers.standardising import Standardised

        standard = Standardised.of(train, "cpu")
        return cls(standard.mean.numpy(), standard.scale.numpy())

    def __call__(self, raw: Float[np.ndarray, "rows inputs"]) -> Float[np.ndarray, "rows inputs"]:
        return ((raw - self.mean) / self.scale).clip(-_FARTHEST, _FARTHEST).astype(np.float16)


@dataclass(frozen=True)
class Trainer:
    """Trains probes on one task's train rows."""

    rows: TaskRows
    training: ProbeTraining
    seed: int
    device: str

    def _weights(self, fits: int) -> Float[np.ndarray, "fits rows"]:
        """For each fit, a random weight of each row's group. Such weights vary as a new sample would (Rubin 1981)."""
        names, group_of = np.unique(self.rows.groups, return_inverse=True)
        weights = np.random.default_rng(self.seed).exponential(size=(fits, len(names)))[:, group_of]
        return weights / weights.mean(axis=1, keepdims=True)

    def fit_each(self, features: Features, targets: Int[np.ndarray, "fits rows"]) -> NamedArrays:
        """A probe for each set of targets."""
        from trimtab.methods.solvers.scalar_mix import fit_mix

        return fit_mix(
            features,
            targets,
            self._weights(len(targets)),
            classes=len(self.rows.classes),
            hidden=self.training.hidden,
            epochs=self.training.epochs,
            seed=self.seed,
            device=self.device,
        )

    def refits(self, features: Features, targets: Int[np.ndarray, " rows"] | None = None) -> NamedArrays:
        """The refits of one probe, for the task's own classes unless there are other `targets`."""
        wanted = self.rows.targets if targets is None else targets
        return self.fit_each(features, np.tile(wanted, (self.training.refits, 1)))


def _file_name(task: int) -> str:
    return f"task_{task}.safetensors"


def save_task(folder: Path, task: int, parts: Mapping[str, NamedArrays]) -> None:
    """Write the probes and scalings of the task with this index, each under a name."""
    arrays = {f"{part}/{name}": array for part, own in parts.items() for name, array in own.items()}
    save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, folder / _file_name(task))


class TaskArrays(Artifact):
    """An artifact that `save_task` has written."""

    def part(self, task: int, part: str) -> dict[str, np.ndarray]:
        """The arrays that were saved under one name. There are none if the task has no such part."""
        with safe_open(self.folder / _file_name(task), "numpy") as file:
            names = [name for name in file.keys() if name.startswith(f"{part}/")]  # noqa: SIM118  It is no dict.
            return {name.removeprefix(f"{part}/"): file.get_tensor(name) for name in names}
