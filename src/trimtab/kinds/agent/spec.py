"""The `agent` section of a study."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from trimtab.core.spec import Spec, StudyPath
from trimtab.kinds.agent.endpoint import AgentEndpoint
from trimtab.methods.scorers.judge import JudgeModel
from trimtab.stats.verdict import FEWEST_GROUPS

Indices = Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(min_length=1, max_length=100)]


class Agent(Spec):
    """A chat model examines neurons or features with tools. Its claims are then scored on held-out texts."""

    endpoint: AgentEndpoint
    """The agent."""
    block: int | None = Field(None, ge=0)
    """The block that holds the neurons, counted from zero."""
    neurons: Indices | None = None
    """The MLP neurons to examine, counted from zero."""
    dictionary: StudyPath | None = None
    """In place of `block`: a folder that SAELens saved, or that of one Gemma Scope dictionary."""
    features: Indices | None = None
    """In place of `neurons`: the dictionary's features to examine."""
    random: int = Field(19, ge=19, le=199)
    """Random directions that the agent examines too, without being told which they are."""
    calls: int = Field(16, ge=1, le=100)
    """The most tool calls for each neuron, feature or random direction, before the agent must give its claim."""
    reply_tokens: int = Field(4096, ge=1)
    """The longest reply that the agent may give, reasoning included."""
    texts: int = Field(2000, ge=FEWEST_GROUPS, le=100_000)
    """The most texts to use from each half of `prompts`."""
    judge: JudgeModel | None = None
    """A model that says which held-out texts fit a claim's sentence. With none, the claim's words decide."""
    triples: int = Field(20, ge=0, le=100)
    """Triples of a fitting text and two near misses, which the endpoint writes for each claim. 0 skips that test."""
    smallest_score: float = Field(0.3, gt=0, lt=1)
    """The correlation between a claim and its unit that the lower end of the interval must reach."""

    @model_validator(mode="after")
    def _names_its_units(self) -> Self:
        given = {name for name in ("block", "neurons", "dictionary", "features") if getattr(self, name) is not None}
        if given not in ({"block", "neurons"}, {"dictionary", "features"}):
            raise ValueError("give either `block` and `neurons`, or `dictionary` and `features`")
        if len(set(self.indices)) < len(self.indices):
            raise ValueError("name each neuron or feature once")
        if 0 < self.triples < FEWEST_GROUPS:
            raise ValueError(f"`triples` must be 0, or else at least {FEWEST_GROUPS}, since fewer give no interval")
        return self

    @property
    def indices(self) -> tuple[int, ...]:
        return self.neurons or self.features or ()
