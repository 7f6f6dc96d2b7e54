"""The data sets that a study names, and what it states about the source and licence of each."""

from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath

from pydantic import BaseModel

from trimtab.core.bundled import BUNDLED_DATA
from trimtab.core.errors import listing
from trimtab.core.spec import Spec, Words
from trimtab.data.spec import Source
from trimtab.study.contracts import SuiteFile

Place = Path | str
"""A data set's path, or its id on the hub."""


class Credit(Spec):
    """What a study states about one of its data sets. The report repeats the statement, and does not verify it."""

    source: Words | None = None
    """Who made the data, or where it came from."""
    licence: Words | None = None
    """The terms on which it may be used."""


_BUNDLED = Credit(source="Model-written for trimtab, and bundled with it", licence="Apache-2.0")


def inputs_in(value: object, key: str = "") -> Iterator[tuple[str, Source | SuiteFile]]:
    """Each data set and suite within a study's settings, with its key in the study."""
    if isinstance(value, SuiteFile) or (isinstance(value, Source) and value.name):
        yield key, value
    elif isinstance(value, BaseModel | dict | tuple):
        parts = dict(enumerate(value)) if isinstance(value, tuple) else dict(value)
        for name, part in parts.items():
            yield from inputs_in(part, f"{key}.{name}".removeprefix("."))


def place_of(source: Source) -> Place:
    return source.path or source.name


def _names(name: str, place: Place) -> bool:
    """Whether a key of `credits` stands for a data set. A file is named by the end of its path."""
    if isinstance(place, str):
        return name == place
    parts = tuple(part for part in PurePath(name).parts if part not in ("..", "~"))
    return bool(parts) and place.parts[-len(parts) :] == parts


def _is_bundled(place: Place) -> bool:
    return isinstance(place, Path) and place.resolve().is_relative_to(BUNDLED_DATA.resolve())


def refuse_unmatched_credits(credits: Mapping[str, Credit], study: BaseModel) -> None:
    """Each key must name exactly one data set, or a report would give some data the wrong licence, or none."""
    sources = {place_of(source): source for _, source in inputs_in(study) if isinstance(source, Source)}
    own = {place: source for place, source in sources.items() if not _is_bundled(place)}
    for name in credits:
        matches = [place for place in own if _names(name, place)]
        if not matches:
            known = listing(sorted({source.name for source in own.values()})) or "none"
            raise ValueError(f"`credits` names {name!r}, which is not one of the study's own data sets: {known}")
        if len(matches) > 1:
            raise ValueError(f"`credits` names {name!r}, which could be {len(matches)} files; give its folder too")


def credit_for(place: Place, credits: Mapping[str, Credit]) -> Credit:
    """What the study states about a data set. A bundled one needs no statement."""
    if _is_bundled(place):
        return _BUNDLED
    return next((credit for name, credit in credits.items() if _names(name, place)), Credit())
