"""A CUDA graph's rules, on any device: operators are recorded once, and replayed without Python."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten


class WaitsForTheHost(RuntimeError):
    """What CUDA refuses during a capture."""


class _NoConversions(TorchFunctionMode):
    """These reach no operator for a tensor on the CPU, and copy from or to the host for any other."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("tolist", "numpy", "__array__", "cpu", "tensor", "new_tensor"):
            raise WaitsForTheHost(function.__name__)
        return function(*args, **kwargs or {})


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _depends_on_values(operator, args):
    if operator in (aten.index.Tensor, aten.index_put_.default):
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []
        self.overwritten = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd"):
            with self:  # Its parts may wait for the host.
                return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if _depends_on_values(operator, args):
            raise WaitsForTheHost(str(operator))
        if operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags:
            self.overwritten.append((args[0], args[0].clone()))
        output = operator(*args, **kwargs)
        self.calls.append((operator, args, kwargs, [(one, one.shape) for one in _tensors(output)]))
        return output


def capture(function):
    """Record a function, undo what it changed, and give a function that replays it. A replay checks every shape."""
    recorder = _Recorder()
    try:
        with _NoConversions(), recorder:
            function()
    finally:
        with torch.inference_mode():
            for tensor, before in reversed(recorder.overwritten):
                tensor.copy_(before)

    @torch.inference_mode()
    def replay():
        current = {}
        with torch._C.DisableTorchFunction():
            for operator, args, kwargs, recorded in recorder.calls:
                args, kwargs = tree_map(lambda given: current.get(id(given), given), (args, kwargs))
                for new, (old, shape) in zip(_tensors(operator(*args, **kwargs)), recorded, strict=True):
                    assert new.shape == shape
                    current[id(old)] = new

    return replay
