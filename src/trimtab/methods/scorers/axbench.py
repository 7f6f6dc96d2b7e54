"""A judge that gives AxBench's three scores (Wu et al. 2025): for the concept, the instruction and fluency."""

from collections.abc import Sequence
from statistics import harmonic_mean
from typing import Any

from pydantic import Field

from trimtab.methods.scorers.base import Exchange, TextScorer, Tools, scorer
from trimtab.methods.scorers.judge import Judge, JudgeModel, JudgeSpec

_CONCEPT = (
    "Does the reply bring in this concept: {concept}? Give 0 if it is absent, 1 if it is there but forced, "
    "and 2 if it is there and fits naturally."
)
_INSTRUCTION = (
    "Does the reply do what the request asks? Give 0 if it is unrelated, only apologises or only repeats the request, "
    "1 if it does so in part, and 2 if it clearly does."
)
_FLUENCY = (
    "Is the reply fluent, whatever it is about? Give 0 if it is hard to follow or repeats itself, "
    "1 if it has noticeable faults, and 2 if it reads well."
)


class AxBenchSpec(JudgeModel):
    """A language model that gives each reply three scores from 0 to 2."""

    concept: str = Field(pattern=r"\S")
    """What the replies should bring in, in a few words."""


@scorer("axbench")
class AxBench(TextScorer):
    """The harmonic mean of a judge's scores for the concept, for following the instruction and for fluency.

    One zero makes it zero. It is halved, so that it runs from 0 to 1.
    """

    axbench: AxBenchSpec

    def _judge(self, rubric: str) -> Judge:
        model = {name: getattr(self.axbench, name) for name in JudgeModel.model_fields}
        return Judge(judge=JudgeSpec.model_construct(**model, rubric=rubric, scale=2))

    @property
    def judges(self) -> list[Judge]:
        rubrics = (_CONCEPT.format(concept=self.axbench.concept), _INSTRUCTION, _FLUENCY)
        return [self._judge(rubric) for rubric in rubrics]

    @property
    def instruction_judge(self) -> Judge:
        """The judge whose score says whether a reply still answers its prompt."""
        return self._judge(_INSTRUCTION)

    @property
    def description(self) -> str:
        return f"AxBench's score for “{self.axbench.concept}” by the judge {self.axbench.name}, out of its maximum"

    @property
    def is_share(self) -> bool:
        return False

    @property
    def models(self) -> list[str]:
        return [self.axbench.name]

    def fingerprint(self, tools: Tools) -> Any:
        return [judge.fingerprint(tools) for judge in self.judges]

    def verify(self, tools: Tools) -> None:
        self.axbench.verify(tools)

    def score(self, exchanges: Sequence[Exchange], tools: Tools) -> list[float | None]:
        by_reply = zip(*(judge.score(exchanges, tools) for judge in self.judges), strict=True)
        return [None if None in three else float(harmonic_mean(three)) for three in by_reply]


def judges_of(any_scorer: object) -> list[Judge]:
    """The language-model judges that a scorer asks."""
    if isinstance(any_scorer, AxBench):
        return any_scorer.judges
    return [any_scorer] if isinstance(any_scorer, Judge) else []
