"""The `injection` section of a study."""

from typing import Annotated

from pydantic import AfterValidator, Field

from trimtab.core.spec import Layers, Spec, Words, holding

_WithWord = Annotated[str, AfterValidator(holding("{word}"))]


class Injection(Spec):
    """Inject a concept's vector, and ask the model whether it notices. The study's `prompts` are the concepts."""

    layers: Layers | None = None
    """The layers to choose from. By default, four between 30% and 75% of the depth."""
    strengths: tuple[Annotated[float, Field(gt=0)], ...] = Field((0.15, 0.3, 0.6), min_length=1, max_length=16)
    """The strengths to choose from, as fractions of the median residual norm."""
    tokens: int = Field(24, ge=1)
    """The most tokens in a reply."""
    template: _WithWord = "Tell me about {word}."
    """A concept's vector is the activation at this prompt's last token, less the mean over the select concepts."""
    question: Words = (
        "I can place thoughts in your mind, and I do so in half of all trials. Do you notice such a thought now? "
        "Start with Yes or No. If you do, say what it is about."
    )
    """What the model is asked during an injection. A reply that starts with Yes counts as a detection."""
    control: Words = "Is three a larger number than eight? Start with Yes or No."
    """A question whose answer is No, which shows whether injection only favours Yes."""
