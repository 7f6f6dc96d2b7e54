"""Write a prompt and its reply as the one text that a model sees.

A chat is the template's generation prompt followed by the reply as the template would write it. Rendering the finished
conversation in one call would not do, because many templates then drop the reply's reasoning or the system prompt.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from trimtab.core.example import Prompt
from trimtab.model.chat_template import ChatTemplate, Turn
from trimtab.model.reasoning import (
    HARMONY,
    Markers,
    SplitReply,
    ends_inside_reasoning,
    markers_named_in,
    markers_opened_by,
    split_reply,
)

Annotate = Callable[[str, str], str]
"""Given a role and something that it says, returns the text to write in its place."""

_HARMONY_GENERATION_PROMPT = "<|start|>assistant"


def unannotated(role: str, text: str) -> str:
    return text


@dataclass(frozen=True)
class Rendered:
    """A conversation, up to the end of its reply."""

    prompt: str
    """The text that the model would be given in order to write such a reply."""
    before_reply: str
    """The prompt, and whatever must stand between it and the reply, such as the space after `Assistant:`."""
    reply: str = ""

    @property
    def text(self) -> str:
        return self.before_reply + self.reply


def render_plain(prompt: Prompt, reply: str, annotate: Annotate) -> Rendered:
    """With no template, turns are paragraphs, and the reply follows the last one after a space."""
    turns = [annotate(role, text) for role, text in (*prompt.history, ("user", prompt.text))]
    text = "\n\n".join(filter(None, [prompt.system, *turns]))
    needs_space = text and reply and not (text[-1].isspace() or reply[0].isspace())
    return Rendered(text, f"{text} " if needs_space else text, annotate("assistant", reply))


@dataclass(frozen=True)
class ChatRenderer:
    template: ChatTemplate
    vocabulary_markers: Sequence[Markers]
    """The reasoning markers that the tokenizer has tokens for."""

    @cached_property
    def markers(self) -> list[Markers]:
        """Every pair that this model may put around reasoning. It is written with the first."""
        generation_prompt = self.template.generation_prompt(thinking=True)
        found = [*markers_opened_by(generation_prompt), *self._markers_in_layout()]
        if generation_prompt.rstrip().endswith(_HARMONY_GENERATION_PROMPT):
            found.append(HARMONY)
        found += [*markers_named_in(self.template.source), *self.vocabulary_markers]
        return list(dict.fromkeys(found))

    def _markers_in_layout(self) -> list[Markers]:
        """What the template itself writes around reasoning, whether or not that looks like a tag."""
        layout = self.template.reasoning_layout
        if layout is None:
            return []
        named = markers_named_in(layout.after)
        if named or not layout.before.strip():
            return named
        answer = self._continuation(self.template.generation_prompt(thinking=False)) or ""
        return [Markers(layout.before.strip(), layout.after.strip(), answer.strip())]

    def prompt(self, prompt: Prompt, thinking: bool, annotate: Annotate) -> str:
        """The text that the model is given in order to write a reply."""
        turns = [self._turn(role, text, annotate) for role, text in (*prompt.history, ("user", prompt.text))]
        has_system_turn = prompt.system and self.template.has_system_role
        needs_user_first = (prompt.system and not has_system_turn) or not self.template.lets_assistant_begin
        if turns[0].role == "assistant" and needs_user_first:
            turns.insert(0, Turn("user", ""))
        if prompt.system and has_system_turn:
            turns.insert(0, Turn("system", prompt.system))
        elif prompt.system:
            turns[0] = Turn("user", "\n\n".join(filter(None, [prompt.system, turns[0].text])))
        text = self.template.prompt(turns, thinking)
        return text if thinking else text + self._skip_reasoning

    def has_reasoning(self, reply: str) -> bool:
        return bool(self.markers and split_reply(reply, self.markers).reasoning)

    def with_reply(self, prompt_text: str, reply: str, annotate: Annotate) -> Rendered:
        """Add a given reply to a prompt that was rendered with thinking on if, and only if, the reply has reasoning."""
        split = self._split(reply)
        if split.reasoning:
            return self._with_reasoning(prompt_text, split, annotate)
        answer = annotate("assistant", split.answer)
        # A template would take what comes before a closing marker for reasoning, and might drop it.
        if not any(markers.closing in answer for markers in self.markers):
            answer = self.template.as_written(answer)
        replaced, separator = self._separator
        return Rendered(prompt_text, prompt_text.removesuffix(replaced) + separator, answer)

    def _with_reasoning(self, prompt_text: str, split: SplitReply, annotate: Annotate) -> Rendered:
        own, layout = self.markers[0], self.template.reasoning_layout
        reasoning, answer = annotate("assistant", split.reasoning), annotate("assistant", split.answer)
        if layout:
            opening, closing = layout.before, layout.after
            reasoning, answer = reasoning.strip(), self.template.as_written(answer.lstrip())
        elif ends_inside_reasoning(prompt_text, self.markers):
            opening, closing = "", own.closing
            reasoning = reasoning.lstrip() if prompt_text[-1].isspace() else reasoning
        else:
            prompt_text = self._empty_block.sub("", prompt_text)
            replaced, separator = self._separator
            space = separator if separator.isspace() and not replaced else ""
            opening, closing = space + own.opening, own.closing
        return Rendered(prompt_text, prompt_text + opening, reasoning + closing + answer if split.closed else reasoning)

    def _split(self, reply: str) -> SplitReply:
        """To a model that has no markers, a reply's reasoning is text like any other."""
        if not self.markers:
            return SplitReply("", reply)
        split = split_reply(reply, self.markers)
        if split.reasoning and split.closed and self.markers[0].closing not in reply:
            # The line breaks around another model's markers belong to that model's form.
            line_break = self.markers[0].line_break
            return SplitReply(line_break + split.reasoning.strip() + line_break, split.answer.lstrip())
        return split

    def _turn(self, role: str, text: str, annotate: Annotate) -> Turn:
        """An earlier reply's reasoning is handed over in the model's own form, for the template to keep or drop."""
        split = self._split(text) if role == "assistant" else SplitReply("", text)
        if not split.reasoning:
            return Turn(role, annotate(role, split.answer))
        reasoning, answer = annotate(role, split.reasoning), annotate(role, split.answer)
        own = self.markers[0]
        if self.template.reasoning_layout or own.answer:
            return Turn(role, answer.lstrip(), reasoning.strip())
        return Turn(role, own.opening + reasoning + own.closing + answer)

    def _continuation(self, generation_prompt: str) -> str | None:
        """What a finished conversation has between this text and the answer. None if it does not hold this text."""
        finished = self.template.before_answer
        if finished is None or not finished.startswith(generation_prompt):
            return None
        return finished.removeprefix(generation_prompt)

    def _opens_block(self, text: str) -> bool:
        return any(markers.opening in text for markers in self.markers)

    @cached_property
    def _skip_reasoning(self) -> str:
        """What makes the model answer at once, where the template's own switch does not do that."""
        if not self.markers:
            return ""
        generation_prompt = self.template.generation_prompt(thinking=False)
        continuation = self._continuation(generation_prompt) or ""
        if ends_inside_reasoning(generation_prompt, self.markers):
            closing = self.markers[0].closing
            return continuation if closing in continuation else f"\n{closing}\n\n"
        if continuation.strip() and not self._opens_block(continuation):
            return continuation
        return HARMONY.answer if generation_prompt.rstrip().endswith(_HARMONY_GENERATION_PROMPT) else ""

    @cached_property
    def _separator(self) -> tuple[str, str]:
        """The white space that ends a prompt, and what a finished conversation has in its place before the answer."""
        ending = self.template.generation_prompt(thinking=False) + self._skip_reasoning
        separator = self._continuation(ending.rstrip())
        # Some templates put an empty block into a finished reply, which the model does not see when it writes one.
        if separator is None or self._opens_block(separator):
            return "", ""
        return ending.removeprefix(ending.rstrip()), separator

    @cached_property
    def _empty_block(self) -> re.Pattern[str]:
        """Matches the empty block that ends the prompts of a template whose thinking cannot be switched on."""
        own = self.markers[0]
        return re.compile(rf"({re.escape(own.opening)}\s*)?{re.escape(own.closing)}\s*\Z")
