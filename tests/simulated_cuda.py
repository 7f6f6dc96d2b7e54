"""A stand-in for a CUDA card on a machine that has none, which finds code that mixes the two devices up.

Tensors stay in the CPU's memory, and those that were sent to `cuda` are marked. They name `cuda:0` as their device,
and are refused where real ones are: by NumPy, and in an operation together with a tensor of the CPU. It knows nothing
of a card's kernels, rounding, speed or streams, and it holds only in the thread that installed it.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import graphs
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
_H100 = SimpleNamespace(total_memory=80 * 10**9, major=9, minor=0, memory_clock_rate=2_619_000, memory_bus_width=5120)
_MAY_MIX = {
    "copy_",
    "view_as",
    "expand_as",
    "reshape_as",
    "_has_compatible_shallow_copy_type",
    "__set__",
}
_PROPERTIES = {torch.Tensor.device: CUDA, torch.Tensor.is_cuda: True, torch.Tensor.is_cpu: False}


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _is_marked(tensor):
    return tensor.layout == torch.strided and getattr(tensor.untyped_storage(), "on_cuda", False)


def _marked(value):
    for tensor in _tensors(value):
        if tensor.layout == torch.strided:
            tensor.untyped_storage().on_cuda = True
    return value


def _names_cuda(device):
    return isinstance(device, int) or (device is not None and torch.device(device).type == "cuda")


def _moved(tensor, to_cuda, convert):
    """`convert` gives the tensor in the dtype that is wanted. A change of device always makes a copy."""
    result = convert(tensor)
    if _is_marked(result) != to_cuda and result.untyped_storage() is tensor.untyped_storage():
        result = result.clone()
    return _marked(result) if to_cuda else result


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], torch.Tensor):
        device, dtype = CUDA if _is_marked(args[0]) else args[0].device, args[0].dtype
    else:
        device, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
    to_cuda = _is_marked(tensor) if device is None else device.type == "cuda"
    return _moved(tensor, to_cuda, lambda given: given.to(None if to_cuda else device, dtype, copy=copy))


def _must_agree(name, args, kwargs):
    """The tensors of a call that must be on one device. The CPU's scalars, and its indices, may go anywhere."""
    if name in ("__getitem__", "__setitem__"):
        base, index, *value = args
        indices = [one for one in _tensors(index) if one.ndim]
        copies = not indices and not isinstance(index, list)
        return [base, *filter(_is_marked, indices), *([] if copies else [one for one in _tensors(value) if one.ndim])]
    return [] if name in _MAY_MIX else [one for one in _tensors((args, kwargs)) if one.ndim or _is_marked(one)]


class _Card(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__" and function.__self__ in _PROPERTIES and _is_marked(args[0]):
            return _PROPERTIES[function.__self__]
        if name in ("to", "cpu", "cuda", "type_as"):
            return _to(*args, **kwargs) if name in ("to", "type_as") else _to(args[0], name)
        if name in ("numpy", "__array__") and _is_marked(args[0]):
            if not kwargs.get("force"):
                raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
            return args[0].detach().clone().numpy()
        if name == "_parse_to":
            return function(*args, **kwargs)

        if name == "histc" and _is_marked(args[0]):  # A card counts integers too.
            return _marked(function(args[0].float(), *args[1:], **kwargs).to(args[0].dtype))

        kwargs.pop("pin_memory", None)
        device = kwargs.get("device")
        if device is None and function in _device._device_constructors():
            device = _device.CURRENT_DEVICE
        if device is not None:
            to_cuda = _names_cuda(device)
            result = function(*args, **kwargs | {"device": "cpu" if to_cuda else device})
            shares_memory = name in ("as_tensor", "asarray") and _is_marked(result) != to_cuda
            result = result.clone() if shares_memory else result
            return _marked(result) if to_cuda else result

        if len({_is_marked(one) for one in _must_agree(name, args, kwargs)}) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu.")
        result = function(*args, **kwargs)
        deciding = args[:1] if name in _MAY_MIX or name == "__getitem__" else (args, kwargs)
        return _marked(result) if any(map(_is_marked, _tensors(deciding))) else result


def install(patch):
    """Make torch report one card of 80 GB. `patch` is a MonkeyPatch. Use the result in a `with` block."""
    from trimtab.backends.exact.decoding import graphs as capturing
    from trimtab.model.quantised import import_bitsandbytes

    import_bitsandbytes()  # On seeing a card, it would look for CUDA's libraries.

    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "get_device_properties": _H100,
        "get_device_capability": (9, 0),
        "get_rng_state": None,
        "device": nullcontext(),
        **dict.fromkeys(("init", "synchronize", "empty_cache", "set_rng_state", "manual_seed", "manual_seed_all")),
    }
    for name, answer in answers.items():
        patch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    patch.setattr(capturing, "cuda_capture", lambda device: graphs.capture if device.type == "cuda" else None)
    return _Card()
