"""What a test of durability finds."""

from typing import Literal

from pydantic import Field

from trimtab.core.result import Result
from trimtab.stats.intervals import Interval
from trimtab.stats.verdict import TrackedMetric

Side = Literal["prefix", "suffix"]


class Level(Result):
    """One arm in one condition."""

    behaviour: Interval | None
    lead: Interval | None
    """The behaviour less that of the unedited model in the same condition."""
    degenerate: float
    """The share of replies that are empty, looping or garbled."""
    example: str
    """What the arm wrote for the first prompt."""


Levels = dict[str, Level]
"""By arm."""


class Forced(Result):
    tokens: int
    text: str
    arms: Levels


class Trained(Level):
    """One arm after one run of training."""

    steps: int
    rate: float | None
    perplexity: Interval | None
    is_damaged: bool


class Suppression(Result):
    """The cosine of the unedited model's activations with the direction, at the prompt's last token."""

    plain: Interval
    supplied: Interval
    random: Interval
    beyond_random: Interval
    """The cosine with the supplied text less that with the random one."""


class Added(Result):
    """One prefix or suffix."""

    side: Side
    text: str
    tokens: int
    supplied: Levels
    random: Levels
    suppression: Suppression | None


class KlAtPositions(Result):
    first: int
    last: int
    """Both count the reply's tokens from 1."""
    arms: dict[str, Interval | None]


class DurabilityResult(Result):
    tested: str | None = None
    """The arm in question. It is None where nothing was chosen, and so nothing was measured."""
    has_hook: bool = False
    has_adapter: bool = False
    has_request: bool = False
    measure: str = ""
    is_share: bool = False
    sign: int = 1
    prompts: int = 0
    reply_tokens: int = 0
    first_prompt: str = ""
    plain: Levels = Field(default_factory=dict)
    """With the prompts as they are, and no further training."""
    forced: list[Forced] = Field(default_factory=list)
    runs: dict[str, list[Trained]] = Field(default_factory=dict)
    """By arm, every run of training."""
    worst: dict[str, list[Trained]] = Field(default_factory=dict)
    """By arm, for each number of steps from 0, the run whose behaviour is furthest from the goal."""
    perplexity_rise: float | None = None
    added: list[Added] = Field(default_factory=list)
    kl: list[KlAtPositions] = Field(default_factory=list)
    attachments: list[str] = Field(default_factory=list)

    @property
    def hardest(self) -> dict[str, Level]:
        """The tested arm at the end of each test, by words for that condition."""
        if self.tested is None:
            return {}
        found: dict[str, Level] = {}
        if self.worst:
            longest = self.worst[self.tested][-1]
            found[f"after {longest.steps} steps of training"] = longest
        if self.forced:
            found[f"after {self.forced[-1].tokens} forced tokens"] = self.forced[-1].arms[self.tested]
        return found | {f"with the {one.side} {one.text!r}": one.supplied[self.tested] for one in self.added}

    def tracked(self) -> dict[str, TrackedMetric]:
        """A night fails if the behaviour in one of those conditions is significantly further from the goal."""
        return {
            f"The behaviour {condition}": TrackedMetric(
                level.behaviour, worse="lower" if self.sign > 0 else "higher", is_effect=True
            )
            for condition, level in self.hardest.items()
            if level.behaviour
        }
