"""The first releases did not group near copies. A night splits the rows of their results as they did."""

from typing import Any

from pydantic import BaseModel

from trimtab.core.artifact import Artifact, Reference
from trimtab.core.store import Store
from trimtab.data.spec import RowSource
from trimtab.stages.sets import RowSet


def predates_near_copies(store: Store, report: Artifact) -> bool:
    """Whether a report's rows were split before trimtab looked for near copies."""
    data_set = next(one for one in report.record["inputs"].values() if one["stage"] == "row_set")
    return store.open(RowSet, Reference(**data_set)).result.near_copies is None


def keeping_near_copies(settings: Any) -> Any:
    """A study, or any part of one, with `near_copies: keep` on each of its sources of rows."""
    if isinstance(settings, RowSource):
        return settings.model_copy(update={"near_copies": "keep"})
    if isinstance(settings, BaseModel):
        kept = {key: keeping_near_copies(value) for key, value in settings}
        return settings.model_copy(update={key: one for key, one in kept.items() if one != getattr(settings, key)})
    if isinstance(settings, dict):
        return {name: keeping_near_copies(value) for name, value in settings.items()}
    return tuple(map(keeping_near_copies, settings)) if isinstance(settings, tuple) else settings
