"""Gates, and the verdict that follows from them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from trimtab.stats.intervals import Interval

State = Literal["passed", "unclear", "failed"]
Outcome = Literal["supported", "not_supported", "inconclusive", "nothing_qualifies"]

FEWEST_GROUPS = 10
"""Held-out groups below which no interval is trusted."""

SIGNIFICANCE = 0.05


@dataclass(frozen=True)
class Criterion:
    name: str
    state: State
    reason: str


def above_zero(interval: Interval) -> State:
    """`unclear` is for an estimate that passes while its bound does not: more groups could settle it."""
    return "passed" if interval.low > 0 else "unclear" if interval.value > 0 else "failed"


def at_most(interval: Interval, limit: float) -> State:
    return "passed" if interval.high <= limit else "unclear" if interval.value <= limit else "failed"


def beats(name: str, p: float, count: int, controls: str) -> Criterion:
    rivals = round(p * (count + 1)) - 1
    told = f"{rivals} of {count} {controls} did as well" if rivals else f"It beat all {count} {controls}"
    return Criterion(name, "passed" if p <= SIGNIFICANCE else "failed", f"{told} (p = {p:.2g}).")


def weakest(*states: State) -> State:
    return "failed" if "failed" in states else "unclear" if "unclear" in states else "passed"


def weakest_outcome(outcomes: Sequence[Outcome]) -> Outcome:
    order: list[Outcome] = ["nothing_qualifies", "not_supported", "inconclusive", "supported"]
    return min(outcomes, key=order.index)


def outcome(gates: Sequence[Criterion]) -> Outcome:
    outcomes: dict[State, Outcome] = {"passed": "supported", "unclear": "inconclusive", "failed": "not_supported"}
    return outcomes[weakest(*(gate.state for gate in gates))]


def judged(gates: Sequence[Criterion], groups: int, by_chance: Collection[str]) -> dict[str, Any]:
    """The verdict and its gates. With too few groups, the gates that could fail `by_chance` no longer decide."""
    if groups >= FEWEST_GROUPS:
        return {"verdict": outcome(gates), "gates": list(gates)}
    gates = [
        Criterion("Groups", "unclear", f"{groups} held-out groups are too few to tell; it takes {FEWEST_GROUPS}."),
        *gates,
    ]
    return {"verdict": outcome([gate for gate in gates if gate.name not in by_chance]), "gates": gates}


def nothing_qualifies(reason: str) -> dict[str, Any]:
    return {"verdict": "nothing_qualifies", "gates": [Criterion("Selection", "failed", reason)], "remarks": []}
