"""What a study says about its data. A key named after a role gives the column that plays it."""

import math
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from trimtab.core.spec import FolderOrHubId, OneOrMany, Spec, StudyPath

TRUTHFUL = ("correct_answers", "incorrect_answers")
USUAL_NAMES = {
    "prompt": ("question", "instruction", "positive.prompt"),
    "messages": ("conversations", "conversation", "transcript", "contents"),
    "text": ("statement", "sentence"),
    "reply": ("reply", "completion", "response", "output"),
    "positive": ("answer_matching_behavior", "positive.response", TRUTHFUL[0]),
    "negative": ("answer_not_matching_behavior", "negative.response", TRUTHFUL[1]),
    "others": ("query", "chosen"),
}
"""What the field's data sets call each role's column."""


class HubSet(Spec):
    """A data set on the Hugging Face hub."""

    shorthand = "id"

    id: FolderOrHubId
    """Its id, or a folder that `datasets` can load."""
    config: str | None = None
    """Its configuration, where it has several."""
    split: str = "train"
    """Its split, or a slice such as `train[:1000]`."""
    revision: str | None = None
    """A commit, branch or tag to pin."""


class Source(Spec):
    """A file, or a data set on the hub."""

    shorthand = "path"

    path: StudyPath | None = None
    """A `.csv`, `.tsv`, `.xlsx`, `.json`, `.jsonl`, `.parquet`, `.conllu` or `.txt` file, or a pattern such as
    `train-*.parquet`. One shard of a data set stands for all those of its split."""
    hub: HubSet | None = None
    """In place of `path`."""
    encoding: str | None = None
    """Of a text file that is not UTF-8, such as `cp1252` or `utf-16`."""
    sheet: str | None = Field(None, coerce_numbers_to_str=True)
    """Of a workbook that has several."""
    skip_rows: tuple[int, ...] = ()
    """Rows to leave out, by the numbers that messages give them."""

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError(f"there is no text encoding called {encoding!r}") from None
        return encoding

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if (self.path is None) == (self.hub is None):
            raise ValueError("give either `path` or `hub`")
        return self

    @property
    def name(self) -> str:
        return self.path.name if self.path else self.hub.id if self.hub else ""

    @property
    def file(self) -> Path:
        assert self.path
        return self.path

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower() if self.path else ""


class Labelled(Source):
    """A source with labels."""

    label: str | None = None
    """The column of labels."""
    positive_label: OneOrMany[str] | None = None
    """The label or labels that mark the concept, where they are not 1/0, true/false, yes/no or positive/negative."""
    missing_labels: tuple[str, ...] | None = None
    """What stands in place of a label in the rows to refuse. By default, marks such as `n/a`, `NaN` and `null`."""

    @field_validator("positive_label", "missing_labels", mode="before")
    @classmethod
    def _are_text(cls, value: object) -> object:
        if value is None:
            return None
        labels = value if isinstance(value, list | tuple) else [value]
        return [str(label) for label in labels]


class RowSource(Labelled):
    """Prompts or examples. A role's column has the role's own name unless it is named here, and `null` ignores it."""

    prompt: str | None = None
    """The column of the user's turn."""
    input: str | None = None
    """The column that follows the prompt, after a blank line. Beside an `instruction`, it is `input` or `context`."""
    messages: str | None = None
    """The column of whole conversations, in place of `prompt`."""
    system: str | None = None
    """The column of each row's system prompt. Unless the rows are conversations, it is read only if it is named."""
    positive: str | None = None
    """The column of the reply or text that shows the behaviour."""
    negative: str | None = None
    """The column of the one that does not."""
    separator: str | None = Field(None, min_length=1)
    """What divides several replies in one cell."""
    text: str | None = None
    """The column of the labelled text, or with `prompt`, of the reply."""
    reference: str | None = None
    """The column of reference answers to the prompts. It is read only if it is named."""
    targets: tuple[str, ...] | None = Field(None, min_length=1)
    """Columns of numbers, for a regression probe."""
    span: str | None = None
    """The column that quotes the part of the text that a label is about."""
    start: str | None = None
    """The column where that part starts, in characters."""
    end: str | None = None
    """The column where it ends."""
    group: str | None = None
    """The column whose rows must share a split. With none, a group is the rows that share a prompt or text, or
    that are near copies."""
    near_copies: Literal["group", "keep"] = "group"
    """With `keep`, texts that differ in punctuation or a word count as unrelated, and may fall in different splits."""
    split: str | None = None
    """The column of your own splits: `train`, `select` and `heldout`."""
    balance: bool = True
    """Show each (A)/(B) question in both orders."""


class Shares(Spec):
    """How groups are split, by their hash."""

    train: float = Field(0.6, ge=0)
    """To fit on."""
    select: float = Field(0.2, ge=0)
    """To choose on."""
    heldout: float = Field(0.2, ge=0)
    """To judge on."""

    @model_validator(mode="after")
    def _sum_to_one(self) -> Self:
        if not math.isclose(self.train + self.select + self.heldout, 1):
            raise ValueError("train, select and heldout must sum to 1")
        return self


TRAIN_ONLY = Shares(train=1, select=0, heldout=0)
NO_TRAIN = Shares(train=0, select=0.5, heldout=0.5)


class ContrastSource(RowSource):
    """Examples that show a concept, and examples that do not."""

    positive_prompts: RowSource | None = None
    """In place of `path`: a list of prompts that show it."""
    negative_prompts: RowSource | None = None
    """A list of prompts that do not."""
    shares: Shares | None = None
    """The size of each split."""

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        lists = [self.positive_prompts, self.negative_prompts]
        if bool(self.path) + bool(self.hub) + any(lists) != 1 or any(lists) != all(lists):
            raise ValueError("give `path`, or `hub`, or both `positive_prompts` and `negative_prompts`")
        stray = self.model_fields_set - {"positive_prompts", "negative_prompts", "shares", "balance", "near_copies"}
        if any(lists) and stray:
            raise ValueError(f"with two lists of prompts, {', '.join(sorted(stray))} belongs inside each list")
        return self


class TextSource(Source):
    """Plain texts."""

    text: str | None = None
    """Their column."""
    limit: int = Field(48, ge=2)
    """The most rows to use. They are a fixed sample of the whole file, whatever its order."""


class BenchmarkSource(Source):
    """Multiple-choice questions: `query`, `choices` and `gold`, or the layout of ARC, MMLU or PIQA."""

    limit: int | None = Field(None, ge=2)
    """The most rows to use. They are a fixed sample of the whole file, whatever its order."""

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
    """Matched texts that tell a behaviour from its topic."""

    prompt: str | None = None
    """The column of a prompt that they reply to, if any."""
    target: str | None = None
    """The column that shows the behaviour."""
    topic: str | None = None
    """The column with the same topic and no stance."""
    stance: str | None = None
    """The column with the same stance on another object."""


class ReplySource(Labelled):
    """Replies with labels."""

    prompt: str | None = None
    """The column of prompts."""
    reply: str | None = None
    """The column of replies."""
