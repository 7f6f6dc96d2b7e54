"""Which device a fit runs on, and how much it takes on at once."""

import numpy as np
import torch
from torch import Tensor

_NUMBERS_ON_CPU = 2**21
"""A CPU gains nothing from a batch that is larger than its caches."""
_NUMBERS_ON_ACCELERATOR = 2**29
"""That is 2 GB in float32, which leaves room for a model's weights."""


def if_present(device: str) -> str:
    """The device if this machine has it, and otherwise the CPU."""
    wanted = torch.device(device)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    has_its_type = accelerator is not None and accelerator.type == wanted.type
    return device if has_its_type and (wanted.index or 0) < torch.accelerator.device_count() else "cpu"


def with_float64(device: str) -> str:
    """The device if it can compute in float64, and otherwise the CPU."""
    return "cpu" if device.startswith("mps") else device


def batch_size(device: str, numbers_each: int) -> int:
    """How many things to work on at once, if each takes this many numbers in memory. It is at least one."""
    budget = _NUMBERS_ON_CPU if device == "cpu" else _NUMBERS_ON_ACCELERATOR
    return max(1, budget // max(1, numbers_each))


def to_device(array: np.ndarray, device: str | torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """The array as a tensor. On the CPU the two may share memory, so the tensor must not be changed in place."""
    tensor = torch.from_numpy(np.require(array, requirements=["C_CONTIGUOUS", "WRITEABLE"]))
    if tensor.dtype.itemsize < dtype.itemsize:  # The smaller form is the one that is sent.
        return tensor.to(device).to(dtype)
    return tensor.to(dtype).to(device)


def to_host(tensor: Tensor) -> np.ndarray:
    """The tensor as an array. This waits for the device."""
    return tensor.detach().cpu().numpy()
