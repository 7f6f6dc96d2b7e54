"""The shared assets of a study whose activations were recorded from any network, and not read from a language model."""

from functools import cached_property

from trimtab.data.spec import Shares
from trimtab.data.splitting import SPLITS
from trimtab.data_contracts.rows import rows_contract
from trimtab.data_contracts.tensors import activations_contract
from trimtab.graph import sources
from trimtab.graph.asset import Asset, fields
from trimtab.graph.call import call
from trimtab.graph.shared import SharedAssets
from trimtab.graph.step_names import READING
from trimtab.stages import recorded
from trimtab.stages.recorded import Network, RecordedActivations, Recording
from trimtab.stages.sets import RowSet


class RecordedAssets(SharedAssets):
    """The rows and their splits are those of any study. A row's text is the hash of its example."""

    @cached_property
    def model(self) -> Asset[Network]:
        about = "The network's fingerprint, and the layers that were recorded."
        described = call(recorded.described_network, self.study.model)
        shown = fields("family", "device", "dtype", "fingerprint")
        return Asset(
            "model",
            described,
            about,
            doing="Identifying the network",
            source=True,
            gpu=True,
            reads=["model"],
            show=shown,
        )

    @cached_property
    def contrast_set(self) -> Asset[RowSet]:
        read = call(sources.contrast_set, self.study.data, Shares(), self.needs.labels, self.study.read)
        about = "Each example's label, with the split that its group assigns it to."
        rows = Asset("contrast_set", read, about, doing=READING, source=True, reads=["data"], show=sources.preview)
        rows.contract(
            "contrast_is_sound",
            "No leak or contradiction, and both classes and enough groups in each split.",
            call(rows_contract, rows, list(SPLITS)),
        )
        return rows

    @cached_property
    def recording(self) -> Asset[Recording]:
        path = self.study.recording
        assert path
        stored = call(recorded.stored_recording, self.model, path)
        about = "Every example's activations, as they were recorded from Python."
        shown = fields("examples", "fingerprint")
        return Asset(
            "recording",
            stored,
            about,
            doing="Reading the recorded activations",
            source=True,
            reads=["recording"],
            paths=[path],
            show=shown,
        )

    def _of_split(self, name: str, split: Asset) -> Asset[RecordedActivations]:
        taken = call(recorded.activations_of, self.model, self.recording, split)
        about = f"The recorded activations of `{split.name}`."
        activations = Asset(
            f"{name}_activations",
            taken,
            about,
            doing="Dividing the recorded activations among the splits",
            show=fields("examples", "layers"),
        )
        activations.require(recorded.require_recorded, self.recording, self.contrast_set)
        finite = call(activations_contract, activations)
        activations.contract(f"{name}_is_finite", "No layer holds a NaN or an infinity.", finite)
        return activations

    @cached_property
    def activations(self) -> Asset[RecordedActivations]:
        return self._of_split("train", self.train)

    @cached_property
    def select_activations(self) -> Asset[RecordedActivations]:
        return self._of_split("select", self.select)

    @cached_property
    def heldout_activations(self) -> Asset[RecordedActivations]:
        return self._of_split("heldout", self.heldout)
