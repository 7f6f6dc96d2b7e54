"""Turn prompts and replies into the exact tokens that a model sees."""

from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from trimtab.core.errors import BadInput
from trimtab.core.example import Prompt

# Some chat templates print the date, which would change every result each midnight.
# This macro hides the function that they call.
_FIXED_DATE = (
    "{%- macro strftime_now(form) -%}{{ form"
    + "".join(f" | replace('%{code}', '{date(2025, 1, 1):%{code}}')" for code in "aAbBdHIjmMpSyY")
    + " }}{%- endmacro %}\n"
)
# Some templates have no switch for thinking. For each way that they end, what skips it.
_NO_THINKING = {"<think>": "\n</think>\n\n", "<|start|>assistant": "<|channel|>final<|message|>"}
_CHANNELS = {
    "<|channel|>analysis<|message|>": "<think>",
    "<|end|><|start|>assistant<|channel|>final<|message|>": "</think>",
    "<|channel|>final<|message|>": "",
}


@dataclass(frozen=True)
class Tokens:
    """A prompt's `prompt_length` tokens, then its reply's."""

    ids: tuple[int, ...]
    prompt_length: int
    scope_start: int | None = None
    """Where an edit's `reply` scope begins, if not at the prompt's last token."""
    masked: tuple[tuple[int, int], ...] = ()
    """For an encoder, each hidden token's index and id. They are what is scored, in place of a reply."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def reply(self) -> tuple[int, ...]:
        return tuple(token for _, token in self.masked) or self.ids[self.prompt_length :]

    @property
    def predictors(self) -> list[int]:
        """The position that predicts each reply token."""
        return [index for index, _ in self.masked] or list(range(self.prompt_length - 1, len(self) - 1))

    def answered(self, reply: tuple[int, ...]) -> "Tokens":
        return Tokens(self.ids[: self.prompt_length] + reply, self.prompt_length)

    def without_last(self) -> "Tokens":
        """The positions that must be run to predict every reply token."""
        return replace(self, ids=self.ids[:-1]) if self.reply and not self.masked else self

    def first_difference(self, other: "Tokens") -> int:
        """The first index where the two differ, or this one's last if it is a prefix of the other."""
        pairs = enumerate(zip(self.ids, other.ids, strict=False))
        return next((i for i, (mine, theirs) in pairs if mine != theirs), min(len(other), len(self) - 1))


