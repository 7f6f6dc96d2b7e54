"""Run a model's chat template, and learn from short probe conversations how it writes each kind of turn."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from trimtab.core.errors import BadInput

# Some chat templates print the date, which would change every result each midnight.
# This macro hides the function that they call.
_FIXED_DATE = (
    "{%- macro strftime_now(form) -%}{{ form"
    + "".join(f" | replace('%{code}', '{date(2025, 1, 1):%{code}}')" for code in "aAbBdHIjmMpSyY")
    + " }}{%- endmacro %}\n"
)


@dataclass(frozen=True)
class Turn:
    role: str
    text: str
    reasoning: str = ""
    """An assistant's reasoning, for a template that takes it apart from the text."""


# The probes are digits, which no template holds and no change of case or escaping alters.
_SYSTEM = Turn("system", "7310459261")
_QUESTION = Turn("user", "7310459262")
_ANSWER = Turn("assistant", "7310459263")
_REASONING = "7310459264"
_UNTIDY_ANSWER = " \n a\r\n\n  b\t<c> & \"d\" 'é' \n "


@dataclass(frozen=True)
class ReasoningLayout:
    """What a template writes around the reasoning of a conversation's last reply."""

    before: str
    """From the end of the generation prompt to the reasoning."""
    after: str
    """From the reasoning to the answer."""


@dataclass(frozen=True)
class ChatTemplate:
    """The generation prompt is what a template writes after the user's last words, to ask for a reply."""

    tokenizer: Any

    @cached_property
    def source(self) -> str:
        try:
            return self.tokenizer.get_chat_template()
        except ValueError as error:
            raise BadInput(
                "The model has several chat templates, and none is the default. "
                "Save the one to use as chat_template.jinja in the model's folder."
            ) from error

    def prompt(self, turns: Sequence[Turn], thinking: bool) -> str:
        """The turns, and then the generation prompt."""
        return self._render(turns, self._roles_with_parts, thinking)

    def generation_prompt(self, thinking: bool) -> str:
        return self._probe([_QUESTION], self._roles_with_parts, thinking).rpartition(_QUESTION.text)[2]

    @cached_property
    def has_system_role(self) -> bool:
        """Some templates reject a system prompt, and some drop it without a word."""
        return _SYSTEM.text in self._probe([_SYSTEM, _QUESTION], self._roles_with_parts)

    @cached_property
    def lets_assistant_begin(self) -> bool:
        """Some templates insist that a conversation begins with the user."""
        return _ANSWER.text in self._probe([_ANSWER, _QUESTION], self._roles_with_parts)

    @property
    def drops_user_text(self) -> bool:
        """Whether the template accepts a user's turn and leaves out what it says."""
        text = self._probe([_QUESTION], self._roles_with_parts)
        return bool(text) and _QUESTION.text not in text

    @cached_property
    def before_answer(self) -> str | None:
        """What stands between the user's last words and the answer in a finished conversation, if it has both."""
        before, answer, _ = self._finished(_ANSWER).partition(_ANSWER.text)
        return before if answer else None

    @cached_property
    def reasoning_layout(self) -> ReasoningLayout | None:
        """None for a template that does not write a reply's reasoning after its generation prompt."""
        text = self._finished(Turn("assistant", _ANSWER.text, _REASONING), thinking=True)
        before, _, rest = text.partition(_REASONING)
        after, answer, _ = rest.partition(_ANSWER.text)
        generation_prompt = self.generation_prompt(thinking=True)
        if not answer or not after.strip() or not before.startswith(generation_prompt):
            return None
        return ReasoningLayout(before.removeprefix(generation_prompt), after)

    def as_written(self, answer: str) -> str:
        """An answer as the template writes it. Many templates trim it, for example."""
        return answer if self._copies_answers else self._written(answer)

    @cached_property
    def _copies_answers(self) -> bool:
        """Whether even an untidy answer comes out unchanged, which saves running the template on each one."""
        return self._written(_UNTIDY_ANSWER) == _UNTIDY_ANSWER

    @cached_property
    def after_answer(self) -> str:
        """What follows the answer in a finished conversation."""
        return self._finished(_ANSWER).partition(_ANSWER.text)[2]

    def _written(self, answer: str) -> str:
        if self.before_answer is None:
            return answer
        text = self._finished(Turn("assistant", answer))
        if not (text.startswith(self.before_answer) and text.endswith(self.after_answer)):
            return answer
        return text.removeprefix(self.before_answer).removesuffix(self.after_answer)

    def _finished(self, reply: Turn, thinking: bool = False) -> str:
        """All that follows the user's words in a conversation of one question and this reply."""
        text = self._probe([_QUESTION, reply], self._roles_with_parts, thinking)
        return text.partition(_QUESTION.text)[2]

    @cached_property
    def _roles_with_parts(self) -> frozenset[str]:
        """The roles whose text the template writes only when it is given as a list of parts, as for vision models."""
        roles: frozenset[str] = frozenset()
        for turn, turns in ((_QUESTION, [_QUESTION]), (_SYSTEM, [_SYSTEM, _QUESTION]), (_ANSWER, [_QUESTION, _ANSWER])):
            with_parts = roles | {turn.role}
            if turn.text not in self._probe(turns, roles) and turn.text in self._probe(turns, with_parts):
                roles = with_parts
        return roles

    def _probe(self, turns: Sequence[Turn], roles_with_parts: frozenset[str], thinking: bool = False) -> str:
        """The rendered turns, or nothing if the template rejects them."""
        try:
            return self._render(turns, roles_with_parts, thinking)
        except BadInput:
            return ""

    def _render(self, turns: Sequence[Turn], roles_with_parts: frozenset[str], thinking: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                [_message(turn, roles_with_parts) for turn in turns],
                chat_template=_FIXED_DATE + self.source,
                tokenize=False,
                add_generation_prompt=turns[-1].role != "assistant",
                # Templates have two names for the switch.
                enable_thinking=thinking,
                thinking=thinking,
            )
        except (TemplateError, TypeError) as error:
            roles = " and ".join(turn.role for turn in turns)
            raise BadInput(f"The model's chat template rejects a conversation of {roles} turns: {error}") from error


def _message(turn: Turn, roles_with_parts: frozenset[str]) -> dict[str, Any]:
    message: dict[str, Any] = {"role": turn.role, "content": turn.text}
    if turn.role in roles_with_parts:
        message["content"] = [{"type": "text", "text": turn.text}]
    if turn.reasoning:
        message["reasoning_content"] = turn.reasoning  # transformers copies it to the other names in use.
    return message
