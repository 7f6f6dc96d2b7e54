"""Write a report's edit in another format, and check that the files behave as the edit that was evaluated."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from pydantic import Field

from trimtab.core.artifact import Artifact
from trimtab.core.edit import EDIT_FILE, ORIGINAL, Edit
from trimtab.core.errors import Problem
from trimtab.core.example import Prompt
from trimtab.core.hashing import file_digest
from trimtab.core.result import Result
from trimtab.evaluate.canary import logprob_tolerance
from trimtab.evaluate.stored_report import PAGE, StoredReport
from trimtab.export import EXPORTERS, Export, ExportRequest, notes_for, runtimes_for
from trimtab.export.native import Steering
from trimtab.export.reloading import logprobs_elsewhere
from trimtab.model.locating import licence_files
from trimtab.model.model_files import TEMPLATE_FOLDER
from trimtab.model.source import ModelSource
from trimtab.model.tokens import Tokens
from trimtab.stages.fitted_rows import fitted_rows_of_report
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

if TYPE_CHECKING:
    from trimtab.backends.exact.engine import Engine

_PROMPTS = 16
_REPLY_TOKENS = 16
_PROMPTS_TRIED_ON_A_GATE = 256


class EditDescription(Protocol):
    @property
    def edit(self) -> str:
        """The edit's hash."""

    @property
    def words(self) -> str:
        """What the edit does, as the end of a sentence that begins "The edit"."""


class FrozenEdit(Protocol):
    """An artifact that holds a section's edit, in the file EDIT_FILE."""

    @property
    def folder(self) -> Path: ...
    @property
    def edit(self) -> Edit: ...
    @property
    def chosen(self) -> EditDescription | None: ...


class ExportedFiles(Result):
    format: str = Field(alias="kind")
    runtimes: list[str] = Field(default_factory=list)
    """The programs that read the export as it was evaluated."""
    notes: list[str] = Field(default_factory=list)
    files: dict[str, str]
    """SHA-256 by file name."""


class CheckedExport(ExportedFiles):
    """An export, with its distance from the evaluated edit. Distances are mean absolute log-probabilities per token."""

    gap: float
    """From the evaluated edit."""
    tolerance: float
    moved: float
    """From the original model."""
    tokens: int


def steering_of(report: StoredReport, choice: FrozenEdit, section: str = "steer") -> Steering:
    """The frozen edit with its evidence. The evidence names no path and no prompt, so it is safe to share."""
    assert choice.chosen
    about = report.content["about"]
    stored = Steering.read(choice.folder / EDIT_FILE)
    is_from_the_hub = bool(about["revision"])
    model_name = about["model"] if is_from_the_hub else Path(about["model"]).name
    location = {"id": model_name, "revision": about["revision"]}
    if adapter := about.get("adapter"):
        location["adapter"] = Path(adapter).name if Path(adapter).is_absolute() else adapter
    evidence = {
        "study": report.result.study,
        "verdict": report.result.outcome,
        "edit": f"It {choice.chosen.words}.",
        "reasons": [f"{one.name}, {one.state}: {one.reason}" for one in report.sections[section].criteria],
        **report.result.headlines[section],
        "model": stored.about["model"] | location,
        "data": report.result.data.to_json(),
        "edit_hash": choice.chosen.edit,
        "report": {"artifact": report.reference.place, "sha256": report.files[PAGE]},
        "trimtab": about["trimtab"],
    }
    if healing := report.sections.get("heal"):
        evidence["model"]["adapter"] = report.result.headlines["heal"]["adapter"]
        evidence["healing"] = [f"{one.name}, {one.state}: {one.reason}" for one in healing.criteria]
    return replace(stored, about=evidence)


def licences_of(wanted: Export, source: ModelSource) -> dict[str, str]:
    """The hashes of the licences that an export will hold. An export that is a single file holds none."""
    if EXPORTERS[wanted.format].file:
        return {}
    return {path.name: file_digest(path) for path in licence_files(source)}


def _flatten(folder: Path) -> None:
    """An artifact has no subfolders, so named chat templates are stored with their folder's name as a prefix."""
    templates = folder / TEMPLATE_FOLDER
    if templates.is_dir():
        for path in list(templates.iterdir()):
            path.rename(folder / f"{TEMPLATE_FOLDER}.{path.name}")
        templates.rmdir()


def exported_path(stored_name: str) -> Path:
    """Where a file of `export_files` belongs within the user's folder."""
    prefix, _, rest = stored_name.partition(".")
    return Path(prefix, rest) if prefix == TEMPLATE_FOLDER else Path(stored_name)


