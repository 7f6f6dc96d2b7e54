"""Recognise a model in memory, whatever its precision or device: by a few values from each of its parameters."""

from collections.abc import Mapping
from typing import Any

import numpy as np

PREFIX = "signature."

_VALUES = 64
_ROUNDING = 2**-7
"""Twice that of bfloat16."""


def _key(parameter_name: str) -> str:
    """A parameter's name in a signature. It is the same whether or not the text model is inside a vision wrapper."""
    return PREFIX + parameter_name.replace(".language_model", "")


def signature(model: Any) -> dict[str, np.ndarray]:
    """For each text parameter, its size and then evenly spaced values. Quantised and offloaded ones are left out."""
    found = {}
    for name, parameter in model.named_parameters():
        is_vision = any(part in name for part in ("vision", "visual", "multi_modal"))
        is_quantised = not parameter.is_floating_point() or parameter.element_size() == 1
        if is_vision or is_quantised or parameter.is_meta:
            continue
        stride = parameter.numel() // _VALUES + 1
        values = parameter.detach().reshape(-1)[::stride].cpu().double().numpy()
        found[_key(name)] = np.concatenate([[parameter.numel()], values])
    return found


def difference(made_for: Mapping[str, np.ndarray], model: Any) -> str | None:
    """Say how a model differs from the one whose signature is `made_for`, or give None if no difference is seen."""
    names = {_key(name) for name, _ in model.named_parameters(remove_duplicate=False)}
    missing = sorted(made_for.keys() - names)
    if missing:
        return f"it has no parameter {missing[0].removeprefix(PREFIX)}"
    actual = signature(model)
    shared = sorted(made_for.keys() & actual.keys())
    if not shared:
        return "none of its weights can be read"
    for name in shared:
        same_size = actual[name][0] == made_for[name][0]
        if not same_size or not np.allclose(actual[name], made_for[name], rtol=_ROUNDING, atol=1e-6):
            return f"its {name.removeprefix(PREFIX)} is another"
    return None
