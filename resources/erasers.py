"""Load the eraser that a study has fitted to recorded activations."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from trimtab.core.edit import Step
from trimtab.core.errors import BadInput
from trimtab.data.given_arrays import as_array
from trimtab.kinds.erase.fit import Erasers
from trimtab.methods.erasers import Erasure
from trimtab.model.network_files import NetworkDescription, RecordedLayer
from trimtab.resources.home import Home
from trimtab.resources.results import report_of
from trimtab.stages.recorded import Network

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class LoadedEraser:
    """The eraser that gave a study's verdict. Call it on activations, or apply it to the network."""

    step: Step
    recorded: NetworkDescription
    method: str
    verdict: str
    """That of the study's `erase` section."""

    @property
    def layer(self) -> RecordedLayer:
        """The module or array that it acts on."""
        return self.recorded.layers[self.step.layer]

    def __call__(self, activations: Any) -> Float[np.ndarray, "examples width"]:
        """The layer's activations, pooled as they were for the probe, with the concept erased."""
        array = as_array(activations, "`activations`")
        flat = array.reshape(len(array), -1)
        if flat.shape[1] != self.layer.width:
            raise BadInput(
                f"The eraser of {self.layer.name!r} takes {self.layer.width} numbers for each example, and these "
                f"activations have the shape {array.shape}."
            )
        return Erasure(self.step.read, self.step.write, self.step.centre)(flat).reshape(array.shape)

    def apply(self, network: "torch.nn.Module") -> AbstractContextManager[None]:
        """Erase at the module within a `with` block. No weight is changed, and another network is refused."""
        from trimtab.backends.any_network import weights_hash
        from trimtab.backends.network_erasure import erasing

        if self.recorded.name is None:
            raise BadInput("This eraser was fitted to arrays, and belongs to no network. Call it on an array.")
        if weights_hash(network) != self.recorded.weights:
            raise BadInput("This network's weights are not those that the eraser was fitted on. Probe it again.")
        return erasing(network, self.layer, self.step)


def load_eraser(target: str | Path) -> LoadedEraser:
    """The eraser of a study that `probe_network` or `probe_arrays` ran with `erase`."""
    home = Home.from_environment()
    report = report_of(home, str(target))
    if "erase" not in report.sections or "recorded" not in report.content["model"]:
        raise BadInput(
            f"{report.result.study} has no eraser to load. Give `erase={{}}` to `probe_network` or `probe_arrays`."
        )
    method = report.content["erase"]["method"]
    (step,) = report.asset(home.store, Erasers, "erasers").edit(method).steps
    recorded = report.asset(home.store, Network, "model").result.recorded
    return LoadedEraser(step, recorded, method, report.sections["erase"].outcome)
