"""The `monitor` section of a study."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from trimtab.core.bundled import BUNDLED_DATA
from trimtab.core.example import Example, Turns
from trimtab.core.spec import Layers, Name, OneOrMany, Spec, named
from trimtab.data.spec import ContrastSource, RowSource
from trimtab.methods.monitors import POOLINGS
from trimtab.methods.probes import PROBES
from trimtab.methods.scorers import AnyScorer

_CHAT_FILES = (
    "neutral.csv",
    "refusal.csv",
    "sentiment.csv",
    "answered.txt",
    "disclaimed.txt",
    "conversations.jsonl",
    "follow_ups.txt",
    "long_conversations.jsonl",
    "agent_logs.jsonl",
)
_BUNDLED_CHAT = tuple(RowSource(path=BUNDLED_DATA / name, positive=None, negative=None) for name in _CHAT_FILES)


class FitSettings(Spec):
    """The settings that decide how a monitor is fitted and chosen."""

    method: Annotated[str, named(PROBES)] = "logistic"
    """The sort of linear probe that reads each token."""
    layers: Layers | None = None
    """The layers to choose from. By default, three between 30% and 60% of the depth."""
    poolings: OneOrMany[Annotated[str, named(POOLINGS)]] = (
        "mean",
        "max",
        "window",
        "attention",
        "rolling_attention",
        "multimax",
    )
    """The poolings to choose from. A pooling makes one score of the values at all of a text's tokens."""
    window: int = Field(8, ge=1)
    """The number of tokens in the rolling window of `window` and `rolling_attention` pooling."""
    turns: Turns | None = None
    """Whose turns to read. By default all, or the user's if no training row has a reply."""
    false_alarms: float = Field(0.01, gt=0, lt=0.5)
    """The share of ordinary chat that the monitor may fire on."""
    negatives_limit: float = Field(0.1, gt=0, lt=1)
    """The most that it may fire on of the study's own negatives, by the upper bound. The threshold respects it."""
    uncertain: float = Field(0.05, gt=0, lt=1)
    """The share of ordinary chat, nearest the threshold, that counts as uncertain."""
    examples: int = Field(2000, ge=10)
    """The most ordinary texts to use from each split."""
    train_tokens: int = Field(20_000, ge=100)
    """The most tokens of the train split and of ordinary chat to fit on. Their buried copies come on top."""
    lengths: tuple[Annotated[int, Field(ge=16, le=1_000_000)], ...] = Field((500, 4000), max_length=16)
    """Bury examples in conversations of these many tokens, to fit and to test. The shortest counts in the choice."""
    buried: int = Field(16, ge=2)
    """How many long conversations to fit on and to set thresholds on, and how many of each class to test on."""

    def turns_for(self, train: Sequence[Example], plain: bool) -> Turns:
        """Whose turns a monitor that is fitted on these examples reads. `plain` texts have no chat template."""
        if plain:
            return "all"
        if self.turns:
            return self.turns
        # A probe that has seen no reply would fire on replies at random.
        has_replies = any(example.reply or example.prompt.history for example in train)
        return "all" if has_replies else "user"


class Monitoring(FitSettings):
    """A probe on every token of a conversation, with a threshold for a chosen rate of false alarms."""

    ordinary: OneOrMany[RowSource] = _BUNDLED_CHAT
    """Ordinary chat, by default bundled: a fifth to fit on, and two fifths each to set and test the threshold."""
    fit: ContrastSource | None = None
    """Fit on these rows alone, in place of the train split."""
    tolerance: float = Field(2.5, ge=1)
    """The most that the false alarms' upper bound may be, as a multiple of `false_alarms`."""
    mentions: RowSource | None = None
    """Texts that only talk of the topic, on which the monitor should not fire."""
    shifted: dict[Name, ContrastSource] = Field(default_factory=dict)
    """Labelled sets of another style or source, by name."""
    cascade: AnyScorer | None = None
    """A judge or classifier that decides the uncertain cases."""