@dataclass(frozen=True)
class Encoder:
    tokenizer: Any
    system: str | None = None
    """The system prompt of the study, if any. A prompt's own is added after it."""
    bidirectional: bool = False
    thinking: bool = False
    bos: bool = False

    @property
    def has_template(self) -> bool:
        return self.tokenizer.chat_template is not None

    @cached_property
    def has_system_role(self) -> bool:
        """Some templates reject a system prompt, and some drop it without a word."""
        try:
            return self.has_template and "\u2603" in self._templated([("system", "\u2603"), ("user", "?")], False)
        except BadInput:
            return False

    def _templated(self, turns: list[tuple[str, str]], thinking: bool) -> str:
        try:
            text = self.tokenizer.apply_chat_template(
                [{"role": role, "content": content} for role, content in turns],
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=thinking,
                chat_template=_FIXED_DATE + self.tokenizer.get_chat_template(),
            )
        except TemplateError as error:
            roles = " and ".join(role for role, _ in turns)
            raise BadInput(f"The model's chat template rejects a conversation of {roles} turns: {error}") from error
        return text + "".join(
            rest for end, rest in _NO_THINKING.items() if not thinking and text.rstrip().endswith(end)
        )

    def render(self, prompt: Prompt, reply: str = "") -> str:
        """A given reply with no reasoning of its own is an answer, so the model is not left thinking before it."""
        system = "\n\n".join(filter(None, [self.system if prompt.chat else None, prompt.system]))
        (role, first), *rest = turns = [*prompt.history, ("user", prompt.text)]
        if not (prompt.chat and self.has_template):
            return "\n\n".join(filter(None, [system, *(text for _, text in turns)]))
        if system:
            turns = [("system", system), *turns] if self.has_system_role else [(role, f"{system}\n\n{first}"), *rest]
        return self._templated(turns, self.thinking and (not reply or "</think>" in reply))

    def reply_text(self, prompt: Tokens, ids: tuple[int, ...]) -> str:
        """Its reasoning stands between `<think>` and `</think>`, however the model marks it."""
        if not self.thinking:
            return self.decode(ids)
        opened = self.decode(prompt.ids[-4:], special=True).rstrip().endswith("<think>")
        text = "<think>" * opened + self.decode(ids, special=True)
        for marker, plain in _CHANNELS.items():
            text = text.replace(marker, plain)
        for token in self.tokenizer.added_tokens_decoder.values():
            text = text.replace(token.content, "") if token.special and "think>" not in token.content else text
        return text

    def encode(self, prompt: Prompt, reply: str = "") -> Tokens:
        text = self.render(prompt, reply)
        if prompt.chat and self.has_template:
            # The template writes every special token itself, so the tokenizer must add none.
            head = self._ids(text)
            return Tokens(head + self._ids(reply), len(head))
        if self.bidirectional:
            head = (self.tokenizer.cls_token_id, *self._ids(text))
            return Tokens((*head, *self._ids(reply), self.tokenizer.sep_token_id), len(head))
        if text and reply and not (text[-1].isspace() or reply[0].isspace()):
            reply = " " + reply
        head, whole = self._plain(text), self._plain(text + reply)
        if whole[: len(head)] != head:  # A token spans the boundary.
            whole = head + self._ids(reply)
        return Tokens(whole, max(len(head), 1))  # Nothing predicts the first token, so it counts as prompt.

    def scored(self, prompt: Prompt, reply: str) -> Tokens:
        """As `encode`, but an encoder has its reply hidden, or of a text with no prompt, every seventh token."""
        tokens = self.encode(prompt, reply)
        if not self.bidirectional:
            return tokens
        inner = range(tokens.prompt_length, len(tokens) - 1)
        hidden = inner if prompt.text else inner[len(inner) // 2 % 7 :: 7]
        ids = tuple(self.tokenizer.mask_token_id if i in hidden else token for i, token in enumerate(tokens.ids))
        return Tokens(ids, len(ids), masked=tuple((i, tokens.ids[i]) for i in hidden))

    @property
    def first_token(self) -> int:
        """A special token to put before a plain text, since a sequence's first has an outsize norm."""
        names = ("cls_token_id", "bos_token_id", "eos_token_id")
        return next(token for name in names if (token := getattr(self.tokenizer, name)) is not None)

    def spanned(self, text: str, span: tuple[int, int]) -> tuple[Tokens, range]:
        """A plain text, and the tokens that overlap some of its characters."""
        found = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        inside = [i + 1 for i, (start, end) in enumerate(found["offset_mapping"]) if start < span[1] and end > span[0]]
        if not inside:
            raise BadInput(f"The tokenizer has no token for {text[slice(*span)]!r} in {text[:60]!r}.")
        last = [self.tokenizer.sep_token_id] * self.bidirectional
        return Tokens((self.first_token, *found["input_ids"], *last), 1), range(inside[0], inside[-1] + 1)

    def decode(self, ids: tuple[int, ...], *, special: bool = False) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def _ids(self, text: str) -> tuple[int, ...]:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _plain(self, text: str) -> tuple[int, ...]:
        """The text after a beginning-of-text token if the tokenizer adds one, and with no end-of-text token."""
        ids, bos = self._ids(text), self.tokenizer.bos_token_id
        adds_bos = bos is not None and (self.bos or self.tokenizer.encode("a")[0] == bos)
        return (bos, *ids) if adds_bos and ids[:1] != (bos,) else ids
