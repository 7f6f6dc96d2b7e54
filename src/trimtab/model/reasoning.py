"""Find the markers that a model puts around its reasoning, and tell a reply's reasoning from its answer.

Each family of models has its own markers. Outside the engine, reasoning always stands between `<think>` and `</think>`,
which are called the standard markers here.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Markers:
    """The texts that open and close a block of reasoning."""

    opening: str
    closing: str
    answer: str = ""
    """What comes before an answer that has no reasoning, in a model that writes the two as separate messages."""
    line_break: str = ""
    """What the model writes on each side of the reasoning, inside the markers."""


STANDARD = Markers("<think>", "</think>")
HARMONY = Markers(
    opening="<|channel|>analysis<|message|>",
    closing="<|end|><|start|>assistant<|channel|>final<|message|>",
    answer="<|channel|>final<|message|>",
)
"""The channels of gpt-oss."""

# These pairs are not an opening and a closing tag, so each is known by a token that it is written with.
_KNOWN_BY_TOKEN = {
    "<|channel|>": HARMONY,
    "<channel|>": Markers("<|channel>thought", "<channel|>", line_break="\n"),
    "<|END_THINKING|>": Markers("<|START_THINKING|>", "<|END_THINKING|>"),
    "<|end_of_thought|>": Markers("<|begin_of_thought|>", "<|end_of_thought|>"),
}

_REASONING_TAG = re.compile(
    r"(?P<left><\|?|\[|◁)(?P<slash>/?)(?P<right>(?:\w+[:_])?(?:think|thinking|thought|reasoning)(?:\|?>|\]|▷))", re.I
)
"""Tags such as `<think>`, `</seed:think>` and `[THINK]`. They count where a model's own files name them."""
_THINK_TAG = re.compile(r"<(/?)\w+:think>|\[(/?)THINK\]|◁(/?)think▷")
"""The tags that mark reasoning whichever model wrote them."""


def _markers_of(tag: re.Match[str]) -> Markers:
    return Markers(opening=f"{tag['left']}{tag['right']}", closing=f"{tag['left']}/{tag['right']}")


def markers_named_in(text: str) -> list[Markers]:
    """The pairs whose closing marker occurs in a text, such as a template's source or a list of tokens."""
    tags = [_markers_of(tag) for tag in _REASONING_TAG.finditer(text) if tag["slash"]]
    known = [markers for token, markers in _KNOWN_BY_TOKEN.items() if token in text]
    return list(dict.fromkeys([*tags, *known]))


def markers_opened_by(text: str) -> list[Markers]:
    """The pair whose opening tag ends a text, if there is one."""
    end = len(text.rstrip())
    return [_markers_of(tag) for tag in _REASONING_TAG.finditer(text) if tag.end() == end and not tag["slash"]]


def ends_inside_reasoning(text: str, known: Sequence[Markers]) -> bool:
    """Whether the last thing in a prompt is an opening marker, so that its reply begins as reasoning."""
    return text.rstrip().endswith(tuple(markers.opening for markers in known))


def standardised(text: str, known: Sequence[Markers] = ()) -> str:
    """The text with the standard markers in place of a model's `known` ones and of other families' think tags."""
    for markers in known:
        text = text.replace(markers.closing, STANDARD.closing).replace(markers.opening, STANDARD.opening)
        if markers.answer:
            text = text.replace(markers.answer, "")
    return _THINK_TAG.sub(lambda tag: STANDARD.closing if any(tag.groups()) else STANDARD.opening, text)


@dataclass(frozen=True)
class SplitReply:
    """A reply's reasoning and its answer, without the markers."""

    reasoning: str
    answer: str
    closed: bool = True
    """False for a reply that stops inside its reasoning."""


def split_reply(reply: str, known: Sequence[Markers]) -> SplitReply:
    """Split off the block of reasoning that a reply begins with. A reply with no such block is all answer.

    The opening marker may be missing, as it is in the output of a model whose template opens the block.
    """
    text = standardised(reply, known)
    block, closing, answer = text.partition(STANDARD.closing)
    before, opening, reasoning = block.partition(STANDARD.opening)
    if not opening and not closing:
        return SplitReply("", text)
    if not opening:
        reasoning = before
    elif before.strip():
        return SplitReply("", reply)
    if not reasoning.strip():
        return SplitReply("", answer.lstrip())
    return SplitReply(reasoning, answer, closed=bool(closing))
