"""Check a study without its model's weights, and write a first study for a data file."""

import json
from pathlib import Path

from trimtab.assets.data import data_summary
from trimtab.assets.graph import Run, needing_weights
from trimtab.core.errors import BadInput
from trimtab.core.files import Record, write_whole
from trimtab.data.examples import examples_of, take
from trimtab.data.shards import plain_stem
from trimtab.data.splitting import SPLITS
from trimtab.model.source import NotFetched
from trimtab.resources.home import Home
from trimtab.resources.run_resources import RunResources
from trimtab.stages.plan import reading_for
from trimtab.stages.weightless import NeedsWeights, WeightlessContext
from trimtab.study import drafting
from trimtab.study.loading import load_study
from trimtab.study.preview import preview
from trimtab.study.reference import json_schema

_SAMPLE = 200


def _preview(run: Run) -> Record:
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
    source = run.ctx.locate(study.model)
    return preview(study, source, sample, counts, reading_for(study.read, rows.facts) if rows else study.read)


def check_study(study: str | Path, home: Home | None = None) -> Record:
    """Refuse all that a run would refuse without weights, and otherwise say what the run will do.

    A model that cannot be fetched is no fault of the study. The rules that need it are passed over, and the result's
    `model_problem` says why.
    """
    home, file = home or Home.from_environment(), load_study(study)
    resources = RunResources.at(home)
    resources.ctx = WeightlessContext(resources.ctx.store, origin=resources.ctx.origin)
    without, problems = needing_weights(file.study), list[Exception]()
    try:
        resources.ctx.locate(file.study.model)
    except NotFetched as error:
        without.add("model")
        problems.append(error)
    run = Run(home.named(file), resources, without)
    problems += run.check_without_weights(excused=(NotFetched, NeedsWeights))
    contrast, prompts = run.verified("contrast_set"), run.verified("prompt_set")
    found = {
        "study": run.file.name,
        "data": data_summary(contrast, prompts) if contrast or prompts else None,
        "sections": file.study.sections,
        "roles": run.roles,
        "groups": (judged := prompts or contrast) and judged.facts["groups"],
    }
    found |= {"example": None, "estimate": None} if "model" in without else _preview(run)
    return found | ({"model_problem": str(problems[0])} if problems else {})


def init(data: Path, to: Path | None, model: str | None, home: Home, **reading: str | None) -> Path:
    data, model = data.expanduser().absolute(), model or drafting.DEFAULT_MODEL
    to = to.expanduser().absolute() if to else Path(f"{plain_stem(data)}.yaml").absolute()
    write_whole(schema := home.root / "study.schema.json", json.dumps(json_schema(), indent=1).encode())
    text = drafting.draft(data, to, str(Path(model).resolve()) if Path(model).is_dir() else model, schema, **reading)
    try:
        with to.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise BadInput(f"{to} could not be written ({error.strerror}). Give --to a new path.") from error
    return to
