"""What a kind of study needs of the data that all of a study's sections share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from trimtab.core.edit import Site
from trimtab.data.layouts import Labels
from trimtab.data.spec import ContrastSource, RowSource
from trimtab.graph.asset import Asset
from trimtab.graph.call import Call
from trimtab.graph.original import Retest
from trimtab.methods.scorers import Scorer
from trimtab.model.spec import ModelSpec, Reading
from trimtab.stages.model import Model
from trimtab.stages.sets import SideTable


@dataclass(frozen=True)
class WrittenContrast:
    """A contrast set that the study writes when it runs, in place of reading `data`."""

    source: Callable[[Asset[Model]], Call[ContrastSource]]
    """Gives the call that says where the written rows are."""
    examples: Mapping[str, int]
    """About how many examples each split will have, for an estimate."""
    reply_tokens: int
    """The length of the replies that it will hold."""
    replies: int
    """How many replies the model generates to write the set, for an estimate."""
    scorers: Sequence[Scorer] = ()
    """The scorers that the study names for it."""


class StudySettings(Protocol):
    """The keys of a study that belong to no one section."""

    @property
    def model(self) -> ModelSpec: ...
    @property
    def data(self) -> ContrastSource | None: ...
    @property
    def recording(self) -> Path | None: ...
    @property
    def prompts(self) -> RowSource | None: ...
    @property
    def read(self) -> Reading: ...
    @property
    def seed(self) -> int: ...
    @property
    def retest(self) -> Retest | None: ...
    @property
    def written_contrast(self) -> WrittenContrast | None: ...


@dataclass(frozen=True)
class DataNeeds:
    labels: Labels = "none"
    """`two` for two classes, `any` for any classes or numbers, and `none` if the rows need no labels."""
    train_split: bool = True
    """Whether it fits on the train split of `data`. If no section does, all rows are select or held-out rows."""
    generates: bool = False
    """Whether the model must write replies to the select and held-out prompts."""
    reply_tokens: int = 0
    """The tokens that every prompt must leave room for."""
    request: str | None = None
    """Words that may be added to any prompt, which must fit too."""
    prompts_of_both_classes: bool = False
    """Whether the select and held-out splits must hold prompts for raising and for lowering a behaviour."""
    reads_replies: bool = False
    """Whether it is an error that `data` has a column of replies which the study would pass over."""
    site: Site = "residual"
    """Where in the model activations are read."""
    side_tables: Mapping[str, SideTable] | None = None
    """Further tables to test on, by name. All sections' tables make up the one asset `side_sets`."""


def combined(needs: Sequence[DataNeeds]) -> DataNeeds:
    """What meets the needs of every section."""
    from_weakest: list[Labels] = ["none", "any", "two"]
    side_tables = [one.side_tables for one in needs if one.side_tables is not None]
    return DataNeeds(
        labels=max((one.labels for one in needs), key=from_weakest.index),
        train_split=any(one.train_split for one in needs),
        generates=any(one.generates for one in needs),
        reply_tokens=max(one.reply_tokens for one in needs),
        request=next((one.request for one in needs if one.request), None),
        prompts_of_both_classes=any(one.prompts_of_both_classes for one in needs),
        reads_replies=any(one.reads_replies for one in needs),
        site=next((one.site for one in needs if one.site != "residual"), "residual"),
        side_tables={name: table for own in side_tables for name, table in own.items()} if side_tables else None,
    )
