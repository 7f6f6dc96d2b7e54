"""Every kind of study: trimtab's own, and those of plug-ins."""

from importlib import import_module
from typing import TypeVar

from trimtab.core.errors import BadInput
from trimtab.graph.kind import StudyKind

K = TypeVar("K", bound=StudyKind)


def _own(key: str) -> StudyKind:  # TRANSITION: the lead replaces this with plain imports.
    try:
        return getattr(import_module(f"trimtab.kinds.{key}.kind"), key.upper())
    except Exception as error:
        cause = error

    def broken(*_: object) -> None:
        raise BadInput(f"The kind {key} is not ready: {type(cause).__name__}: {cause}") from cause

    from trimtab.core.bundled import BUNDLED_DATA

    prompts = {"neurons": "generic.csv", "neuron_set": "neutral.csv", "injection": "concepts.txt"}.get(key)
    return StudyKind(key, None, broken, title=key, estimate=broken, default_prompts=prompts and BUNDLED_DATA / prompts)  # type: ignore


OWN_KINDS = tuple(
    map(_own, ("steer", "monitor", "probe", "erase", "lens", "features", "neurons", "neuron_set", "injection"))
)
"""In the order of a report's sections. The first section that has a direction gives the one that is promoted."""

KINDS: dict[str, StudyKind] = {kind.key: kind for kind in OWN_KINDS}


def register(kind: K) -> K:
    """Add a kind of study, whose key may then be a section of any study file."""
    if any(kind.key == own.key for own in OWN_KINDS):
        raise BadInput(f"trimtab has its own kind of study called {kind.key!r}. Choose another key.")
    KINDS[kind.key] = kind
    return kind
