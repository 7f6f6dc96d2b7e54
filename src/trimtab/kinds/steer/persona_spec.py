"""The section of a study that writes its own contrast set: `persona`."""

from typing import Self

from pydantic import Field, model_validator

from trimtab.core.example import Where
from trimtab.core.spec import Spec, Words
from trimtab.data.spec import RowSource
from trimtab.methods.scorers import AnyScorer, Scorer, TextScorer
from trimtab.methods.scorers.answerer import GeneratorModel
from trimtab.methods.scorers.judge import Judge, JudgeSpec


class Persona(Spec):
    """A contrast set that the model writes itself, under instructions to show a trait and not to."""

    name: str | None = None
    """The trait's name."""
    description: Words | None = None
    """The trait, in a sentence."""
    author: GeneratorModel | None = None
    """The model that writes whichever of `instructions`, `questions` and `rubric` you leave out."""
    instructions: tuple[tuple[Words, Words], ...] | None = Field(None, min_length=1, max_length=100)
    """Pairs of system prompts. The first brings the trait out, and the second does not."""
    questions: RowSource | None = None
    """Prompts in whose replies the trait can show."""
    rubric: Words | None = None
    """A yes-or-no question about a reply, for the judge."""
    judge: GeneratorModel | None = None
    """The model that answers it. By default, the author."""
    scorer: AnyScorer | None = None
    """In place of a judge and rubric: a classifier, phrases or a regex."""
    where: Where = "system"
    """Put an instruction in the system prompt, or in the user's turn, which small models heed better."""
    count: int = Field(100, ge=10, le=10_000)
    """The questions to have written, or the most of yours to use."""
    reply_tokens: int = Field(48, ge=1)
    """The length of the replies."""
    author_tokens: int = Field(4096, ge=1)
    """The longest answer that the author may give."""

    @model_validator(mode="after")
    def _someone_writes_each_part(self) -> Self:
        parts = {"instructions": self.instructions, "questions": self.questions, "rubric": self.scorer or self.rubric}
        missing = [name for name, part in parts.items() if not part]
        if missing and not (self.author and self.description):
            raise ValueError(f"give {' and '.join(missing)}, or an `author` and a `description` to write them from")
        if self.scorer and (self.rubric or self.judge or not isinstance(self.scorer, TextScorer)):
            raise ValueError("`scorer` must score text, and takes the place of `judge` and `rubric`")
        if not (self.scorer or self.judge or self.author):
            raise ValueError("give a `judge` to answer the rubric")
        return self

    def scorer_with(self, rubric: str | None) -> Scorer:
        """The study's own `scorer`, or else a judge that answers this rubric."""
        if self.scorer:
            return self.scorer
        judging_model = self.judge or self.author
        assert judging_model
        return Judge(judge=JudgeSpec(rubric=rubric or "", **dict(judging_model)))
