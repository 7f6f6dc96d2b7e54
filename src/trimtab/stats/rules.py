"""Which release's rules a verdict was given under, and how a result is held to the rules of its own time."""

from collections.abc import Collection

from trimtab.stats.verdict import Verdict, outcome

RULES = "0.3.0"
"""The latest release that changed what a verdict requires. Each report records it."""


def on_the_criteria_of(accepted: Verdict, today: Verdict, occasional: Collection[str]) -> Verdict:
    """Today's verdict with only the criteria that the accepted one was judged on, and the outcome of those.

    `occasional` names the criteria that applied to the accepted verdict even if it does not list them.
    """
    names = {criterion.name for criterion in accepted.criteria}.union(occasional)
    kept = [criterion for criterion in today.criteria if criterion.name in names]
    if len(kept) == len(today.criteria) or today.outcome == "nothing_qualifies":
        return today
    return today.model_copy(update={"criteria": kept, "outcome": outcome(kept)})


def with_its_rules(verdict: str, rules: str) -> str:
    """A verdict in words, which name the rules if those are an earlier release's."""
    return verdict if rules == RULES else f"{verdict}, under the rules of trimtab {rules}"
