"""Copy a model's modules without copying its weights, so that the engine has modules of its own to patch."""

import copy
from functools import partial
from types import MethodType
from typing import Any

from torch import nn
from transformers import GenerationConfig, PreTrainedConfig

from trimtab.core.errors import BadInput


class _Copier:
    """Copies each module, parameter and configuration once, so that whatever the model shares stays shared."""

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}

    def module(self, module: nn.Module) -> nn.Module:
        if id(module) not in self._copies:
            forward = vars(module).get("forward")
            if forward is not None and not isinstance(forward, MethodType | partial):
                raise BadInput(
                    f"Another library has replaced the `forward` of this model's {type(module).__name__}, so trimtab "
                    "cannot run the model without changing it. Give a model as transformers loaded it."
                )
            copied = self._copies[id(module)] = object.__new__(type(module))
            vars(copied).update({name: self._value(value) for name, value in vars(module).items()})
        return self._copies[id(module)]

    def _value(self, value: Any) -> Any:
        """The copy of one attribute. Tensors, hooks and objects of other libraries are shared."""
        if isinstance(value, nn.Module):
            return self.module(value)
        # A quantised parameter has a class of its own and takes no gradient, so it is shared as it is.
        if type(value) is nn.Parameter or (isinstance(value, nn.Parameter) and value.requires_grad):
            return self._copies.setdefault(id(value), nn.Parameter(value.detach(), requires_grad=False))
        if isinstance(value, PreTrainedConfig | GenerationConfig):
            return copy.deepcopy(value, self._copies)
        if isinstance(value, dict):
            copied = copy.copy(value)
            copied.update({key: self._value(item) for key, item in value.items()})
            return copied
        if isinstance(value, list | set):
            return copy.copy(value)
        # accelerate binds the `forward` of a module that it places on a device in these two ways.
        if isinstance(value, MethodType) and id(value.__self__) in self._copies:
            return MethodType(value.__func__, self._copies[id(value.__self__)])
        if isinstance(value, partial):
            bound = partial(value.func, *map(self._value, value.args), **value.keywords)
            vars(bound).update({name: self._value(item) for name, item in vars(value).items()})
            return bound
        return value


def copy_sharing_weights(model: nn.Module) -> nn.Module:
    """A model with its own modules and configuration, whose weights use the memory of this model's.

    The copy takes no gradients, and it sees any update that is made to the original's weights in place.
    """
    return _Copier().module(model)
