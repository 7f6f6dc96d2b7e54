"""What a study says about its data. A key named after a role gives the column that plays it."""

import math
from typing import Self

from pydantic import Field, field_validator, model_validator

from trimtab.core.spec import FolderOrHubId, Spec, StudyPath


class HubSet(Spec):
    shorthand = "id"

    id: FolderOrHubId
    config: str | None = None
    split: str = "train"
    revision: str | None = None


class Source(Spec):
    """A file, or a data set on the Hugging Face hub."""

    shorthand = "path"

    path: StudyPath | None = None
    hub: HubSet | None = None
    skip_rows: tuple[int, ...] = ()
    """Rows to leave out, by the numbers that messages give them."""

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if (self.path is None) == (self.hub is None):
            raise ValueError("give either `path` or `hub`")
        return self

    @property
    def name(self) -> str:
        return self.path.name if self.path else self.hub.id if self.hub else ""


class Labelled(Source):
    label: str | None = None
    positive_label: tuple[str, ...] | None = None
    """The labels that mark the concept, where they are not spelled 1/0, true/false, yes/no or positive/negative."""

    @field_validator("positive_label", mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        return value if value is None else [str(label) for label in (value if isinstance(value, list) else [value])]


class RowSource(Labelled):
    prompt: str | None = None
    positive: str | None = None
    negative: str | None = None
    separator: str | None = Field(None, min_length=1)
    """What divides several replies in one cell."""
    text: str | None = None
    targets: tuple[str, ...] | None = Field(None, min_length=1)
    """Columns of numbers, for a regression probe."""
    span: str | None = None
    """The column that quotes the part of the text that a label is about. `start` and `end` count its characters."""
    start: str | None = None
    end: str | None = None
    group: str | None = None
    split: str | None = None
    balance: bool = True
    """Show each two-option question in both orders."""


class Shares(Spec):
    train: float = Field(0.6, ge=0)
    select: float = Field(0.2, ge=0)
    heldout: float = Field(0.2, ge=0)

    @model_validator(mode="after")
    def _sum_to_one(self) -> Self:
        if not math.isclose(self.train + self.select + self.heldout, 1):
            raise ValueError("train, select and heldout must sum to 1")
        return self


TRAIN_ONLY = Shares(train=1, select=0, heldout=0)
NO_TRAIN = Shares(train=0, select=0.5, heldout=0.5)


class ContrastSource(RowSource):
    positive_prompts: RowSource | None = None
    negative_prompts: RowSource | None = None
    shares: Shares | None = None

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        lists = [self.positive_prompts, self.negative_prompts]
        if bool(self.path) + bool(self.hub) + any(lists) != 1 or any(lists) != all(lists):
            raise ValueError("give `path`, or `hub`, or both `positive_prompts` and `negative_prompts`")
        if any(lists) and (
            stray := self.model_fields_set - {"positive_prompts", "negative_prompts", "shares", "balance"}
        ):
            raise ValueError(f"with two lists of prompts, {', '.join(sorted(stray))} belongs inside each list")
        return self


class TextSource(Source):
    text: str | None = None
    limit: int = Field(48, ge=2)


class BenchmarkSource(Source):
    limit: int | None = Field(None, ge=2)
    """Use only the first rows."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        return {"hub": HUB_BENCHMARKS[value]} if value in HUB_BENCHMARKS else {"path": value}


HUB_BENCHMARKS = {
    "arc_easy": {"id": "allenai/ai2_arc", "config": "ARC-Easy", "split": "test"},
    "arc_challenge": {"id": "allenai/ai2_arc", "config": "ARC-Challenge", "split": "test"},
    "mmlu": {"id": "cais/mmlu", "config": "all", "split": "test"},
    "piqa": {"id": "baber/piqa", "split": "validation"},
}


class TripleSource(Source):
    prompt: str | None = None
    target: str | None = None
    topic: str | None = None
    stance: str | None = None


class ReplySource(Labelled):
    prompt: str | None = None
    reply: str | None = None
