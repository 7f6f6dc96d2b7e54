"""Recognise a model in memory, whatever its precision or device: by a few values from each of its parameters."""

from collections.abc import Mapping
from typing import Any

import numpy as np

PREFIX = "signature."

_VALUES = 64
_ROUNDING = 2**-7
"""Twice that of bfloat16."""


def _plain(name: str) -> str:
    """The same whether or not the text model was loaded inside its vision wrapper."""
    return PREFIX + name.replace(".language_model", "")


def signature(model: Any) -> dict[str, np.ndarray]:
    """Each parameter's size, then its values. Quantised and offloaded ones have none to read."""
    found = {}
    for name, parameter in model.named_parameters():
        of_text = not any(part in name for part in ("vision", "visual", "multi_modal"))
        if of_text and parameter.is_floating_point() and parameter.element_size() > 1 and not parameter.is_meta:
            values = parameter.detach().reshape(-1)[:: parameter.numel() // _VALUES + 1].cpu().double().numpy()
            found[_plain(name)] = np.concatenate([[parameter.numel()], values])
    return found


def difference(made_for: Mapping[str, np.ndarray], model: Any) -> str | None:
    """How a model is seen to differ from the one that a signature was taken of."""
    own, names = signature(model), {_plain(name) for name, _ in model.named_parameters(remove_duplicate=False)}
    if missing := sorted(made_for.keys() - names):
        return f"it has no parameter {missing[0].removeprefix(PREFIX)}"
    if not (shared := sorted(made_for.keys() & own.keys())):
        return "none of its weights can be read"
    for name in shared:
        if own[name][0] != made_for[name][0] or not np.allclose(own[name], made_for[name], _ROUNDING, 1e-6):
            return f"its {name.removeprefix(PREFIX)} is another"
    return None
