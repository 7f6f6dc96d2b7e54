"""Turn prompts and replies into the exact tokens that a model sees, and tokens back into text."""

import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any

from trimtab.core.errors import BadInput
from trimtab.core.example import Prompt
from trimtab.model.chat_template import ChatTemplate
from trimtab.model.reasoning import STANDARD, Markers, ends_inside_reasoning, markers_named_in, standardised
from trimtab.model.rendering import Annotate, ChatRenderer, Rendered, render_plain, unannotated

_WORD_START = "\u2581"
"""How SentencePiece spells a space."""
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_TOKENS_OF_AN_OPENING = 64
"""Enough of a prompt's last tokens to hold an opening marker, even one that is spelled byte by byte."""
_CONVERSATIONS_REMEMBERED = 8192
_MOST_CHARACTERS_REMEMBERED = 500
"""The tokens of a longer conversation are not remembered, which bounds the memory that they take."""


def _shared_length(first: tuple[int, ...], second: tuple[int, ...]) -> int:
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:
        return shorter
    return next(index for index in range(shorter) if first[index] != second[index])


@dataclass(frozen=True)
class Tokens:
    """A prompt's `prompt_length` tokens, then its reply's. A token that spans the two belongs to the reply."""

    ids: tuple[int, ...]
    prompt_length: int
    scope_start: int | None = None
    """Where an edit's `reply` scope begins, if not at the prompt's last token."""
    masked: tuple[tuple[int, int], ...] = ()
    """For an encoder, each hidden token's index and id. They are what is scored, in place of a reply."""
    prompt_alone: Callable[[], "Tokens"] | None = field(default=None, compare=False, repr=False)
    """Encodes the prompt with no reply given. Those tokens can differ from the ones that stand before this reply."""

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
        """The prompt as the model is given it to write from, and then the tokens that it wrote."""
        prompt = self.prompt_alone().ids if self.prompt_alone else self.ids[: self.prompt_length]
        return Tokens(prompt + reply, len(prompt))

    def without_last(self) -> "Tokens":
        """The positions that must be run to predict every reply token."""
        return replace(self, ids=self.ids[:-1]) if self.reply and not self.masked else self

    def shared_length(self, other: "Tokens") -> int:
        """How many tokens the two have in common at their start."""
        return _shared_length(self.ids, other.ids)

    def first_difference(self, other: "Tokens") -> int:
        """The first index where the two differ, or this one's last if it is a prefix of the other."""
        return min(self.shared_length(other), len(self) - 1)

    def answer_index(self, other: "Tokens") -> int:
        """The first token of this reply that sets it apart from the other reply to the same prompt."""
        index = self.first_difference(other)
        # Two plain texts can differ at their first token, which counts as prompt only because nothing predicts it.
        return min(max(index, self.prompt_length), len(self) - 1) if index else 0

    def up_to_fork(self, other: "Tokens") -> "Tokens":
        """These tokens, up to the one where the model chooses between this reply and the other.

        Where only one reply shares a token with the prompt, the choice is made at that token for both. Where the
        prompts differ before that, as they can when only one reply has reasoning, it is made at each reply's start.
        """
        start = min(self.prompt_length, other.prompt_length)
        if self.shared_length(other) < start:
            start = self.prompt_length
        fork = max(self.first_difference(other), start)
        return replace(self, ids=self.ids[: fork + 1], prompt_length=start)


