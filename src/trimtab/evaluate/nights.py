"""Compare a new evaluation of a frozen choice with the one that it was accepted on, and record the night."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, runtime_checkable

from pydantic import ConfigDict, Field

from trimtab.core.artifact import Artifact
from trimtab.core.errors import listing
from trimtab.core.result import Result
from trimtab.display.figures import interval
from trimtab.model.model_files import fingerprinted_files
from trimtab.stages.model import Model
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval
from trimtab.stats.rules import RULES
from trimtab.stats.verdict import Outcome, TrackedMetric, Verdict, weakest_outcome


def model_changes(before: Model, after: Model) -> Iterator[str]:
    """Words for each way in which the model, or how it is run, differs."""
    old_files, new_files = (
        {(name, model.result.files[name]) for name in fingerprinted_files(model.result.files)}
        for model in (before, after)
    )
    if changed := sorted({name for name, _ in old_files ^ new_files}):
        old_revision, new_revision = (model.record["model"]["revision"] for model in (before, after))
        moved = f"; revision {old_revision} to {new_revision}" if old_revision and new_revision else ""
        yield f"the model ({listing(changed, 4)}{moved})"
    for name in ("libraries", "device", "dtype", "engine"):
        old, new = getattr(before.result, name), getattr(after.result, name)
        if old != new:
            yield f"the {name} ({old} to {new})"


def _rose(before: Interval, after: Interval) -> bool:
    """Whether the 95% interval of the rise excludes zero. It is unpaired, since the rows may have changed."""
    margin = math.hypot(after.value - after.low, before.high - before.value)
    return after.value - before.value > margin


@runtime_checkable
class Tracking(Protocol):
    """A result that has figures for nights to compare. A verdict is one, and a `shown` asset's result may be."""

    def tracked(self) -> dict[str, TrackedMetric]: ...


def worse_figures(before: Tracking, after: Tracking) -> Iterator[tuple[TrackedMetric, str]]:
    """Each tracked figure that is significantly worse, with a sentence that says so."""
    accepted = before.tracked()
    for name, metric in after.tracked().items():
        if name not in accepted:
            continue
        old, new = accepted[name].interval, metric.interval
        is_worse = _rose(old, new) if metric.worse == "higher" else _rose(new, old)
        if is_worse:
            in_points = metric.is_change_in_share
            was, now = (interval(one, in_points, in_points) for one in (old, new))
            yield metric, f"{name} went from {was} to {now}."


def unmet_criteria(before: Verdict, after: Verdict) -> Iterator[str]:
    """The reason of each criterion that is no longer met."""
    never_met = {criterion.name for criterion in before.criteria if criterion.state != "passed"}
    for criterion in after.criteria:
        if criterion.state != "passed" and criterion.name not in never_met:
            yield criterion.reason


@dataclass
class Changes:
    """How a night's inputs differ from those of the accepted result, in words."""

    settings: list[str] = field(default_factory=list)
    """The study file, if it differs or cannot be read."""
    model: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    """The data files that have other bytes."""
    evaluated: list[str] = field(default_factory=list)
    """The rows and judges that differ. These are known only once the files have been read."""
    complete: bool = False
    """Whether every input was compared. An evaluation that breaks off leaves some unknown."""

    @property
    def listed(self) -> list[str]:
        """The rows that differ say more than the files that hold them, so files stand only where no rows do."""
        return [*self.settings, *self.model, *(self.evaluated or self.files)]

    @property
    def sentences(self) -> list[str]:
        everything = [*self.settings, *self.model, *self.files, *self.evaluated]
        if not everything:
            return ["No input changed."] if self.complete else []
        kept = "The goal, measure and limits are still those of the accepted result."
        return [f"Changed: {', '.join(everything)}.", *([kept] if self.settings else [])]


class Night(Result):
    """One nightly run. The verdicts' `night_figures` stand beside these fields."""

    model_config = ConfigDict(extra="allow")

    time: str
    watched: str | None = Field(alias="edit")
    """The hash of the frozen choice."""
    passed: bool
    summary: str
    changes: list[str]
    failures: list[str]
    outcome: Outcome | None = Field(alias="verdict")
    rules: str | None = None
    """The release whose criteria were applied, which is the one that the result was accepted under."""
    tracked: dict[str, Interval] = Field(default_factory=dict)
    effect: Interval | None = None
    kl: Interval | None = None
    """A webhook always gets `effect` and `kl`, even where no verdict has them."""


@stage(role="report")
def night(
    ctx: StageContext,
    folder: Path,
    accepted: Artifact | None,
    verdicts: Mapping[str, Artifact],
    outcomes: Sequence[Outcome],
    rules: str | None,
    watched: str | None,
    time: str,
    changes: Changes,
    failures: Sequence[str],
) -> Night:
    """`verdicts` are by the noun for what each is about, such as "edit". Those that could not be made are absent.

    `outcomes` are those of the verdicts under the `rules` of the accepted result.
    """
    results: list[Verdict] = [verdict.result for verdict in verdicts.values()]
    holds = f"The {' and the '.join(verdicts)} {'hold' if len(verdicts) > 1 else 'holds'}."
    held_to = [] if rules in (None, RULES) else [f"The criteria are those of trimtab {rules}, as when it was accepted."]
    return Night(
        time=time,
        watched=watched,
        passed=not failures,
        summary=" ".join([*changes.sentences, *(failures or [holds]), *held_to]),
        changes=changes.listed,
        failures=list(failures),
        outcome=weakest_outcome(outcomes) if outcomes else None,
        rules=rules,
        tracked={name: metric.interval for result in results for name, metric in result.tracked().items()},
        **{key: figure for result in results for key, figure in result.night_figures().items()},
    )
