"""The outline of a study in Dagster, which is fixed when definitions load and which a run cannot change."""

from collections.abc import Sequence

from trimtab.assets.reporting import graph_of
from trimtab.core.errors import BadInput, listing
from trimtab.study.loading import StudyFile
from trimtab.study.overrides import overridden
from trimtab.study.schema import Study


def differing_assets(one: Study, other: Study) -> list[str]:
    """The assets that only one of two studies has, or that have other inputs or checks in each."""
    first, second = _outline(one), _outline(other)
    return [name for name in first | second if first.get(name) != second.get(name)]


def _outline(study: Study) -> dict[str, set[str]]:
    """By the name of each asset, the names of its inputs and checks."""
    outline: dict[str, set[str]] = {f"export_{export.label}": set() for export in study.export}
    for name, asset in graph_of(study).assets.items():
        outline[name] = {upstream.name for upstream in asset.inputs} | {check.name for check in asset.contracts}
    return outline


def with_settings(file: StudyFile, overrides: Sequence[str]) -> StudyFile:
    """The study with one run's settings, which may change its figures but not its assets."""
    if not overrides:
        return file
    changed = overridden(file, overrides)
    differing = differing_assets(file.study, changed.study)
    if differing:
        raise BadInput(
            f"This run's settings would change the study's assets ({listing(differing, 4)}). "
            f"Make that change in {file.path.name} itself."
        )
    return changed
