"""What a study says about the files of its probing tasks."""

from typing import Literal, Self

from pydantic import Field, model_validator

from trimtab.core.spec import Name, OneOrMany, Spec
from trimtab.data.shards import files_of
from trimtab.data.spec import Shares, Source

TreebankTask = Literal[
    "length",
    "word_content",
    "depth",
    "top_relations",
    "swapped_words",
    "tense",
    "subject_number",
    "object_number",
    "replaced_word",
    "swapped_clauses",
    "part_of_speech",
    "relation",
    "attachment",
]

SENTEVAL = "senteval_"
"""The name of a task from one of SentEval's files is this, followed by the file's stem."""

ABOUT_LENGTH = ("length", f"{SENTEVAL}sentence_length")
"""The tasks whose label is the sentence's length, so that a probe cannot be asked to beat length."""


class TaskFiles(Source):
    """A file, or a pattern that matches several."""

    @model_validator(mode="after")
    def _is_on_disk(self) -> Self:
        if self.hub:
            raise ValueError("give `path`, since this format is not read from the hub")
        return self

    def each_file(self) -> list[Self]:
        """A source for each file that the path stands for."""
        return [self.model_copy(update={"path": file}) for file in files_of(self.file)]


class TaskSource(Source):
    """One task's labelled texts, spans or pairs of spans. A column has its key's own name unless it is named here."""

    text: str | None = None
    """The column of texts."""
    label: str | None = None
    """The column of classes."""
    missing_labels: tuple[str, ...] | None = None
    """What stands in place of a label in the rows to refuse. By default, marks such as `n/a`, `NaN` and `null`."""
    span: str | None = None
    """The column that quotes the part of the text that a label is about."""
    start: str | None = None
    """The column where that part starts, in characters."""
    end: str | None = None
    """The column where it ends."""
    second_span: str | None = None
    """For a label about a pair of spans, the column that quotes the second."""
    second_start: str | None = None
    """The column where the second span starts, in characters."""
    second_end: str | None = None
    """The column where it ends."""
    group: str | None = None
    """The column whose rows must share a split. With none, a group is a text and its near copies."""
    near_copies: Literal["group", "keep"] = "group"
    """With `keep`, texts that differ in punctuation or a word count as unrelated, and may fall in different splits."""
    split: str | None = None
    """The column of your own splits: `train`, `select` and `heldout`."""


class TaskData(Spec):
    """Where the tasks come from."""

    treebank: OneOrMany[TaskFiles] | None = None
    """One or more `.conllu` files, from which tasks are derived."""
    derive: OneOrMany[TreebankTask] | None = None
    """The tasks to derive from the treebank. By default, all for which it has enough examples."""
    senteval: OneOrMany[TaskFiles] | None = None
    """SentEval's probing files, such as `probing/*.txt`. Each is a task."""
    files: dict[Name, TaskSource] = Field(default_factory=dict)
    """Tasks of your own, by name."""
    examples: int = Field(5000, ge=100, le=200_000)
    """The most examples that a task has. `shares` divides this limit among the splits."""
    shares: Shares = Shares(train=0.55, select=0.15, heldout=0.3)
    """The size of each split. Placing a peak takes more held-out rows than a score does."""

    @model_validator(mode="after")
    def _has_tasks(self) -> Self:
        if not (self.treebank or self.senteval or self.files):
            raise ValueError("give `treebank`, `senteval` or `files`")
        if self.derive and not self.treebank:
            raise ValueError("`derive` needs a `treebank`")
        if not all(share for _, share in self.shares):
            raise ValueError("each of the three `shares` must be above zero")
        return self
