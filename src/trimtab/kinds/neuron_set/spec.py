"""The `neuron_set` section of a study."""

from pydantic import Field

from trimtab.core.example import Where
from trimtab.core.spec import Spec, Words


class NeuronSet(Spec):
    """The fewest neurons that carry a persona prompt's effect on how a reply opens."""

    persona: Words
    """The instruction."""
    opening: Words
    """How replies start under it. Its first token is what is flipped."""
    where: Where = "system"
    """Put the instruction in the system prompt, or in the user's turn."""
    flips: float = Field(0.8, gt=0, le=1)
    """The share of select prompts that the set must flip."""
    examples: int = Field(32, ge=2)
    """The most prompts to use from each split, of those whose opening the persona changes."""
    random: int = Field(19, ge=19, le=9999)
    """Sets of as many random neurons, from the same blocks."""