@dataclass(frozen=True)
class Encoder:
    """A model's tokenizer and chat template, with the study's settings for them."""

    tokenizer: Any
    system: str | None = None
    """The system prompt of the study, if any. A prompt's own is added after it."""
    bidirectional: bool = False
    thinking: bool = False
    bos: bool = False
    template: bool = True
    """Whether to use the model's chat template, if it has one."""

    @property
    def has_template(self) -> bool:
        return self.template and self.tokenizer.chat_template is not None

    @property
    def has_system_role(self) -> bool:
        return self.has_template and self._chat.template.has_system_role

    def uses_template(self, prompt: Prompt) -> bool:
        return prompt.chat and self.has_template

    def render(self, prompt: Prompt, reply: str = "", annotate: Annotate = unannotated) -> str:
        """The whole conversation, up to the end of the reply. With no reply, it is the text to generate from."""
        return self._rendered(prompt, reply, annotate).text

    def encode(self, prompt: Prompt, reply: str = "") -> Tokens:
        """The tokens of the whole conversation, which is tokenized as one text."""
        characters = len(prompt.system or "") + len(prompt.text) + len(reply)
        if prompt.history or characters > _MOST_CHARACTERS_REMEMBERED:
            return self.encode_anew(prompt, reply)
        return self._remembered(prompt, reply)

    @cached_property
    def _remembered(self) -> Callable[[Prompt, str], Tokens]:
        """A study encodes each row several times: to check its length, to read activations and to try edits."""
        return lru_cache(_CONVERSATIONS_REMEMBERED)(self.encode_anew)

    def encode_anew(self, prompt: Prompt, reply: str = "") -> Tokens:
        """As `encode`, but nothing is remembered, as a server or a benchmark needs."""
        rendered, templated = self._rendered(prompt, reply), self.uses_template(prompt)
        ids, prompt_length = self._tokenized(rendered.text, rendered.prompt, templated)
        if self.bidirectional and not templated:
            return Tokens((*ids, self.tokenizer.sep_token_id), prompt_length)
        if reply and prompt_length:
            return Tokens(ids, prompt_length, prompt_alone=partial(self.encode, prompt))
        return Tokens(ids, max(prompt_length, 1))  # Nothing predicts the first token, so it counts as prompt.

    def finished(self, prompt: Prompt, reply: str) -> Tokens:
        """As `encode`, with the token that ends the reply. A model that is trained without it never stops."""
        tokens = self.encode(prompt, reply)
        ending = self._end_of_turn if self.uses_template(prompt) else self._end_of_text
        return replace(tokens, ids=tokens.ids + ending)

    @cached_property
    def _end_of_turn(self) -> tuple[int, ...]:
        """What the template writes after an answer, up to its first special token."""
        ids = self.text_ids(self._chat.template.after_answer)
        last = next((index for index, token in enumerate(ids) if token in self._special_tokens), None)
        return self._end_of_text if last is None else ids[: last + 1]

    @property
    def _end_of_text(self) -> tuple[int, ...]:
        eos = self.tokenizer.eos_token_id
        return () if eos is None else (eos,)

    def text_ids(self, text: str) -> tuple[int, ...]:
        """The tokens of a text by itself, with no template and no special tokens."""
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def opening(self, prompt: Prompt, words: str) -> Tokens:
        """A conversation whose reply is the first token of these words.

        What must come before that token, such as a space that is a token of its own, is counted as prompt.
        """
        tokens, rendered = self.encode(prompt, words), self._rendered(prompt, words)
        _, first = self._tokenized(rendered.text, rendered.before_reply, self.uses_template(prompt))
        if not tokens.prompt_length < first < len(tokens):
            return replace(tokens, ids=tokens.ids[: tokens.prompt_length + 1])
        return replace(tokens, ids=tokens.ids[: first + 1], prompt_length=first, scope_start=tokens.prompt_length - 1)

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
        found = self._with_offsets(text)
        inside = [i + 1 for i, (start, end) in enumerate(found["offset_mapping"]) if start < span[1] and end > span[0]]
        if not inside:
            raise BadInput(f"The tokenizer has no token for {text[slice(*span)]!r} in {text[:60]!r}.")
        last = [self.tokenizer.sep_token_id] * self.bidirectional
        return Tokens((self.first_token, *found["input_ids"], *last), 1), range(inside[0], inside[-1] + 1)

    @cached_property
    def _with_offsets(self) -> Callable[[str], Any]:
        """The spans of a text follow one another, so the last few texts are remembered."""
        tokenize = partial(self.tokenizer, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return lru_cache(maxsize=4)(tokenize)

    def reply_text(self, prompt: Tokens, ids: tuple[int, ...]) -> str:
        """A generated reply. Its reasoning stands between `<think>` and `</think>`, however the model marks it."""
        shown = tuple(token for token in ids if token not in self._hidden_tokens)
        text = standardised(self._decoded(shown, special=True), self._markers)
        for token in self._marker_tokens.values():
            text = text if token in (STANDARD.opening, STANDARD.closing) else text.replace(token, "")
        prompt_end = self._decoded(prompt.ids[-_TOKENS_OF_AN_OPENING:], special=True)
        return STANDARD.opening + text if ends_inside_reasoning(prompt_end, [*self._markers, STANDARD]) else text

    @cached_property
    def rewrites_markers(self) -> bool:
        """Whether `reply_text` puts the standard markers of reasoning in the place of the model's own."""
        return any(markers != STANDARD for markers in self._markers)

    def control_token_in(self, text: str) -> str | None:
        """A special token that a text spells out, and that would so reach the model as that token and not as text."""
        spellings = (self._special_tokens.get(token) for token in self._hidden_tokens)
        return next((spelling for spelling in spellings if spelling and spelling in text), None)

    def decode(self, ids: tuple[int, ...], *, special: bool = False) -> str:
        """With `special`, it is all that the model sees: special tokens, and a space that begins the first token."""
        if not (special and ids and self._spelling(ids[0]).startswith(_WORD_START)):
            return self._decoded(ids, special)
        # SentencePiece drops the space that begins a text, so the tokens are decoded after another one.
        return self._decoded((ids[0], *ids), special).removeprefix(self._decoded(ids[:1], special))

    def token_label(self, token: int) -> str:
        """One token's text. A token that is a byte, or part of a character, is shown as the vocabulary spells it."""
        spelling, text = self._spelling(token), self.decode((token,), special=True)
        if _BYTE_TOKEN.fullmatch(spelling):
            return spelling
        return f"<{spelling}>" if "\ufffd" in text or not text else text

    def _rendered(self, prompt: Prompt, reply: str, annotate: Annotate = unannotated) -> Rendered:
        prompt = self._with_system(prompt)
        if not self.uses_template(prompt):
            return render_plain(prompt, reply, annotate)
        # A given reply sets the switch, so an answer never lies in an open block, nor reasoning after a closed one.
        thinking = self._chat.has_reasoning(reply) if reply else self.thinking
        text = self._chat_prompt(prompt, thinking, annotate)
        return self._chat.with_reply(text, reply, annotate) if reply else Rendered(text, text)

    def _with_system(self, prompt: Prompt) -> Prompt:
        if not (self.system and prompt.chat):
            return prompt
        return replace(prompt, system="\n\n".join(filter(None, [self.system, prompt.system])))

    @cached_property
    def _chat(self) -> ChatRenderer:
        return ChatRenderer(ChatTemplate(self.tokenizer), self._vocabulary_markers)

    @cached_property
    def _chat_prompt(self) -> Callable[[Prompt, bool, Annotate], str]:
        """The replies of a pair follow one another, so the last few prompts are remembered."""
        return lru_cache(maxsize=4)(self._chat.prompt)

    def _tokenized(self, text: str, start: str, templated: bool) -> tuple[tuple[int, ...], int]:
        """A text's tokens, and how many of them lie within its `start`."""
        found = self.tokenizer(text, add_special_tokens=False, return_attention_mask=False, verbose=False)
        ids = tuple(found["input_ids"])
        count = len(ids) if start == text else self._count_within(found, start)
        if templated:  # The template writes every special token itself.
            return ids, count
        first = (self.tokenizer.cls_token_id,) if self.bidirectional else self._bos_ids
        if not self.bidirectional and ids[:1] == first:
            return ids, max(count, len(first))
        return first + ids, len(first) + count

    def _count_within(self, found: Any, start: str) -> int:
        """How many of the tokens that the tokenizer found lie within the given start of their text."""
        ids, count = found["input_ids"], 0
        if found.is_fast:
            count = bisect_right(range(len(ids)), len(start), key=lambda index: found.token_to_chars(index).end)
            if count == len(ids) or found.token_to_chars(count).start >= len(start):
                return count
        # Some tokenizers give no offsets. In others, a special token's offsets take in the white space after it.
        return max(count, _shared_length(self.text_ids(start), tuple(ids)))

    @cached_property
    def _bos_ids(self) -> tuple[int, ...]:
        """The beginning-of-text token, if the tokenizer adds one or the study asks for it."""
        bos = self.tokenizer.bos_token_id
        return (bos,) if bos is not None and (self.bos or self.tokenizer.encode("a")[0] == bos) else ()

    @cached_property
    def _vocabulary_markers(self) -> list[Markers]:
        vocabulary = self.tokenizer.get_vocab()
        return markers_named_in("\n".join(sorted(vocabulary, key=vocabulary.get)))

    @property
    def _markers(self) -> list[Markers]:
        return self._chat.markers if self.has_template else self._vocabulary_markers

    @cached_property
    def _special_tokens(self) -> dict[int, str]:
        added = self.tokenizer.added_tokens_decoder
        return {index: token.content for index, token in added.items() if token.special}

    @cached_property
    def _marker_tokens(self) -> dict[int, str]:
        """The special tokens that reasoning markers are written with."""
        written = "\n".join(f"{markers.opening}\n{markers.closing}\n{markers.answer}" for markers in self._markers)
        return {index: token for index, token in self._special_tokens.items() if token in written}

    @cached_property
    def _hidden_tokens(self) -> set[int]:
        return {*self._special_tokens, *self.tokenizer.all_special_ids} - self._marker_tokens.keys()

    def _spelling(self, token: int) -> str:
        """Empty for an id that the model has and the tokenizer does not."""
        return self.tokenizer.convert_ids_to_tokens(token) or ""

    def _decoded(self, ids: tuple[int, ...], special: bool) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=not special, clean_up_tokenization_spaces=False)
