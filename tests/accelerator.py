"""A stand-in for a GPU, which computes on the CPU but is as strict as CUDA, and records what is asked of it.

Its tensors say that they are on the `meta` device. They cannot become arrays without a copy to the host, and they
cannot meet a CPU tensor in an operation.
"""

from collections import Counter
from contextlib import ExitStack
from importlib import import_module
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = "meta"


class _OnDevice(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=DEVICE, **layout)
        tensor.on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        raise AssertionError(f"{operation} was called outside an Accelerator's `with` block.")


class Accelerator(TorchDispatchMode):
    """Within `with`, DEVICE works."""

    def __init__(self):
        super().__init__()
        self.operations = Counter()
        self.waits = 0
        """How many times the host has read from the device."""
        self.largest = 0
        """The most numbers in one tensor."""
        self.dtypes = set()

    def __enter__(self):
        """torch has two special cases for `meta`: `tensor` skips the dispatcher, and no optimiser is fused."""
        make_tensor = torch.tensor

        def tensor(values, device="cpu", **options):
            return make_tensor(values, **options).to(device)

        optimisers = import_module("torch.optim.optimizer")
        self._patches = ExitStack()
        self._patches.enter_context(patch.object(torch, "tensor", tensor))
        self._patches.enter_context(patch.object(optimisers, "_get_fused_kernels_supported_devices", lambda: [DEVICE]))
        return super().__enter__()

    def __exit__(self, *error):
        self._patches.close()
        return super().__exit__(*error)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        from_device = any(isinstance(tensor, _OnDevice) for tensor in tensors)
        named = kwargs.get("device")
        to_device = torch.device(named).type == DEVICE if named else from_device
        if not (from_device or to_device):
            return operation(*args, **kwargs)
        from_host = any(tensor.ndim and not isinstance(tensor, _OnDevice) for tensor in tensors)
        assert not (from_device and from_host), f"{operation} mixes devices."

        cpu_args, cpu_kwargs = tree_map_only(_OnDevice, lambda tensor: tensor.on_cpu, (args, kwargs))
        result = operation(*cpu_args, **cpu_kwargs | ({"device": "cpu"} if named else {}))
        self.operations[operation.overloadpacket.__name__] += 1
        if not to_device or isinstance(result, int | float):
            self.waits += 1
            return result
        for made in tree_leaves(result):
            if isinstance(made, torch.Tensor):
                self.largest = max(self.largest, made.numel())
                self.dtypes.add(made.dtype)
        if result is None:
            return None
        return return_and_correct_aliasing(operation, args, kwargs, tree_map_only(torch.Tensor, _OnDevice, result))
