"""The code location: every study that has been run, lies in ./studies or is bundled."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import dagster as dg

from trimtab.assets import metadata
from trimtab.assets.exporting import EXPORT, export_asset
from trimtab.assets.factory import RESOURCE_KEY, RUN, study_definitions
from trimtab.assets.nightly import nightly_definitions
from trimtab.assets.reporting import graph_of
from trimtab.core.errors import BadInput
from trimtab.core.hashing import digest
from trimtab.pipelines.automation import automation
from trimtab.pipelines.cluster import executor
from trimtab.resources.home import Home
from trimtab.resources.naming import is_there
from trimtab.resources.run_resources import trimtab_resource
from trimtab.study.loading import StudyFile, bundled_studies, load_study


def _broken(reference: str, error: BadInput) -> dg.Definitions:
    """A study that cannot be read shows its error, and leaves the others usable."""
    shown = {"file": metadata.text(reference), **metadata.problem(str(error), error.exit_code)}
    key = ["unreadable", f"study_{digest(reference)[:8]}"]
    about = "This study file could not be read. Its metadata says why."
    return dg.Definitions(
        assets=[dg.AssetSpec(key, group_name="unreadable_studies", description=about, metadata=shown)]
    )


def _has_nights(file: StudyFile) -> bool:
    return bool(graph_of(file.study).frozen)


def _study(home: Home, file: StudyFile) -> dg.Definitions:
    exports = [export_asset(file.name, name) for name in dict.fromkeys(file.study.export)]
    return study_definitions(file, home.settings.celery.shards if home.settings.celery else 0, exports, executor(home))


def _bound(home: Home, *parts: dg.Definitions, resources: Any = trimtab_resource) -> dg.Definitions:
    return dg.Definitions.merge(dg.Definitions(resources={RESOURCE_KEY: resources}, executor=executor(home)), *parts)


def job_of(kind: str, study: str, reference: str, home: Home | None = None, **bound: Any) -> dg.JobDefinition:
    """One job of one study, as the code location has it."""
    home = home or Home.from_environment()
    if kind == RUN:
        own = _study(home, replace(load_study(reference), name=study))
    elif kind.startswith(EXPORT):
        asset = export_asset(study, kind.removeprefix(f"{EXPORT}_"), reference)
        own = dg.Definitions(assets=[asset], jobs=[dg.define_asset_job(f"{kind}_{study}", [asset])])
    else:
        own = nightly_definitions(study, reference)
    return _bound(home, own, **bound).resolve_job_def(f"{kind}_{study}")


def build_definitions(home: Home, folder: Path) -> dg.Definitions:
    registered = home.studies()
    known = {name: found for name, found in registered.items() if is_there(found)}
    lying_here = [str(path.resolve()) for pattern in ("*.yaml", "*.yml") for path in sorted(folder.glob(pattern))]
    files: dict[str, StudyFile] = {}
    parts = []
    for reference in dict.fromkeys([*known.values(), *lying_here, *bundled_studies()]):
        try:
            file = load_study(reference)
            graph_of(file.study)  # A study whose graph cannot be built is shown as unreadable too.
            file = home.register(file)
            files[file.name] = file
        except BadInput as error:
            parts.append(_broken(reference, error))
    readable = {name: file.reference for name, file in files.items()}
    # An approved edit keeps its nights whatever became of its file, so that they fail aloud.
    watched = {name: found for name, found in registered.items() if home.history(name).was_promoted}
    studies = watched | {name: found for name, found in known.items() if found not in readable.values()} | readable
    parts += [_study(home, file) for file in files.values()]
    parts += [
        nightly_definitions(name, found, follows_report=name in files)
        for name, found in studies.items()
        if name in watched or name not in files or _has_nights(files[name])
    ]
    jobs: list[Any] = [job for part in parts for job in part.jobs or ()]
    return _bound(home, *parts, automation(home, studies, jobs))


def embedded(*studies: str | Path) -> dg.Definitions:
    """These studies' assets, checks, jobs, schedules and sensors, to merge into a Dagster project of your own."""
    home = Home.from_environment()
    files = [home.register(load_study(study)) for study in studies]
    parts = [_study(home, file) for file in files]
    parts += [nightly_definitions(file.name, file.reference) for file in files if _has_nights(file)]
    jobs: list[Any] = [job for part in parts for job in part.jobs or ()]
    watching = automation(home, {file.name: file.reference for file in files}, jobs)
    return dg.Definitions.merge(dg.Definitions(resources={RESOURCE_KEY: trimtab_resource}), *parts, watching)


@dg.definitions
def defs() -> dg.Definitions:
    return build_definitions(Home.from_environment(), Path("studies"))
