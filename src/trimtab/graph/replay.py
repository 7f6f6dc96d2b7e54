"""What a kind of study works with when it compares a stored result with the same result computed again."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from trimtab.core.artifact import Artifact
from trimtab.graph.asset import Asset
from trimtab.stages.stage_context import StageContext

A = TypeVar("A", bound=Artifact)


@dataclass(frozen=True)
class Tolerances:
    cosine: float
    kl: float
    """As a share of the stored KL."""
    behaviour: float


IN_FLOAT32 = Tolerances(cosine=1e-4, kl=0.001, behaviour=0.02)
AT_HALF_PRECISION = Tolerances(cosine=0.01, kl=0.05, behaviour=0.1)


@dataclass(frozen=True)
class Comparison:
    name: str
    stored: float | str | None
    replayed: float | str | None
    passed: bool
    statement: str


def compared(name: str, stored: float | None, replayed: float | None, tolerance: float) -> Comparison:
    """Two figures agree if they are within the tolerance, or if neither could be measured."""
    passed = stored == replayed if stored is None or replayed is None else abs(replayed - stored) <= tolerance
    was, now = ("not measured" if value is None else f"{value:.4g}" for value in (stored, replayed))
    statement = f"{name} was {was} and is {now}, with a tolerance of {tolerance:.2g}."
    return Comparison(name, stored, replayed, bool(passed), statement)


@dataclass(frozen=True)
class Replay:
    ctx: StageContext
    """A context whose cache was empty when the replay began."""
    tolerances: Tolerances
    again: Callable[[Any], Any]
    """Gives the value of an asset or a call, computed again with all that it needs. A frozen asset is as stored."""
    artifacts: Mapping[str, Artifact]
    is_of_a_retest: bool = False
    """A retest fitted and chose nothing, so only its evaluation can be computed again."""

    def stored(self, asset: Asset[A]) -> A:
        """An asset as the report had it."""
        return cast(A, self.artifacts[asset.name])