@stage(role="report", cache=True)
def export_files(
    ctx: StageContext,
    folder: Path,
    model: Model,
    report: StoredReport,
    choice: FrozenEdit,
    wanted: Export,
    licences: dict[str, str],
    section: str,
) -> ExportedFiles:
    """Write the edit in the wanted format. `licences` is only for the cache's key: the model's hash leaves them out."""
    steering = steering_of(report, choice, section)
    source = model.source(ctx)
    runtimes = runtimes_for(wanted, steering.edit, source)
    notes = notes_for(wanted, steering.edit, source)
    about = steering.about | {"runtimes": list(runtimes)}
    exporter = EXPORTERS[wanted.format]()
    fitted_on = fitted_rows_of_report(ctx.store.storage, report.record)
    exporter.write(folder, ExportRequest(steering.edit, source, about, steering.signature, runtimes, notes, fitted_on))
    _flatten(folder)
    files = {path.name: file_digest(path) for path in sorted(folder.iterdir())}
    return ExportedFiles(format=wanted.format, runtimes=list(runtimes), notes=list(notes), files=files)


class _Expected(NamedTuple):
    """Some replies of the edited model, with the log-probabilities that an export is compared with."""

    sequences: list[Tokens]
    original: np.ndarray
    edited: np.ndarray
    edit_acts: bool
    """False if the edit's gate fires on none of the prompts."""


def _prompts(select: SelectSplit, sign: int | None, limit: int) -> list[Prompt]:
    """An edit with no sign acts on the words of a text, so it gets whole texts, and not only their openings."""
    if sign is None:
        return [Prompt(example.reply, chat=False) for example in select.examples[:limit]]
    return [case.prompt for case in select.cases(sign, limit)]


def _expected(engine: "Engine", edit: Edit, select: SelectSplit, sign: int | None) -> _Expected:
    """An edit with a gate is tried both on prompts that the gate fires on, and on prompts that it leaves alone."""
    from trimtab.backends.exact.gates import closed
    from trimtab.backends.exact.generation import generate
    from trimtab.backends.exact.scoring import logprobs

    limit = _PROMPTS_TRIED_ON_A_GATE if edit.gate else _PROMPTS
    candidates = [engine.encoder.encode(prompt) for prompt in _prompts(select, sign, limit)]
    (is_left_alone,) = closed(engine, candidates, [edit])
    acted_on = np.flatnonzero(~is_left_alone)[:_PROMPTS]
    left_alone = np.flatnonzero(is_left_alone)[:_PROMPTS]
    prompts = [candidates[index] for index in (*acted_on, *left_alone)]
    (replies,) = generate(engine, prompts, [edit], _REPLY_TOKENS)
    sequences = [prompt.answered(reply.tokens) for prompt, reply in zip(prompts, replies, strict=True)]
    original, edited = logprobs(engine, sequences, [ORIGINAL, edit])
    return _Expected(sequences, original, edited, edit_acts=len(acted_on) > 0)


@stage(role="report", name="export")
def checked_export(
    ctx: StageContext,
    folder: Path,
    model: Model,
    choice: FrozenEdit,
    select: SelectSplit,
    files: Artifact[ExportedFiles],
    sign: int | None,
) -> CheckedExport:
    """Load the exported files in a fresh process, and refuse them unless they behave as the evaluated edit does.

    They are compared on the edited model's own replies to some select prompts, since the edit matters most there.
    """
    expected = _expected(model.engine(ctx), choice.edit, select, sign)
    ctx.unload()  # The other process needs the memory for its own copy of the weights.
    reloaded = logprobs_elsewhere(files.result.format, files.folder, model.source(ctx), expected.sequences)
    gap = float(np.abs(reloaded - expected.edited).mean())
    moved = float(np.abs(reloaded - expected.original).mean())
    tolerance = logprob_tolerance(model)
    is_nearer_to_the_edit = gap < moved or not expected.edit_acts
    if not (gap <= tolerance and is_nearer_to_the_edit):
        raise Problem(
            f"The {files.result.format} export does not behave as evaluated, so it was not made. Its log-probabilities "
            f"differ by {gap:.2g} per token from the edit's, where {tolerance:g} is allowed, and by {moved:.2g} from "
            "the original model's."
        )
    return CheckedExport(**files.result.to_json(), gap=gap, tolerance=tolerance, moved=moved, tokens=len(reloaded))
