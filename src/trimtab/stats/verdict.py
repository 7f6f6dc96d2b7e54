"""Criteria, and the verdict that follows from them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Literal, NamedTuple, TypeVar

from pydantic import Field

from trimtab.core.result import Result
from trimtab.stats.intervals import Interval

H = TypeVar("H", bound=Result)

State = Literal["passed", "unclear", "failed"]
Outcome = Literal["supported", "not_supported", "inconclusive", "nothing_qualifies"]

FEWEST_GROUPS = 10
"""Held-out groups below which no interval is trusted."""

GROUPS = "Groups"
"""The name of the criterion that a verdict lists when it has fewer."""

SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Criterion:
    """One condition that a result must meet, and a sentence on how it fared. Reports and JSON call these gates."""

    name: str
    state: State
    reason: str
    decides: bool = True
    """False where there are so few groups that it could fail by chance alone, and so is only shown."""


def above_zero(interval: Interval) -> State:
    """`unclear` is for an estimate that passes while its bound does not: more groups could settle it."""
    return "passed" if interval.low > 0 else "unclear" if interval.value > 0 else "failed"


def at_most(interval: Interval, limit: float) -> State:
    return "passed" if interval.high <= limit else "unclear" if interval.value <= limit else "failed"


def at_least(interval: Interval, limit: float) -> State:
    return at_most(interval.times(-1), -limit)


def beats(name: str, p: float, count: int, controls: str) -> Criterion:
    rivals = round(p * (count + 1)) - 1
    told = f"{rivals} of {count} {controls} did as well" if rivals else f"It beat all {count} {controls}"
    return Criterion(name, "passed" if p <= SIGNIFICANCE else "failed", f"{told} (p = {p:.2g}).")


def weakest(*states: State) -> State:
    return "failed" if "failed" in states else "unclear" if "unclear" in states else "passed"


def weakest_outcome(outcomes: Sequence[Outcome]) -> Outcome:
    order: list[Outcome] = ["nothing_qualifies", "not_supported", "inconclusive", "supported"]
    return min(outcomes, key=order.index)


def outcome(criteria: Sequence[Criterion]) -> Outcome:
    outcomes: dict[State, Outcome] = {"passed": "supported", "unclear": "inconclusive", "failed": "not_supported"}
    return outcomes[weakest(*(criterion.state for criterion in criteria if criterion.decides))]


class Judgement(NamedTuple):
    outcome: Outcome
    criteria: list[Criterion]


def judged(criteria: Sequence[Criterion], groups: int, by_chance: Collection[str]) -> Judgement:
    """The outcome that follows from the criteria, given the number of held-out groups.

    With too few groups the outcome is at best inconclusive, and the criteria named in `by_chance`, which could then
    fail by chance alone, no longer decide it.
    """
    if groups >= FEWEST_GROUPS:
        return Judgement(outcome(criteria), list(criteria))
    too_few = Criterion(GROUPS, "unclear", f"{groups} held-out groups are too few to tell; it takes {FEWEST_GROUPS}.")
    listed = [too_few, *(replace(one, decides=False) if one.name in by_chance else one for one in criteria)]
    return Judgement(outcome(listed), listed)


def nothing_qualifies(reason: str) -> Judgement:
    """The judgement where nothing was chosen, and so the held-out rows were not opened."""
    return Judgement("nothing_qualifies", [Criterion("Selection", "failed", reason)])


@dataclass(frozen=True)
class TrackedMetric:
    """A figure that each night compares with the accepted one."""

    interval: Interval
    worse: Literal["higher", "lower"]
    is_change_in_share: bool = False
    """Whether it is written in percentage points."""
    is_effect: bool = False
    """Whether it measures what the choice is for. The other figures measure damage."""


class Verdict(Result, Generic[H]):
    """The result of a section's last evaluation. A kind of study adds its own evidence in a subclass."""

    outcome: Outcome = Field(alias="verdict")
    criteria: list[Criterion] = Field(alias="gates")
    headline: H | None = None
    """The section's main figures, which `trimtab run --json` prints under the section's key."""
    remarks: list[str] = Field(default_factory=list)
    """Sentences on what a reviewer should know, though it decides nothing."""
    figure: float | None = None
    """One number that a replay must reproduce."""

    def summary(self) -> list[str]:
        """Sentences for the terminal that say what was chosen."""
        return []

    def tracked(self) -> dict[str, TrackedMetric]:
        """The figures that fail a night if they get significantly worse. Each name begins a sentence."""
        return {}

    def night_figures(self) -> dict[str, Interval | None]:
        """Figures that a night's JSON gives under these keys."""
        return {}
