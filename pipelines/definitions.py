"""The code location: every study that has been run, lies in ./studies or is bundled."""

from pathlib import Path

import dagster as dg

from trimtab.assets import metadata
from trimtab.assets.factory import WORKSHOP, study_definitions
from trimtab.core.errors import BadInput
from trimtab.core.hashing import digest
from trimtab.resources.home import Home
from trimtab.resources.workshop import workshop_resource
from trimtab.study.loading import StudyFile, bundled_studies, load_study


def _broken(reference: str, error: BadInput) -> dg.Definitions:
    """A study that cannot be read shows its error, and leaves the others usable."""
    shown = {"file": dg.MetadataValue.text(reference), **metadata.problem(str(error), error.exit_code)}
    key = ["unreadable", f"study_{digest(reference)[:8]}"]
    about = "This study file could not be read. Its metadata says why."
    return dg.Definitions(
        assets=[dg.AssetSpec(key, group_name="unreadable_studies", description=about, metadata=shown)]
    )


def build_definitions(home: Home, folder: Path) -> dg.Definitions:
    run_before = [found for found in home.studies().values() if found in bundled_studies() or Path(found).is_file()]
    lying_here = [str(path.resolve()) for pattern in ("*.yaml", "*.yml") for path in sorted(folder.glob(pattern))]
    files: dict[str, StudyFile] = {}
    parts = []
    for reference in dict.fromkeys([*run_before, *lying_here, *bundled_studies()]):
        try:
            file = home.enrol(load_study(reference))
            files[file.name] = file
        except BadInput as error:
            parts.append(_broken(reference, error))
    # In process, a run loads its model once, and does not pay for a new interpreter at each step.
    shared = dg.Definitions(resources={WORKSHOP: workshop_resource}, executor=dg.in_process_executor)
    return dg.Definitions.merge(shared, *parts, *map(study_definitions, files.values()))


@dg.definitions
def defs() -> dg.Definitions:
    return build_definitions(Home.from_environment(), Path("studies"))
