"""An artifact that holds named arrays."""

from pathlib import Path
from typing import ClassVar

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from trimtab.core.artifact import Artifact
from trimtab.core.result import Result


class Arrays(Artifact):
    file: ClassVar[str] = "arrays.safetensors"

    def __getitem__(self, name: str) -> np.ndarray:
        with safe_open(self.folder / self.file, "numpy") as file:
            return file.get_tensor(name)


def keep(folder: Path, **arrays: np.ndarray) -> Result:
    """Write the arrays of an Arrays artifact. The result is empty, for a stage that has nothing else to say."""
    save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, folder / Arrays.file)
    return Result()
