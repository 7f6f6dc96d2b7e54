"""Check a study without its model's weights, and write a first study for a data file."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trimtab.assets.outline import with_settings
from trimtab.assets.prospects import Prospects, shortfalls
from trimtab.assets.reporting import graph_of
from trimtab.assets.study_run import StudyRun
from trimtab.core.errors import BadInput
from trimtab.core.files import Record, write_whole
from trimtab.data.examples import examples_of, take
from trimtab.data.shards import plain_stem
from trimtab.data.spec import Shares
from trimtab.graph.runner import Unavailable
from trimtab.graph.shared import JUDGED_SPLITS
from trimtab.model.locating import NotFetched
from trimtab.resources.home import Home
from trimtab.resources.run_resources import RunResources
from trimtab.stages.defaults import reading_for
from trimtab.stages.sets import RowSet
from trimtab.stages.weightless import NeedsWeights
from trimtab.study import drafting
from trimtab.study.overrides import as_overrides
from trimtab.study.preview import preview
from trimtab.study.reference import json_schema
from trimtab.study.thinking import with_replies_that_fit

_SAMPLE = 200


def _counts(run: StudyRun) -> dict[str, int]:
    """The number of examples in each split, and the number of rows in each of the study's data sets."""
    contrast, prompts = run.data_sets
    written = run.study.written_contrast
    if rows := contrast or prompts:
        examples_per_row = rows.rows.height / sum(rows.result.rows.values())
        counts = rows.result.rows | {"train": round(rows.result.rows["train"] * examples_per_row)}
    else:
        counts = dict(written.examples if written else {})
    if prompts:
        counts |= {split: prompts.result.rows[split] for split in JUDGED_SPLITS}
    for asset in run.graph.assets.values():
        if issubclass(asset.gives, RowSet) and (other := run.available(asset)):
            counts[asset.name] = other.rows.height
    return counts


def _preview(run: StudyRun) -> Record:
    contrast, prompts = run.data_sets
    rows, reading = contrast or prompts, run.study.read
    sample = []
    if rows:
        sample = examples_of(take(rows.rows.head(_SAMPLE), None, balance=False))
        reading = reading_for(reading, rows.result)
    return preview(run.study, run.graph, run.ctx.locate(run.study.model), sample, _counts(run), reading)


def _warnings(run: StudyRun) -> list[str]:
    sentences = []
    for section in run.graph.sections.values():
        for warning in section.warnings:
            with suppress(Unavailable, NotFetched, NeedsWeights):
                sentences += run.early_value(warning)
    return sentences


def _roles(run: StudyRun) -> dict[str, dict[str, str]]:
    """By the study's key for each data set, the column that each role was read from."""
    shared = run.graph.shared
    data_key = shared.contrast_set.reads[0] if shared.contrast_set and shared.contrast_set.reads else "data"
    return {key: dict(rows.roles) for key, rows in zip((data_key, "prompts"), run.data_sets, strict=True) if rows}


def check_study(study: str | Path, home: Home | None = None, *, set: Mapping[str, Any] | Sequence[str] = ()) -> Record:
    """Refuse all that a run would refuse without weights, and otherwise say what the run will do.

    A model that cannot be fetched is no fault of the study. The rules that need it are passed over, and the result's
    `model_problem` says why. `set` replaces settings of the study's file, as it does for a run.
    """
    home = home or Home.from_environment()
    file = with_settings(home.named(home.names.load(study)), as_overrides(set))
    resources = RunResources.without_weights(home)
    problems: list[Exception] = []
    try:
        resources.ctx.locate(file.study.model)
        file = with_replies_that_fit(file)
    except NotFetched as error:
        problems.append(error)
    has_model = not problems
    graph = graph_of(file.study)
    without = [asset for asset in graph.assets.values() if asset.loads_weights or (asset.gpu and not has_model)]
    run = StudyRun(file, graph, resources, without=without)
    problems += run.check_without_weights(excused=(NotFetched, NeedsWeights))

    contrast, prompts = run.data_sets
    judged = prompts or contrast
    prospects = Prospects(run)
    needs = prospects.needs()
    too_few = shortfalls(needs)
    found = {
        "study": file.name,
        "data": run.data_summary and run.data_summary.to_json(),
        "sections": [key for key in file.study.sections if key in {kind.key for kind in graph.sections}],
        "roles": _roles(run),
        "groups": judged and judged.result.groups,
        "groups_needed": [need.to_json() for need in needs],
        "best_verdict": "inconclusive" if too_few else "supported",
        "suggested_shares": prospects.shares and prospects.shares.model_dump(),
        "warnings": [*too_few, *_warnings(run)],
        "near_copies": sum(rows.result.near_copies or 0 for rows in (contrast, prompts) if rows),
    }
    found |= _preview(run) if has_model and not file.study.recording else {"example": None, "estimate": None}
    return found | {"model_problem": str(problems[0])} if problems else found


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


def check_draft(path: Path, home: Home) -> Record:
    """Check a study that `init` has written, and give it other shares if only those hold out enough groups."""
    found = check_study(path, home)
    if not found["suggested_shares"]:
        return found | {"shares": None}
    shares = Shares(**found["suggested_shares"])
    write_whole(path, drafting.with_shares(path.read_text(encoding="utf-8"), shares).encode())
    return check_study(path, home) | {"shares": shares.model_dump()}
