"""Turn a reply's tokens into text as they come, so that the pieces add up to the text of the whole reply."""

import re
from collections.abc import Sequence

from trimtab.model.tokens import Encoder, Tokens

_LONGEST_WINDOW, _SHORTEST_WINDOW = 128, 32
"""Only the last tokens are decoded each time, so that a token costs the same in a reply of any length."""
_UNFINISHED = re.compile(r"(?:\ufffd+|(?:</?\w*:?\w*|\[/?[A-Z]*|◁/?\w*))\Z")
"""The first bytes of a character, or what may become another model's tag for reasoning, which would be rewritten."""
_TOKENS_OF_A_MARKER = 8


class ReplyText:
    """A reply so far. It ends just before the first of the `stop_texts` that the model writes."""

    def __init__(self, encoder: Encoder, prompt: Tokens, stop_texts: Sequence[str]) -> None:
        self._encoder = encoder
        self._prompt = prompt
        self._stop_texts = stop_texts
        self.tokens: list[int] = []
        self.text = ""
        self.stopped = False
        """Whether the model has written one of the stop texts."""
        self._window_start = 0
        self._before_window = ""
        self._skipped = 0
        """The characters at the start of the window's text that `_before_window` stands for."""
        self._lengths = [0]
        """The length of the text after each number of tokens."""
        self._given = 0

    def _decoded(self, start: int) -> str:
        return self._encoder.reply_text(self._prompt, tuple(self.tokens[start:]))

    def _move_the_window(self) -> None:
        """A window's first characters may differ from the whole text's, so only its later half is relied on."""
        start = len(self.tokens) - _SHORTEST_WINDOW
        window = self._decoded(start)
        skipped = len(window) // 2
        if self.text.endswith(window[skipped:]):
            self._before_window = self.text.removesuffix(window[skipped:])
            self._window_start, self._skipped = start, skipped

    def add(self, token: int) -> None:
        self.tokens.append(token)
        self.text = self._before_window + self._decoded(self._window_start)[self._skipped :]
        if len(self.tokens) - self._window_start > _LONGEST_WINDOW:
            self._move_the_window()
        stops = [at for stop in self._stop_texts if (at := self.text.find(stop, self._given)) >= 0]
        if stops:
            self.text, self.stopped = self.text[: min(stops)], True
        self._lengths.append(len(self.text))

    def _settled(self) -> int:
        """How many characters no later token can change, or make part of a stop text."""
        end = len(self.text)
        if self._encoder.rewrites_markers:
            end = min(self._lengths[-1 - _TOKENS_OF_A_MARKER :])
        if unfinished := _UNFINISHED.search(self.text, self._given, end):
            end = unfinished.start()
        for stop in self._stop_texts:
            starts = range(max(self._given, end - len(stop)), end)
            end = next((start for start in starts if stop.startswith(self.text[start:end])), end)
        return end

    def take(self, *, ended: bool = False) -> str:
        """The text that is settled and has not been given yet. Once the reply has ended, that is all the rest."""
        start = self._given
        self._given = max(start, len(self.text) if ended or self.stopped else self._settled())
        return self.text[start : self._given]
