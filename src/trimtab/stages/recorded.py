"""Activations that were recorded from any network, as the artifacts that probes and erasers take."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from trimtab.core.artifact import Artifact
from trimtab.core.errors import BadInput, listing
from trimtab.core.hashing import digest, file_digest
from trimtab.core.result import Result
from trimtab.data.recording_file import checked_arrays, layer_key, read_array, read_examples
from trimtab.model.network_files import NetworkDescription, RecordedLayer, describes_a_network
from trimtab.model.source import ModelSource
from trimtab.model.spec import ModelSpec
from trimtab.stages.activations import Activations, ActivationsResult
from trimtab.stages.model import Model, ModelResult, this_machine
from trimtab.stages.sets import RowSet, Split
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

if TYPE_CHECKING:
    from trimtab.backends.any_network import NetworkWithInputs

POSITION = "output"
"""A recorded layer has one vector for each example, and so one position."""

_FILE = "recording.safetensors"
_LENT: dict[str, "NetworkWithInputs"] = {}
"""The networks that this process can run just now, by the fingerprint of their recording."""


class NetworkResult(ModelResult):
    recorded: NetworkDescription


class Network(Model):
    """A network that trimtab knows only by its description. Its depth is the number of its last recorded layer."""

    result: NetworkResult

    @property
    def layers(self) -> list[RecordedLayer]:
        return self.result.recorded.layers

    @property
    def is_only_arrays(self) -> bool:
        return self.result.recorded.name is None


@stage(Network, role="prepare")
def network(ctx: StageContext, folder: Path, source: ModelSource, machine: list[Any]) -> NetworkResult:
    import torch

    description = NetworkDescription.read(source.folder)
    usual_device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    return NetworkResult(
        recorded=description,
        fingerprint=source.fingerprint,
        engine="recording",
        libraries={"torch": version("torch")},
        files=source.files,
        family=description.name,
        depth=len(description.layers) - 1,
        width=max(layer.width for layer in description.layers),
        device=str(usual_device) if source.spec.device == "auto" else source.spec.device,
        dtype=description.dtype,
        # The rest describes a language model.
        generates=False,
        heads=0,
        head_size=0,
        context=0,
        chat_template=False,
        system_role=False,
    )


def described_network(ctx: StageContext, spec: ModelSpec) -> Network:
    if not describes_a_network(Path(spec.id)):
        raise BadInput(
            f"The study has a `recording`, so its `model` must be the folder that was written with it, and not "
            f"{spec.id!r}. To probe another network, record that one from Python."
        )
    return network(ctx, ctx.locate(spec), ["cluster"] if ctx.in_cluster else this_machine())


@dataclass(frozen=True)
class RecordingFile:
    """A recording's file, which counts in a stage's key by its content."""

    path: Path
    identity: str


class RecordingResult(Result):
    fingerprint: str
    examples: int
    arrays: list[str]


class Recording(Artifact):
    """Each example's activations. It takes the place of a model's weights, and like those it holds no label."""

    result: RecordingResult

    def __contains__(self, array: str) -> bool:
        return array in self.result.arrays

    def __getitem__(self, array: str) -> np.ndarray:
        return read_array(self.folder / _FILE, array)

    @cached_property
    def row_of(self) -> dict[str, int]:
        """Each example's row in the arrays, by the example's hash."""
        return {example: row for row, example in enumerate(read_examples(self.folder / _FILE))}

    def rows_of(self, split: Split) -> np.ndarray:
        return np.array([self.row_of[example] for example in split.rows["reply"]])

    @property
    def runnable(self) -> "NetworkWithInputs":
        """The network itself, which is at hand only during the call from Python that recorded it."""
        if self.result.fingerprint not in _LENT:
            raise BadInput(
                "Testing an eraser runs the network, and trimtab keeps neither its code nor its weights. Call "
                "`trimtab.probe_network` again, with the settings that you want, in a home that is not a cluster."
            )
        return _LENT[self.result.fingerprint]


@contextmanager
def lent(runnable: "NetworkWithInputs", recording_file: Path) -> Iterator[None]:
    """Let this process's stages run the network from which a file was recorded."""
    fingerprint = file_digest(recording_file)
    _LENT[fingerprint] = runnable
    try:
        yield
    finally:
        _LENT.pop(fingerprint, None)


@stage(Recording, role="prepare")
def recording(ctx: StageContext, folder: Path, model: Network, file: RecordingFile) -> RecordingResult:
    arrays = checked_arrays(file.path, digest(model.result.recorded), [layer.width for layer in model.layers])
    shutil.copyfile(file.path, folder / _FILE)
    return RecordingResult(fingerprint=file.identity, examples=len(read_examples(folder / _FILE)), arrays=arrays)


def stored_recording(ctx: StageContext, model: Network, path: Path) -> Recording:
    if not path.is_file():
        raise BadInput(f"There is no recording {path}. Record the activations again from Python.")
    return recording(ctx, model, RecordingFile(path, file_digest(path)))


def require_recorded(recording: Recording, rows: RowSet) -> None:
    """Refuse rows that the recording has no activations for."""
    lines = rows.rows.select("row", "reply").iter_rows()
    if missing := [row for row, example in lines if example not in recording.row_of]:
        raise BadInput(
            f"{rows.rows['source'][0]}, rows {listing(missing)}: the recording has no such example. To add examples, "
            "record the activations again from Python."
        )


class RecordedActivationsResult(ActivationsResult):
    norms: list[float]
    """For each layer, the median length of an example's vector."""


class RecordedActivations(Activations):
    """The part of a recording that belongs to one split. It holds no copy, and reads the recording's own file."""

    result: RecordedActivationsResult
    recording: Recording
    rows: np.ndarray
    """The recording's row for each of the split's rows."""

    def read(self, array: str) -> np.ndarray:
        return self.recording[array][self.rows]

    def at(self, layer: int, position: str) -> Float[np.ndarray, "examples width"]:
        return self.read(layer_key(layer))

    def residual_norms(self) -> Float[np.ndarray, " layers"]:
        return np.array(self.result.norms)


@stage(RecordedActivations, role="prepare")
def recorded_activations(
    ctx: StageContext, folder: Path, model: Network, recording: Recording, split: Split
) -> RecordedActivationsResult:
    rows = recording.rows_of(split)
    hashes, not_finite, norms = {}, [], []
    for name in recording.result.arrays:
        hashes[name] = digest(recording[name][rows])
    for layer in range(len(model.layers)):
        vectors = recording[layer_key(layer)][rows]
        not_finite.append(int((~np.isfinite(vectors).all(axis=1)).sum()))
        norms.append(float(np.median(np.linalg.norm(np.nan_to_num(vectors).astype(np.float64), axis=1))))
    return RecordedActivationsResult(
        examples=len(rows),
        layers=len(model.layers),
        pool="text",
        positions=[POSITION],
        not_finite=not_finite,
        tokens_read=[],
        rendered="",
        shards=list(hashes.values()),  # With these, the artifact's content changes whenever its activations do.
        norms=norms,
    )


def activations_of(ctx: StageContext, model: Network, recording: Recording, split: Split) -> RecordedActivations:
    activations = recorded_activations(ctx, model, recording, split)
    activations.recording, activations.rows = recording, recording.rows_of(split)
    return activations
