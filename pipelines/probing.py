"""Probe any network from Python: record its activations, write the study that reads them, and run that."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import yaml

from trimtab.core.errors import BadInput
from trimtab.core.files import Record, drafted, write_whole
from trimtab.core.hashing import digest
from trimtab.core.system_errors import explained
from trimtab.data.given_arrays import LabelledRows, as_texts
from trimtab.data.recording_file import TYPES, write_recording
from trimtab.pipelines.running import run_study
from trimtab.resources.home import Home
from trimtab.stages.recorded import lent
from trimtab.study.loading import study_file

if TYPE_CHECKING:
    import torch

    from trimtab.stages.recorder import NewRecording

_NETWORK, _ROWS, _RECORDING = "./network", "rows.parquet", "recording.safetensors"


@dataclass(frozen=True)
class _Study:
    """A study whose settings and labels have been checked, and whose activations are yet to be recorded."""

    home: Home
    path: Path
    settings: Record
    rows: LabelledRows
    types: np.ndarray | None

    @classmethod
    def of(cls, name: str, labels: Any, groups: Any, splits: Any, types: Any, given: Mapping[str, Any]) -> "_Study":
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9_]{1,64}", name)):
            raise BadInput("`name` must be 1 to 64 letters, digits or underscores.")
        rows = LabelledRows.of(labels, {"group": groups, "split": splits})
        type_numbers = None if types is None else np.unique_inverse(as_texts(types, "`types`", rows.count))[1]
        home = Home.from_environment()
        path = home.root / "recordings" / name / f"{name}.yaml"
        settings = _settings(rows, given)
        study_file(path, settings)  # This refuses a wrong key before the network is run.
        return cls(home, path, settings, rows, type_numbers)

    def _write(self, recording: "NewRecording") -> None:
        folder, examples = self.path.parent, recording.examples
        types = {} if self.types is None else {TYPES: examples.once_each(self.types, "`types`")}
        write_recording(folder / _RECORDING, digest(recording.description), examples.distinct, recording.arrays | types)
        recording.description.write(folder / _NETWORK)
        with drafted(folder / _ROWS) as draft:
            self.rows.table(examples).write_parquet(draft)
        model = {"id": _NETWORK}
        if recording.runnable and recording.runnable.like.device.type == "cuda":
            model["device"] = str(recording.runnable.like.device)
        about = f"{recording.description.name or 'Arrays'}, recorded from Python"
        settings = self.settings | {"model": model, "description": self.settings.get("description", about)}
        write_whole(self.path, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).encode())

    def run(self, recording: "NewRecording") -> Record:
        """Write the study's files and run it. Another call with this name waits, since it would replace the files."""
        self.rows.require_one_class_each(recording.examples)
        with self.home.lock(f"recording-{self.path.stem}"):
            with explained(self.home.root):
                self._write(recording)
            runnable = recording.runnable
            with lent(runnable, self.path.with_name(_RECORDING)) if runnable else nullcontext():
                return run_study(self.path, self.home) | {"file": str(self.path)}


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(Path(value).absolute())


def _settings(rows: LabelledRows, given: Mapping[str, Any]) -> Record:
    """The study's keys. Those that the user gave are put beside the ones that name its files."""
    try:
        own = json.loads(json.dumps({key: value for key, value in given.items() if value is not None}, default=_plain))
    except (TypeError, ValueError):
        raise BadInput("A study's settings must be numbers, texts, paths, lists or dicts.") from None
    own_data = own.pop("data", {})
    taken = sorted(own.keys() & {"model", "recording", "relative_to"})
    if not isinstance(own_data, dict) or own_data.keys() - {"shares", "positive_label", "missing_labels"}:
        raise BadInput("Here `data` is a dict that may have `shares`, `positive_label` and `missing_labels`.")
    if taken:
        raise BadInput(f"trimtab writes the key `{taken[0]}` of this study itself. Leave it out.")
    data = {"path": _ROWS, **rows.roles, **own_data}
    return {"model": _NETWORK, "data": data, "recording": _RECORDING, "probe": {}, **own}


def probe_network(
    network: "torch.nn.Module",
    inputs: Any,
    labels: Any,
    modules: str | Sequence[str] | Mapping[str, str],
    *,
    name: str,
    groups: Any = None,
    splits: Any = None,
    types: Any = None,
    correct_outputs: Any = None,
    batch_size: int = 256,
    shuffled_baseline: bool = True,
    **settings: Any,
) -> Record:
    """Probe the outputs of a network's named modules. The result is a run's, with the study's `file` added.

    `inputs` is the network's one argument, or a dict of its keyword arguments, with a row for each of the `labels`.
    `modules` lists names, whose outputs are flattened, or maps each name to its pooling.
    `groups` says which examples must share a split, `splits` gives your own splits, and `types` adds a control task.
    `correct_outputs` are what the network itself should give. They define its loss, which `erase` needs.
    `settings` are keys of a study, such as `probe={"method": "mass_mean"}`, `erase={}` or `seed=1`.
    """
    from trimtab.stages import recorder

    study = _Study.of(name, labels, groups, splits, types, settings)
    if "erase" in study.settings and correct_outputs is None:
        raise BadInput(
            "`erase` measures the network's loss, so it needs `correct_outputs`: the class or the numbers that the "
            "network itself should give for each example."
        )
    recording = recorder.of_network(
        network,
        inputs,
        study.rows.count,
        modules,
        correct_outputs=correct_outputs,
        batch_size=batch_size,
        shuffled_baseline=shuffled_baseline,
    )
    return study.run(recording)


def probe_arrays(
    layers: Any,
    labels: Any,
    *,
    name: str,
    inputs: Any = None,
    groups: Any = None,
    splits: Any = None,
    types: Any = None,
    **settings: Any,
) -> Record:
    """Probe activations that you already have: one array, or a dict of named arrays from the first layer on.

    `inputs` are what the activations were computed from. They are a baseline, and they identify the examples, which
    then keep their splits when the layers change. The other arguments and the result are as in `probe_network`.
    """
    from trimtab.stages import recorder

    study = _Study.of(name, labels, groups, splits, types, settings)
    return study.run(recorder.of_arrays(layers, study.rows.count, inputs))
