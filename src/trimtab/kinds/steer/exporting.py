"""Write a report's edit in another format, and prove that the files behave as what was evaluated."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from trimtab.core.artifact import Artifact
from trimtab.core.edit import ORIGINAL
from trimtab.core.errors import Problem
from trimtab.core.files import Record
from trimtab.core.hashing import file_digest
from trimtab.evaluate.canary import logprob_tolerance
from trimtab.export import EXPORTERS, Export, ExportRequest, notes_for, runtimes_for
from trimtab.export.native import Steering
from trimtab.export.reloading import logprobs_elsewhere
from trimtab.kinds.steer.selection import EDIT_FILE, Choice
from trimtab.model.model_files import TEMPLATE_FOLDER
from trimtab.model.source import ModelSource, licence_files
from trimtab.evaluate.stored_report import StoredReport as Report
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

_PROMPTS, _TOKENS = 16, 16


def steering_of(report: Report, choice: Choice) -> Steering:
    """The frozen edit with its evidence. It names no path, and no prompt."""
    about, held = report.content["about"], Steering.read(choice.folder / EDIT_FILE)
    model = {"id": about["model"] if about["revision"] else Path(about["model"]).name, "revision": about["revision"]}
    evidence = {
        "study": report.facts["study"],
        "verdict": report.facts["verdict"],
        "edit": f"It {report.content['choice']['chosen']['words']}.",
        "reasons": [
            f"{gate['name']}, {gate['state']}: {gate['reason']}" for gate in report.content["evidence"]["gates"]
        ],
        **report.facts["steer"],
        "model": held.about["model"] | model,
        "data": report.facts["data"],
        "edit_hash": report.edit,
        "report": {"artifact": report.reference.place, "sha256": report.files["report.html"]},
        "trimtab": about["trimtab"],
    }
    return replace(held, about=evidence)


def licences_of(wanted: Export, source: ModelSource) -> dict[str, str]:
    """The hashes of the licences that an export will hold. Only a folder holds any."""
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


# TODO(redesign) @stage(Artifact, version=0, cache=True)
def export_files(
    ctx: StageContext,
    folder: Path,
    model: Model,
    report: Report,
    choice: Choice,
    wanted: Export,
    licences: dict[str, str],
) -> Record:
    """`licences` is here for the key, since the model's fingerprint leaves them out."""
    steering, source = steering_of(report, choice), model.source(ctx)
    runtimes = runtimes_for(wanted, steering.edit, source)
    notes = notes_for(wanted, steering.edit, source)
    about = steering.about | {"runtimes": list(runtimes)}
    EXPORTERS[wanted.format]().write(
        folder, ExportRequest(steering.edit, source, about, steering.signature, runtimes, notes)
    )
    _flatten(folder)
    files = {path.name: file_digest(path) for path in sorted(folder.iterdir())}
    return {"kind": wanted.format, "runtimes": list(runtimes), "notes": list(notes), "files": files}


# TODO(redesign) @stage(Artifact, version=0)
def export(
    ctx: StageContext, folder: Path, model: Model, choice: Choice, select: SelectSplit, files: Artifact, sign: int
) -> Record:
    """On the edited model's own replies to some select prompts, where the edit matters most."""
    from trimtab.backends.exact.gates import closed
    from trimtab.backends.exact.generation import generate
    from trimtab.backends.exact.scoring import logprobs

    engine, name = model.engine(ctx), files.facts["kind"]
    prompts = [
        engine.encoder.encode(case.prompt) for case in select.cases(sign, _PROMPTS * (16 if choice.edit.gate else 1))
    ]
    (shut,) = closed(engine, prompts, [choice.edit])
    prompts = [prompts[i] for side in (~shut, shut) for i in np.flatnonzero(side)[:_PROMPTS]]
    replies = generate(engine, prompts, [choice.edit], _TOKENS)[0]
    sequences = [prompt.answered(reply.tokens) for prompt, reply in zip(prompts, replies, strict=True)]
    original, evaluated = logprobs(engine, sequences, [ORIGINAL, choice.edit])
    del engine
    ctx.unload()
    reloaded = logprobs_elsewhere(name, files.folder, model.source(ctx), sequences)
    gap, moved = (float(np.abs(reloaded - other).mean()) for other in (evaluated, original))
    if not (gap <= (tolerance := logprob_tolerance(model)) and (gap < moved or shut.all())):
        raise Problem(
            f"The {name} export does not behave as evaluated, so it was not made. Its log-probabilities differ "
            f"by {gap:.2g} per token from the edit's, where {tolerance:g} is allowed, and by {moved:.2g} from the "
            "original model's."
        )
    return files.facts | {"gap": gap, "tolerance": tolerance, "moved": moved, "tokens": len(reloaded)}
