"""What a model is shown, and what it says back."""

from dataclasses import dataclass, replace
from typing import Literal

Where = Literal["system", "user"]
Turns = Literal["all", "user", "assistant"]
"""Whose turns of a conversation are meant."""

_STRAIGHT = str.maketrans("\u2018\u2019\u02bc\u201c\u201d", "'''\"\"")


def straightened(text: str) -> str:
    """With plain quotes in place of curly ones."""
    return text.translate(_STRAIGHT)


@dataclass(frozen=True)
class Prompt:
    """A user's turn, or with `chat` off, plain text to be continued."""

    text: str
    chat: bool = True
    system: str | None = None
    history: tuple[tuple[str, str], ...] = ()
    """The role and text of each turn before this one."""

    def told(self, words: str, where: Where) -> "Prompt":
        """With an instruction added. Plain text has no user's turn, so it gets only a preface."""
        if where == "user" and self.chat:
            return replace(self, text=f"{self.text}\n\n{words}")
        return replace(self, system=f"{self.system}\n\n{words}" if self.system else words)


@dataclass(frozen=True)
class Example:
    """One side of a contrast. A plain statement is the `reply` to an empty plain prompt."""

    id: str
    group: str
    prompt: Prompt
    reply: str
    label: bool
    """Whether the example shows the concept."""
    span: tuple[int, int] | None = None
    """The characters of a plain text that the label is about, if not all."""


def as_plain(example: Example) -> Example:
    """The example as one text with no chat template, in which each turn is a paragraph."""
    earlier = [text for _, text in example.prompt.history]
    turns = filter(None, [*earlier, example.prompt.text, example.reply])
    no_prompt = Prompt("", chat=False, system=example.prompt.system)
    return replace(example, prompt=no_prompt, reply="\n\n".join(turns))


@dataclass(frozen=True)
class Pair:
    """Two replies to one prompt: `positive` shows the behaviour and `negative` does not."""

    positive: str
    negative: str


@dataclass(frozen=True)
class Case:
    """A distinct prompt that edits are judged on."""

    id: str
    group: str
    prompt: Prompt
    pairs: tuple[Pair, ...] = ()
    references: tuple[str, ...] = ()
    """The prompt's distinct reference answers, where the study names a column of them."""


@dataclass(frozen=True)
class Reply:
    """Generated text. `tokens` includes the end-of-turn token if the model reached it."""

    text: str
    tokens: tuple[int, ...]
    cut_off: bool = False
    """Whether it reached the limit on tokens before the model ended its turn."""
