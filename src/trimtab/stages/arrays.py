"""An artifact that holds named arrays."""

from pathlib import Path
from typing import ClassVar

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from trimtab.core.artifact import Artifact
from trimtab.stages.stage_context import Facts


class Arrays(Artifact):
    file: ClassVar[str] = "arrays.safetensors"

    def __getitem__(self, name: str) -> np.ndarray:
        with safe_open(self.folder / self.file, "numpy") as file:
            return file.get_tensor(name)


def keep(folder: Path, **arrays: np.ndarray) -> Facts:
    save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, folder / Arrays.file)
    return {}
