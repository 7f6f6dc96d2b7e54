"""A monitor as one safetensors file, which needs nothing but its model."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError
from safetensors.numpy import load_file

from trimtab.core.edit import Edit, header_of
from trimtab.core.errors import BadInput
from trimtab.core.files import Record
from trimtab.core.hashing import digest, file_digest
from trimtab.core.result import Result
from trimtab.evaluate.stored_report import StoredReport
from trimtab.kinds.monitor.evidence import MonitorEvidence, evidence_of
from trimtab.kinds.monitor.fit import Monitor
from trimtab.methods.monitors import AlarmRule, MonitorHeads
from trimtab.model.source import LOCATION_KEYS
from trimtab.model.spec import ModelLocation, ModelSpec
from trimtab.stages.model import Model, described_model
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

if TYPE_CHECKING:
    import torch

MONITOR_FILE = "monitor.safetensors"
_PREFIX = "monitor."
_OWN_TO_A_MACHINE = frozenset(["device", "device_map", "trust_remote_code"])
"""The keys of a model's settings that a file does not decide for whoever loads it."""


class ExportedModel(Result):
    """The model that a monitor was tested on. A folder's path starts with a dot, and is from the file's own folder."""

    id: str
    adapter: str | None
    revision: str | None
    fingerprint: str
    settings: Record
    """The study's other `model` keys, such as the precision and the system prompt."""


class MonitorHeader(Result):
    rule: AlarmRule
    model: ExportedModel
    evidence: MonitorEvidence


@dataclass(frozen=True)
class ExportedMonitor:
    """A frozen monitor with its verdict, as a file holds it."""

    header: MonitorHeader
    weights: MonitorHeads
    edit: Edit
    """The edit that the model had while the monitor was tested. For most monitors it changes nothing."""

    @property
    def rule(self) -> AlarmRule:
        return self.header.rule

    def token_heads(self, device: "torch.device | str") -> "torch.nn.Module":
        """Maps float32 activations at the rule's layer to the values that the rule scores."""
        return self.weights.module(device)

    def save(self, path: Path) -> None:
        header = self.header.to_json()
        about = {"monitor": header, "checksum": digest([header, self.weights, self.edit])}
        self.edit.save(path, about, {_PREFIX + name: array for name, array in self.weights.arrays().items()})

    @classmethod
    def read(cls, path: Path) -> "ExportedMonitor":
        """Read a file that `save` wrote, and refuse any other."""
        if not path.is_file():
            raise BadInput(f"There is no file {path}.")
        damaged = f"{path.name} is damaged, or is not a safetensors file. Copy or export it again."
        try:
            about = header_of(path)
            if "monitor" not in about:
                what = "an edit, which `trimtab.load` reads, and not" if "steps" in about else "not"
                raise BadInput(f"{path.name} is {what} a monitor that `trimtab export` wrote.")
            tensors = load_file(path).items()
            arrays = {name.removeprefix(_PREFIX): array for name, array in tensors if name.startswith(_PREFIX)}
            weights, edit = MonitorHeads.from_arrays(arrays), Edit.load(path)
            if about["checksum"] != digest([about["monitor"], weights, edit]):
                raise BadInput(damaged)
            return cls(MonitorHeader.from_json(about["monitor"]), weights, edit)
        except OSError as error:
            raise BadInput(f"{path} could not be read: {error}.") from error
        except (SafetensorError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise BadInput(damaged) from error


def shared_location(location: ModelLocation, folder: Path) -> ModelLocation:
    """A model's location, as a file in `folder` gives it. A hub's id stays as it is."""

    def from_folder(name: str | None) -> str | None:
        return f"./{os.path.relpath(name, folder.resolve())}" if name and Path(name).is_absolute() else name

    return location.model_copy(update={"id": from_folder(location.id), "adapter": from_folder(location.adapter)})


def _recorded_location(model: ExportedModel, path: Path) -> Record:
    def found(name: str | None) -> str | None:
        if not (name and name.startswith("./")):
            return name
        folder = (path.resolve().parent / name).resolve()
        if not folder.is_dir():
            raise BadInput(
                f"{path.name} is a monitor of the model in {folder}, and there is no such folder. "
                "Say where that model is now, with `--model`, or with `model=` in Python."
            )
        return str(folder)

    return {"id": found(model.id), "adapter": found(model.adapter), "revision": model.revision}


def model_of_file(ctx: StageContext, monitor: ExportedMonitor, path: Path, elsewhere: str | None) -> Model:
    """The very model that the monitor in `path` was tested on. `elsewhere` says where it is, if it has moved."""
    recorded = monitor.header.model
    location = {"id": str(elsewhere)} if elsewhere else _recorded_location(recorded, path)
    settings = {key: value for key, value in recorded.settings.items() if key not in _OWN_TO_A_MACHINE}
    spec = ModelSpec(**location, **settings)
    source = ctx.locate(spec)
    if source.fingerprint != recorded.fingerprint:
        raise BadInput(
            f"The files of {source.name} are not those of the model that {path.name} was tested on. "
            "To watch another model, run `trimtab retest` on it, and export that result."
        )
    return described_model(ctx, spec)


class MonitorExport(Result):
    files: dict[str, str]
    """SHA-256 by file name."""


@stage(role="report")
def monitor_export(
    ctx: StageContext,
    folder: Path,
    report: StoredReport,
    monitor: Monitor,
    model: Model,
    edit: Edit,
    location: ModelLocation,
) -> MonitorExport:
    """Write a report's monitor as a file, and see that the file can be read."""
    settings = model.settings.model_dump(mode="json", exclude=set(LOCATION_KEYS | _OWN_TO_A_MACHINE))
    tested_on = ExportedModel(**dict(location), fingerprint=model.fingerprint, settings=settings)
    header = MonitorHeader(rule=monitor.rule, model=tested_on, evidence=evidence_of(report, monitor))
    path = folder / MONITOR_FILE
    ExportedMonitor(header, monitor.weights, edit).save(path)
    ExportedMonitor.read(path)
    return MonitorExport(files={MONITOR_FILE: file_digest(path)})
