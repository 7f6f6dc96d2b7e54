"""`trimtab run STUDY --model M`: run one study on other models, and compare the results."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimtab.assets.comparing import Failed, publish_comparison
from trimtab.assets.outline import with_settings
from trimtab.core.errors import BadInput, Problem
from trimtab.core.files import Record
from trimtab.core.progress import Listener
from trimtab.core.system_errors import explained
from trimtab.model.spec import ModelLocation
from trimtab.pipelines.other_models import location_of, refuse_another_model, study_on, written
from trimtab.pipelines.running import Warn, run_study
from trimtab.report.writing import Report
from trimtab.resources.home import Home
from trimtab.resources.run_resources import RunResources
from trimtab.study.loading import StudyFile
from trimtab.study.overrides import as_overrides

RunOn = Callable[[str, Listener | None], Record]
"""Gives the result on one model, as `trimtab run --json` prints it."""


def _watching(watcher: Listener | None, model: str) -> Listener | None:
    """Progress that says which model is being worked on."""
    name = Path(model).name.replace(":", " ")
    return watcher and (lambda doing, finished, total: watcher(f"{name}, {doing}", finished, total))


@dataclass(frozen=True)
class Comparing:
    """Gets a study's result on each of several models, and compares them."""

    home: Home
    study: str
    original: Report | None = None
    """If the results are retests, the result that they start from."""

    def published(self, outcomes: Sequence[Report | Failed]) -> Record:
        first = [self.original] if self.original else []
        with explained(self.home.root), RunResources.open(self.home, f"comparison-{uuid.uuid4()}") as resources:
            return publish_comparison(resources, self.study, [*first, *outcomes], is_of_retests=bool(first))

    def over(self, models: Sequence[str | Path], run_on: RunOn, watcher: Listener | None) -> Record:
        """A model that fails gets an `error` in place of its result, and stops no other."""
        runs, outcomes = [], list[Report | Failed]()
        for model in dict.fromkeys(ModelLocation(id=str(model)).id for model in models):
            try:
                result = run_on(model, _watching(watcher, model))
            except Exception as error:
                problem = error if isinstance(error, Problem) else Problem(f"{type(error).__name__}: {error}")
                runs.append({"model": model, "error": str(problem), "exit_code": problem.exit_code})
                outcomes.append(Failed(model, str(problem)))
                continue
            report = self.home.store.find(Report, f"report/{Path(result['report']).parent.name}")
            assert report
            runs.append({"model": model, **result})
            outcomes.append(report)
        if all(isinstance(outcome, Failed) for outcome in outcomes):
            return {"runs": runs, "comparison": None}
        try:
            return {"runs": runs, "comparison": self.published(outcomes)}
        except Problem as problem:
            return {"runs": runs, "comparison": None, "error": f"The comparison could not be made. {problem}"}


def _study_like(home: Home, file: StudyFile, model: str) -> Path:
    """The file of the study on this model. On the study's own model, that is its own file."""
    location = location_of(model, file.study.model)
    if location == file.study.model.part(ModelLocation):
        return file.path
    return written(study_on(home, location, file.name, "on", {"like": file.name}))


def run_on_models(
    study: str | Path,
    models: Sequence[str | Path],
    home: Home | None = None,
    watcher: Listener | None = None,
    *,
    set: Mapping[str, Any] | Sequence[str] = (),
    warn: Warn | None = None,
) -> Record:
    """Run a study on each of several models, and give the results as `runs` with their `comparison`.

    Each model gets a study of its own, whose name is the `study` of its result, so each can be promoted.
    """
    home = home or Home.from_environment()
    overrides = as_overrides(set)
    refuse_another_model(overrides)
    with explained(home.root):
        file = home.names.load(study)
        if file.study.like or file.study.retest:
            remedy = f"run {file.study.like}" if file.study.like else "use `trimtab retest`"
            raise BadInput(f"{file.path.name} is itself another study on one model. For several models, {remedy}.")
        with_settings(file, overrides)
        file = home.register(file)

    def run_on(model: str, watching: Listener | None) -> Record:
        with explained(home.root):
            path = _study_like(home, file, model)
        return run_study(path, home, watching, set=overrides, warn=warn)

    return Comparing(home, file.name).over(models, run_on, watcher)
