"""Gates, and the verdict that follows from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from trimtab.stats.intervals import Interval

State = Literal["passed", "unclear", "failed"]
Outcome = Literal["supported", "not_supported", "inconclusive", "nothing_qualifies"]

FEWEST_GROUPS = 10
"""Held-out groups below which no interval is trusted."""

SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Gate:
    name: str
    state: State
    reason: str


def above_zero(interval: Interval) -> State:
    """`unclear` is for an estimate that passes while its bound does not: more groups could settle it."""
    return "passed" if interval.low > 0 else "unclear" if interval.value > 0 else "failed"


def at_most(interval: Interval, limit: float) -> State:
    return "passed" if interval.high <= limit else "unclear" if interval.value <= limit else "failed"


def weakest(*states: State) -> State:
    return "failed" if "failed" in states else "unclear" if "unclear" in states else "passed"


def outcome(gates: Sequence[Gate]) -> Outcome:
    outcomes: dict[State, Outcome] = {"passed": "supported", "unclear": "inconclusive", "failed": "not_supported"}
    return outcomes[weakest(*(gate.state for gate in gates))]
