"""The folder that describes a network whose activations were recorded. A study names it as its `model`."""

from pathlib import Path
from typing import Literal

from trimtab.core.errors import BadInput
from trimtab.core.files import read_record, write_record
from trimtab.core.spec import Spec
from trimtab.model.model_files import settings_in

DESCRIPTION = "config.json"
_MODEL_TYPE = "recorded_network"

Pooling = Literal["flatten", "channel_mean", "token_mean", "first_token", "last_token"]
"""How a module's output becomes one vector for each example."""


class RecordedLayer(Spec):
    """One of a network's modules, or one of the user's arrays."""

    name: str
    pooling: Pooling
    width: int


class NetworkDescription(Spec):
    """What activations were recorded from. It holds neither weights nor code."""

    name: str | None
    """The network's class, or None for arrays that the user gave."""
    weights: str
    """The hash of the network's weights, or of the arrays."""
    dtype: str
    layers: list[RecordedLayer]
    """In the order in which the network runs them. A layer's number is its index here."""

    def write(self, folder: Path) -> None:
        write_record(folder / DESCRIPTION, {"model_type": _MODEL_TYPE, **self.model_dump()})

    @classmethod
    def read(cls, folder: Path) -> "NetworkDescription":
        try:
            keys = read_record(folder / DESCRIPTION)
            del keys["model_type"]
            return cls.model_validate(keys)
        except (KeyError, TypeError, ValueError):
            raise BadInput(f"{folder / DESCRIPTION} is damaged. Record the activations again from Python.") from None


def describes_a_network(folder: Path) -> bool:
    return settings_in(folder / DESCRIPTION).get("model_type") == _MODEL_TYPE
