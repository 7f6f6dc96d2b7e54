"""The code location: every study that has been run, lies in ./studies or is bundled.

Loading definitions only reads the home. A study is registered there when it is first run.
"""

from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import Any

import dagster as dg

from trimtab.assets import metadata
from trimtab.assets.factory import RESOURCE_KEY
from trimtab.assets.nightly import nightly_definitions
from trimtab.assets.reporting import graph_of
from trimtab.core.errors import Problem
from trimtab.core.location import home_folder
from trimtab.display.control_characters import inert
from trimtab.pipelines.automation import automation
from trimtab.pipelines.jobs import bound, whole_study
from trimtab.pipelines.new_checkpoints import checkpoint_definitions
from trimtab.resources.home import Home
from trimtab.resources.naming import is_there
from trimtab.resources.trimtab_resource import trimtab_resource
from trimtab.study.loading import StudyFile, bundled_studies


def _unreadable(errors: dict[str, Problem]) -> dg.Definitions:
    """An asset for each study that cannot be read, which shows its error. The other studies stay usable.

    Each is named after its file. A second file of one name gets "(2)" after it, and the metadata has the whole path.
    """
    about = "This study file could not be read. Its metadata says why, under `problem`."
    assets: dict[str, dg.AssetSpec] = {}
    for reference, error in errors.items():
        # Dagster's UI cannot open an asset that has an ordinary percent sign in its name.
        file_name = inert(Path(reference).name).replace("%", "\N{FULLWIDTH PERCENT SIGN}")
        candidates = chain([file_name], (f"{file_name} ({number})" for number in count(2)))
        name = next(candidate for candidate in candidates if candidate not in assets)
        shown = {"file": metadata.text(inert(reference)), **metadata.problem(inert(str(error)), error.exit_code)}
        key = ["unreadable", name]
        assets[name] = dg.AssetSpec(key, group_name="unreadable_studies", description=about, metadata=shown)
    return dg.Definitions(assets=list(assets.values()))


def _has_nights(file: StudyFile) -> bool:
    return any(section.frozen for section in graph_of(file.study).sections.values())


def _add(home: Home, files: dict[str, StudyFile], file: StudyFile) -> None:
    """Add a file under the name that it would get if the files were run in the order in which they are added."""
    if all(file.reference != other.reference for other in files.values()):
        name = home.names.choose(file, promised=files)
        files[name] = replace(file, name=name)


def _jobs_in(parts: list[dg.Definitions]) -> list[Any]:
    return [job for part in parts for job in part.jobs or ()]


def build_definitions(home: Home, folder: Path) -> dg.Definitions:
    """The definitions of every study that has been run in a home, lies in a folder, or is bundled."""
    registered = home.studies()
    present = {name: reference for name, reference in registered.items() if is_there(reference)}
    in_folder = [str(path.resolve()) for pattern in ("*.yaml", "*.yml") for path in sorted(folder.glob(pattern))]
    files: dict[str, StudyFile] = {}
    errors: dict[str, Problem] = {}
    for reference in dict.fromkeys([*present.values(), *in_folder, *bundled_studies()]):
        try:
            file = home.names.load(reference)
            graph_of(file.study)  # A study whose graph cannot be built is shown as unreadable too.
            _add(home, files, file)
        except Problem as error:
            errors[reference] = error
    parts = [_unreadable(errors), *(whole_study(home, file) for file in files.values())]

    readable = {name: file.reference for name, file in files.items()}
    unreadable = {name: reference for name, reference in present.items() if reference not in readable.values()}
    # An approved edit keeps its nightly runs whatever became of its file, so that they fail where people see it.
    approved = {name: reference for name, reference in registered.items() if home.history(name).was_promoted}
    studies = approved | unreadable | readable
    for name, reference in studies.items():
        if name in approved or name not in files or _has_nights(files[name]):
            parts.append(nightly_definitions(name, reference, follows_report=name in files))
    return bound(home, *parts, automation(home, studies, _jobs_in(parts)), checkpoint_definitions(home))


def embedded(*studies: str | Path) -> dg.Definitions:
    """These studies' assets, checks, jobs, schedules and sensors, to merge into a Dagster project of your own."""
    home = Home(home_folder())
    files: dict[str, StudyFile] = {}
    for study in studies:
        _add(home, files, home.names.load(study))
    parts = [whole_study(home, file) for file in files.values()]
    parts += [nightly_definitions(name, file.reference) for name, file in files.items() if _has_nights(file)]
    watching = automation(home, {name: file.reference for name, file in files.items()}, _jobs_in(parts))
    return dg.Definitions.merge(
        dg.Definitions(resources={RESOURCE_KEY: trimtab_resource()}), *parts, watching, checkpoint_definitions(home)
    )


@dg.definitions
def defs() -> dg.Definitions:
    """What `trimtab ui` and `workspace.yaml` load."""
    return build_definitions(Home(home_folder()), Path("studies"))
