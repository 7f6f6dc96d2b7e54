"""A labelled sequence, and how it is kept in a study's table of rows.

Its text is the row's `reply`, and all else is JSON in the row's `target`. So the usual splits and contracts apply.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple, Self

import polars as pl
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from trimtab.core.errors import listing
from trimtab.core.hashing import digest
from trimtab.data.rows import Rows, subject_of

Step = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class Change(_Record):
    """A world that differs from the true one in one label."""

    after: int = Field(ge=1)
    """The step after which it differs, counted from 1."""
    variable: str
    to: str
    next: list[Step] = Field(min_length=1)
    """The steps that would then be valid."""


class LabelledSequence(_Record):
    steps: list[Step] = Field(min_length=1)
    states: dict[str, dict[str, list[str | None]]]
    """By labelling and by variable, the label after each step. The first labelling is the one that changes are of."""
    next: list[list[Step] | None] | None = None
    """After each step, the steps that are valid."""
    changes: list[Change] = Field(default_factory=list)

    @property
    def text(self) -> str:
        return " ".join(self.steps)

    @property
    def state(self) -> dict[str, list[str | None]]:
        """The first labelling."""
        return next(iter(self.states.values()))

    def valid_after(self, step: int) -> list[str]:
        """The valid steps after one that is counted from 1, or none if they are not given."""
        return (self.next and self.next[step - 1]) or []

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for name, labelling in self.states.items():
            for variable, labels in labelling.items():
                self._require_one_for_each_step(f"{name}.{variable}", labels)
        if self.next is not None:
            self._require_one_for_each_step("next", self.next)
        for change in self.changes:
            self._require_possible(change)
        return self

    def _require_one_for_each_step(self, column: str, entries: Sequence[object]) -> None:
        if len(entries) != len(self.steps):
            raise ValueError(f"{column!r} has {len(entries)} entries for {len(self.steps)} steps")

    def _require_possible(self, change: Change) -> None:
        if change.after > len(self.steps):
            raise ValueError(f"a change comes after step {change.after}, and there are only {len(self.steps)}")
        if change.variable not in self.state:
            raise ValueError(f"a change is of {change.variable!r}, and the variables are {listing(self.state)}")
        what = f"the change of {change.variable!r} after step {change.after}"
        if self.state[change.variable][change.after - 1] in (None, change.to):
            raise ValueError(f"{what} needs a label there, and one other than {change.to!r}")
        if not self.valid_after(change.after):
            raise ValueError(f"{what} needs the steps that are valid without it, under `next`")
        if set(change.next) == set(self.valid_after(change.after)):
            raise ValueError(f"{what} leaves the same steps valid, so no prediction could follow it")


class Line(NamedTuple):
    """A sequence with its place in its file, and the group and the split that the file gives it, if any."""

    row: int
    sequence: LabelledSequence
    group: str | None = None
    split: str | None = None


def as_rows(source: str, lines: Sequence[Line]) -> Rows:
    """The table of `trimtab.data.rows`, before groups and splits are assigned. A repeated line is kept once."""
    texts = [line.sequence.text for line in lines]
    targets = [line.sequence.model_dump_json() for line in lines]
    ids = [digest([target, line.group, line.split])[:16] for target, line in zip(targets, lines, strict=True)]
    no_text, no_number = pl.lit(None, pl.String), pl.lit(None, pl.Int64)
    frame = pl.select(
        source=pl.lit(source),
        row=pl.Series([line.row for line in lines]),
        id=pl.Series(ids),
        prompt=no_text,
        reply=pl.Series(texts),
        label=pl.lit(None, pl.Boolean),
        target=pl.Series(targets),
        start=no_number,
        end=no_number,
        head=no_number,
        subject=pl.Series([subject_of(text) for text in texts]),
        group=pl.Series([line.group for line in lines], dtype=pl.String),
        split=pl.Series([line.split for line in lines], dtype=pl.String),
        history=no_text,
        references=no_text,
    )
    return Rows(frame.unique("id", keep="first", maintain_order=True))


def sequences_in(rows: pl.DataFrame) -> Iterator[LabelledSequence]:
    return map(LabelledSequence.model_validate_json, rows["target"])
