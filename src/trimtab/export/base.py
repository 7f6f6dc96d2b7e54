"""What an export format is."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Protocol, Self

import numpy as np

from trimtab.core.edit import Edit, FeatureStep
from trimtab.core.errors import BadInput
from trimtab.core.files import Record
from trimtab.core.spec import Registry, Spec, named
from trimtab.data.fitted_rows import FITTED_ON, UNKNOWN, FittedRows
from trimtab.export.runtimes import Requirement, Runtime
from trimtab.model.source import ModelSource

Reloaded = Callable[[int], AbstractContextManager[Any]]
"""From a prompt's length to the model, edited for that prompt."""

READS_THE_STREAM = "what it adds depends on the whole residual stream, which no weight matrix or fixed vector can hold"


@dataclass(frozen=True)
class ExportRequest:
    """What an exporter is asked to write."""

    edit: Edit
    source: ModelSource
    about: Record
    """The verdict and the lineage."""
    signature: Mapping[str, np.ndarray]
    runtimes: tuple[Runtime, ...] = ("transformers",)
    """The runtimes that must read the files."""
    notes: tuple[str, ...] = ()
    """What whoever loads the files must do."""
    fitted_on: FittedRows = UNKNOWN

    @property
    def header(self) -> Record:
        """What a format that a study can import says about the edit."""
        return self.about | {FITTED_ON: self.fitted_on.to_json()}


class Exporter(Protocol):
    """A format that edits can be written in."""

    file: str | None
    """The one file that it writes, or None for a folder."""
    runtimes: tuple[Runtime, ...]
    """The runtimes that people load this format in."""

    def obstacle(self, edit: Edit, source: ModelSource) -> str | None:
        """Why it cannot hold this edit of this model, if it cannot."""

    def requirements(self, edit: Edit, source: ModelSource, chosen: Runtime | None) -> list[Requirement]:
        """What a runtime must read in the files. Their form may depend on the runtime that the user has named."""

    def write(self, folder: Path, request: ExportRequest) -> None:
        """Write the files into an existing folder."""

    def reloaded(self, folder: Path, source: ModelSource) -> Reloaded:
        """The edited model, from the files alone, as their user would load it."""


EXPORTERS: Registry[type[Exporter]] = Registry("export format")


class Export(Spec):
    """A format to write the edit in."""

    shorthand = "format"

    format: Annotated[str, named(EXPORTERS)]
    """The format's name."""
    runtime: Runtime | None = None
    """The runtime that will load it. It is needed only for an edit that some runtime would not read."""

    @property
    def label(self) -> str:
        """Its name within the name of an asset or a job, such as `hf` or `hf_for_llama_cpp`."""
        return f"{self.format}_for_{self.runtime.replace('.', '_')}" if self.runtime else self.format

    @classmethod
    def from_label(cls, label: str) -> Self:
        """The export whose `label` this is."""
        name, _, runtime = label.partition("_for_")
        return cls.model_validate({"format": name, "runtime": runtime.replace("_", ".") or None})


def is_a_learned_map(edit: Edit) -> bool:
    """Whether a step reads the stream along other directions than it writes, and is not the clamp of a feature."""
    plain_steps = [step for step in edit.steps if step.alpha and not isinstance(step, FeatureStep)]
    return any(not np.array_equal(step.read, step.write) for step in plain_steps)


def not_everywhere(edit: Edit) -> str | None:
    """The obstacle for a format that treats every token of every prompt alike."""
    if edit.gate:
        return "it has a gate"
    if any(step.per_position for step in edit.steps):
        return "it has a vector for each position"
    if any(step.scope != "all" for step in edit.steps):
        return "it acts on some tokens only (`steer.scope`)"
    return None


def refuse_unless_held(name: str, edit: Edit, source: ModelSource) -> None:
    """Refuse a format that cannot hold an edit, and name the formats that can."""
    if obstacle := EXPORTERS[name]().obstacle(edit, source):
        able = [other for other, exporter in EXPORTERS.items() if not exporter().obstacle(edit, source)]
        raise BadInput(f"The format {name} cannot hold this edit, since {obstacle}. These can: {', '.join(able)}.")


def _readers(name: str, edit: Edit, source: ModelSource, chosen: Runtime | None) -> tuple[Runtime, ...]:
    """The runtimes that read the form in which a format is written for the chosen runtime."""
    exporter = EXPORTERS[name]()
    model_type = source.config.get("model_type", "")
    requirements = exporter.requirements(edit, source, chosen)
    return tuple(one for one in exporter.runtimes if all(need.is_met_by(one, model_type) for need in requirements))


def runtimes_for(wanted: Export, edit: Edit, source: ModelSource) -> tuple[Runtime, ...]:
    """The runtimes that will read an export.

    It is refused unless they include the one that the user has named, or, with none named, all that load its format.
    """
    name = wanted.format
    exporter = EXPORTERS[name]()
    refuse_unless_held(name, edit, source)
    if wanted.runtime and wanted.runtime not in exporter.runtimes:
        raise BadInput(f"The format {name} is for {' and '.join(exporter.runtimes)}, and not for {wanted.runtime}.")
    expected = (wanted.runtime,) if wanted.runtime else exporter.runtimes
    readers = _readers(name, edit, source, wanted.runtime)
    unable = [runtime for runtime in expected if runtime not in readers]
    if not unable:
        return readers

    model_type = source.config.get("model_type", "")
    requirements = exporter.requirements(edit, source, wanted.runtime)
    unmet = [need.description for need in requirements if not all(need.is_met_by(one, model_type) for one in unable)]
    able = [runtime for runtime in exporter.runtimes if runtime in _readers(name, edit, source, runtime)]
    message = (
        f"As {name}, this edit of a {model_type} model needs {' and '.join(unmet)}, which is not known to work in "
        f"{' or '.join(unable)}. Name the runtime that will load it, with `--runtime` or with `runtime` in the "
        f"study's `export`: {' or '.join(able)}."
    )
    for other, kind in EXPORTERS.items():
        if other == name or kind().obstacle(edit, source):
            continue
        if set(unable) <= set(_readers(other, edit, source, None)):
            message += f" Or use the format {other}, which works in {' and '.join(unable)}."
    raise BadInput(message)


def notes_for(wanted: Export, edit: Edit, source: ModelSource) -> tuple[str, ...]:
    """What whoever loads an export must do, so that its whole edit is read."""
    if "vllm" not in _readers(wanted.format, edit, source, wanted.runtime):
        return ()
    requirements = EXPORTERS[wanted.format]().requirements(edit, source, wanted.runtime)
    return tuple(
        f"Start vLLM with `{need.vllm_option}`, or it leaves out part of the edit and only logs a warning."
        for need in requirements
        if need.vllm_option
    )
