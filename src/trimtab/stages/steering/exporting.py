"""Write a report's edit in another format, and prove that the files behave as what was evaluated."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from trimtab.core.artifact import Artifact
from trimtab.core.edit import ORIGINAL
from trimtab.core.errors import Problem
from trimtab.core.hashing import file_digest
from trimtab.export import EXPORTERS, Shipment, refuse_unless_held
from trimtab.export.native import Steering
from trimtab.export.reloading import logprobs_elsewhere
from trimtab.stages.bench import Bench, Facts, stage
from trimtab.stages.model import Model
from trimtab.stages.nightly import logprob_tolerance
from trimtab.stages.report.writing import Report
from trimtab.stages.sets import SelectSplit
from trimtab.stages.steering.selection import EDIT_FILE, Choice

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


@stage(Artifact, version=1, cache=True)
def export_files(bench: Bench, folder: Path, model: Model, report: Report, choice: Choice, name: str) -> Facts:
    steering, source = steering_of(report, choice), model.source(bench)
    refuse_unless_held(name, steering.edit, source)
    EXPORTERS[name]().write(folder, Shipment(steering.edit, source, steering.about, steering.signature))
    return {"kind": name, "files": {path.name: file_digest(path) for path in sorted(folder.iterdir())}}


@stage(Artifact, version=1)
def export(
    bench: Bench, folder: Path, model: Model, choice: Choice, select: SelectSplit, files: Artifact, sign: int
) -> Facts:
    """On the edited model's own replies to some select prompts, where the edit matters most."""
    from trimtab.engine.gates import closed
    from trimtab.engine.generation import generate
    from trimtab.engine.scoring import logprobs

    engine, name = model.engine(bench), files.facts["kind"]
    prompts = [
        engine.encoder.encode(case.prompt) for case in select.cases(sign, _PROMPTS * (16 if choice.edit.gate else 1))
    ]
    (shut,) = closed(engine, prompts, [choice.edit])
    prompts = [prompts[i] for side in (~shut, shut) for i in np.flatnonzero(side)[:_PROMPTS]]
    replies = generate(engine, prompts, [choice.edit], _TOKENS)[0]
    sequences = [prompt.answered(reply.tokens) for prompt, reply in zip(prompts, replies, strict=True)]
    original, evaluated = logprobs(engine, sequences, [ORIGINAL, choice.edit])
    del engine
    bench.unload()
    reloaded = logprobs_elsewhere(name, files.folder, model.source(bench), sequences)
    gap, moved = (float(np.abs(reloaded - other).mean()) for other in (evaluated, original))
    if not (gap <= (tolerance := logprob_tolerance(model)) and (gap < moved or shut.all())):
        raise Problem(
            f"The {name} export does not behave as evaluated, so it was not made. Its log-probabilities differ "
            f"by {gap:.2g} per token from the edit's, where {tolerance:g} is allowed, and by {moved:.2g} from the "
            "original model's."
        )
    return files.facts | {"gap": gap, "tolerance": tolerance, "moved": moved, "tokens": len(reloaded)}
