"""The tools that the agent may call. Each class holds a tool's arguments, and its docstring is told to the agent."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationError

from trimtab.core.errors import listing
from trimtab.core.files import Record
from trimtab.core.spec import Spec
from trimtab.kinds.agent.endpoint import ToolCall

MOST_TEXTS = 8
"""How many texts one call shows or reads."""


class BadCall(Exception):
    """A tool call cannot be carried out. The message is for the agent."""


def _on_one_line(text: str) -> str:
    line = " ".join(text.split())
    if not (line and line.isprintable()):
        raise ValueError("it must hold some text and no control characters")
    return line


Side = Literal["high", "low"]
Text = Annotated[str, Field(pattern=r"\S", max_length=500)]
Sentence = Annotated[Text, AfterValidator(_on_one_line)]
Word = Annotated[str, Field(pattern=r"\S", max_length=60), AfterValidator(_on_one_line)]


class TopTexts(Spec):
    """Show the texts of a corpus on which the unit goes highest, or lowest, with its value at each token."""

    side: Side = "high"
    skip: int = Field(0, ge=0)
    """How many of the strongest texts to pass over."""


class Read(Spec):
    """Show the unit's value at each token of your own texts."""

    texts: tuple[Text, ...] = Field(min_length=1, max_length=MOST_TEXTS)


class NextTokens(Spec):
    """Show the next tokens that gain and lose the most probability after a text, when the unit is pushed."""

    text: Text
    strength: float = Field(0.4, ge=-2, le=2)
    """A fraction of the residual stream's norm. A negative one pushes the unit down."""


class Generate(Spec):
    """Show the model's short replies to a prompt with the unit pushed up, pushed down, and left alone."""

    prompt: Text
    strength: float = Field(0.4, gt=0, le=2)
    """A fraction of the residual stream's norm."""


class Claim(Spec):
    """Give your one final claim about the unit. This ends the conversation."""

    meaning: Sentence
    """One sentence that is true of the texts that the unit responds to, such as: The text mentions a river."""
    side: Side = "high"
    """Whether the unit goes high or low on those texts."""
    words: tuple[Word, ...] = Field((), max_length=100)
    """Whole words or phrases, of which such a text holds at least one. List every form, such as plurals."""


class GiveUp(Spec):
    """Say that you find no meaning in the unit. This ends the conversation."""

    reason: str = ""


Experiment = TopTexts | Read | NextTokens | Generate
TOOLS: dict[str, type[Experiment | Claim | GiveUp]] = {
    "top_texts": TopTexts,
    "read": Read,
    "next_tokens": NextTokens,
    "generate": Generate,
    "claim": Claim,
    "give_up": GiveUp,
}


def tool_definitions() -> list[Record]:
    """The tools, as the `tools` of a request."""
    definitions = []
    for name, tool in TOOLS.items():
        parameters = tool.model_json_schema()
        function = {"name": name, "description": parameters.pop("description"), "parameters": parameters}
        definitions.append({"type": "function", "function": function})
    return definitions


def _fault(error: Any) -> str:
    place = ".".join(str(part)[:40] for part in error["loc"])
    return f"`{place}`: {error['msg']}" if place else error["msg"]


def parsed(call: ToolCall) -> Experiment | Claim | GiveUp:
    """A call's checked arguments."""
    if call.name not in TOOLS:
        raise BadCall(f"There is no such tool. The tools are {', '.join(TOOLS)}.")
    try:
        return TOOLS[call.name].model_validate_json(call.arguments.strip() or "{}")
    except ValidationError as error:
        raise BadCall(f"The arguments are wrong. {listing(map(_fault, error.errors()), 3)}.") from None
