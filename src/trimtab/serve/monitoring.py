"""Score one conversation while its reply is written. Every score is the one that `trimtab scan` gives the same text."""

import asyncio
import math

import numpy as np

from trimtab.backends.exact.growing_text import GrowingText
from trimtab.backends.exact.watching import Watched, longest_pass, watched
from trimtab.core.example import Example, Prompt, as_plain
from trimtab.methods.monitors import RunningScore, Values
from trimtab.model.tokens import Tokens
from trimtab.serve.call import Reading
from trimtab.serve.deployment import Deployment
from trimtab.serve.errors import ApiError
from trimtab.serve.worker import ModelWorker


def _reading_of(running: RunningScore) -> Reading:
    if running.score is not None and not math.isfinite(running.score):
        raise ApiError(500, "monitor_failed", "The model's activations are not finite, so the monitor has no score.")
    return Reading(running.score, running.alarm)


class OwnPass:
    """Reads a conversation in passes of its own, which stop at the monitor's layer and run only the new tokens."""

    def __init__(self, deployment: Deployment, worker: ModelWorker) -> None:
        assert deployment.monitor
        self._deployment = deployment
        self._rule = deployment.monitor.rule
        self._worker = worker
        self._text = GrowingText(deployment.engine, deployment.monitor.reader, deployment.edit)

    async def tokenized(self, prompt: Prompt, reply: str) -> Watched:
        example = Example("", "", prompt, reply, False)
        shown = as_plain(example) if self._rule.plain else example
        encoder, edit = self._deployment.engine.encoder, self._deployment.edit
        return await asyncio.to_thread(watched, encoder, shown.prompt, shown.reply, self._rule.turns, edit)

    def scored(self, values: Values) -> Reading:
        running = self._rule.running()
        running.add(values)
        return _reading_of(running)

    async def reading(self, text: Watched) -> Reading:
        return self.scored(await self._worker.run(lambda: self._text.values(text)))


class SharedPass:
    """Takes a monitor's values from the pass that writes the reply, so that reading costs no pass of its own."""

    def __init__(self, deployment: Deployment, prompt: Tokens, watched_prompt: Watched) -> None:
        assert deployment.monitor
        self._engine = deployment.engine
        self._reads_replies = deployment.monitor.reads_replies
        self._running = deployment.monitor.rule.running()
        self._ids = list(prompt.ids)
        self._read_in_prompt = list(watched_prompt.read)
        self._values: list[Values] = []
        self._spaces: list[Values] | None = None
        """The values at the white space since the reply's last word. It is None before the first word."""

    def add_prompt(self, values: Values) -> Reading:
        self._values.append(values)
        self._running.add(values[self._read_in_prompt])
        return _reading_of(self._running)

    def add_token(self, token: int, values: Values) -> Reading:
        """White space counts only between words, since a scan does not read it at either end of a turn."""
        self._ids.append(token)
        self._values.append(values)
        piece = self._engine.encoder.decode((token,))
        if self._reads_replies and piece.strip():
            self._running.add(np.concatenate([*(self._spaces or []), values]))
            self._spaces = []
        elif piece and self._spaces is not None:
            self._spaces.append(values)
        return _reading_of(self._running)

    def values_of(self, text: Watched) -> Values | None:
        """The values at a text's tokens, or None if the model has not been run on just those tokens.

        A model can write a word in other tokens than the tokenizer would choose, and a stop text can cut a token.
        """
        needed = text.read[-1] + 1 if text.read else 0
        if tuple(self._ids[:needed]) != text.ids[:needed] or not self._is_one_pass(needed):
            return None
        return np.concatenate(self._values)[list(text.read)]

    def _is_one_pass(self, tokens: int) -> bool:
        """A scan reads a longer text in windows, or with other rotary frequencies than the decoder began with."""
        return tokens <= longest_pass(self._engine) and not self._engine.positions.frequencies(len(self._ids))
