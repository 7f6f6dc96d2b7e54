"""A study's result on one model, in the form in which results on several models are set side by side.

It holds only what every Verdict declares, so it suits any kind of study.
"""

from collections.abc import Sequence

from pydantic import Field

from trimtab.core.result import Result
from trimtab.display.figures import METRICS
from trimtab.stats.intervals import Interval
from trimtab.stats.verdict import Criterion, Outcome, Verdict, weakest_outcome


class Figure(Result):
    name: str
    interval: Interval
    in_points: bool = False
    """Whether it is a change in a share, which is written in percentage points."""


def _figures_of(verdict: Verdict) -> list[Figure]:
    """The verdict's tracked figures. For one that tracks none, the figures of its headline that have an interval."""
    if tracked := verdict.tracked():
        return [
            Figure(name=name, interval=one.interval, in_points=one.is_change_in_share) for name, one in tracked.items()
        ]
    headline = verdict.headline.to_json() if verdict.headline else {}
    return [
        Figure(name=METRICS.get(key, key.replace("_", " ").capitalize()), interval=Interval(**value))
        for key, value in headline.items()
        if isinstance(value, dict) and value.keys() == {"value", "low", "high"}
    ]


class SectionOnModel(Result):
    key: str
    outcome: Outcome = Field(alias="verdict")
    criteria: list[Criterion] = Field(alias="gates")
    figures: list[Figure]


class ResultOnModel(Result):
    model: str
    """The model's folder or hub id. If it has an adapter, this is the adapter's."""
    study: str | None
    """The name that the result is promoted by. It is None if the study could not be started on this model."""
    outcome: Outcome | None = Field(None, alias="verdict")
    sections: list[SectionOnModel] = Field(default_factory=list)
    error: str | None = None
    """Why there is no verdict, if there is none."""
    edit: str | None = None
    """The study whose edit the model had, if it had one."""

    @classmethod
    def of(
        cls, model: str, study: str | None, verdicts: Sequence[tuple[str, Verdict]], edit: str | None = None
    ) -> "ResultOnModel":
        """`verdicts` are each section's key and verdict."""
        sections = [
            SectionOnModel(key=key, outcome=verdict.outcome, criteria=verdict.criteria, figures=_figures_of(verdict))
            for key, verdict in verdicts
        ]
        outcome = weakest_outcome([section.outcome for section in sections])
        return cls(model=model, study=study, outcome=outcome, sections=sections, edit=edit)
