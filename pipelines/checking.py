"""Check a study without its model's weights, and write a first study for a data file."""

import json
from pathlib import Path

from trimtab.assets.data import data_summary
from trimtab.assets.graph import Run, parameters, steps_of
from trimtab.core.errors import BadInput
from trimtab.core.files import Record, write_whole
from trimtab.data.examples import examples_of, take
from trimtab.data.splitting import SPLITS
from trimtab.engine.source import locate
from trimtab.resources.home import Home
from trimtab.resources.workshop import Workshop
from trimtab.stages.plan import reading_for
from trimtab.stages.preview import preview
from trimtab.study import drafting
from trimtab.study.loading import load_study
from trimtab.study.reference import json_schema
from trimtab.study.schema import Study

_SAMPLE = 200


def _needing_a_model(study: Study) -> set[str]:
    steps, found = steps_of(study), {"model", "persona_kit"}
    return found | {name for name, one in steps.items() if "persona_contrast" in parameters(one.make)}


def _preview(run: Run) -> Record:
    """A model that cannot be fetched is no fault of the study's data."""
    study, rows = run.study, run.verified("contrast_set") or run.verified("prompt_set")
    if rows:
        sample = examples_of(take(rows.rows.head(_SAMPLE), None, balance=False))
        per_row, counts = rows.rows.height / sum(rows.facts["rows"].values()), rows.facts["rows"]
        counts = counts | {"train": round(counts["train"] * per_row)}
        counts |= (
            {split: prompts.facts["rows"][split] for split in SPLITS[1:]}
            if (prompts := run.verified("prompt_set"))
            else {}
        )
    else:
        sample, count = [], study.persona.count if study.persona else 0
        counts = {"train": 2 * count, "select": count // 5, "heldout": count // 5}
    counts["ordinary"] = ordinary.rows.height if (ordinary := run.verified("ordinary_set")) else 0
    try:
        source = locate(study.model, weights=False)
    except BadInput as error:
        return {"example": None, "estimate": None, "model_problem": str(error)}
    return preview(study, source, sample, counts, reading_for(study.read, rows.facts) if rows else study.read)


def check_study(study: str | Path, home: Home | None = None) -> Record:
    """Read a study and its data, and hold them to every contract that needs no weights."""
    home, file = home or Home.from_environment(), load_study(study)
    run = Run(home.named(file), Workshop.at(home), without=_needing_a_model(file.study))
    for name, one in run.steps.items():
        if one.source:
            run.verified(name)
    contrast, prompts = run.verified("contrast_set"), run.verified("prompt_set")
    found = {
        "study": run.file.name,
        "data": data_summary(contrast, prompts) if contrast or prompts else None,
        "sections": file.study.sections,
        "roles": run.roles,
        "groups": (judged := prompts or contrast) and judged.facts["groups"],
    }
    return found | _preview(run)


def init(data: Path, to: Path | None, model: str | None, home: Home, **reading: str | None) -> Path:
    data, model = data.expanduser().absolute(), model or drafting.DEFAULT_MODEL
    to = to.expanduser().absolute() if to else Path(data.name).with_suffix(".yaml").absolute()
    write_whole(schema := home.root / "study.schema.json", json.dumps(json_schema(), indent=1).encode())
    text = drafting.draft(data, to, str(Path(model).resolve()) if Path(model).is_dir() else model, schema, **reading)
    try:
        with to.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise BadInput(f"{to} could not be written ({error.strerror}). Give --to a new path.") from error
    return to
