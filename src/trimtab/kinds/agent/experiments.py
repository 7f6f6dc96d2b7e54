"""Carry out the agent's experiments on the live model, and put their results into words."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trimtab.core.edit import ORIGINAL
from trimtab.core.errors import BadInput
from trimtab.core.example import Prompt
from trimtab.kinds.agent.tools import MOST_TEXTS, BadCall, Experiment, Generate, NextTokens, Read, TopTexts
from trimtab.kinds.agent.units import TokenValues, Units, plain_text
from trimtab.model.tokens import Tokens
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.stage_context import StageContext

REPLY_TOKENS = 24
_TOKENS_BEFORE, _TOKENS_AFTER = 24, 8
"""How much of a corpus text is shown around its strongest token."""
_TOKENS_LISTED = 8
_LEAST_SHOWN = 2
"""A value that is nearer to zero is not written after its token."""


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _annotated(text: TokenValues, unit: int, shown: slice = slice(None)) -> str:
    """A text on one line, with the unit's range, and its value in brackets after each token where that is large."""
    values = text.values[:, unit]
    if not len(values):
        return "This text has no tokens."
    tokens = zip(text.pieces[shown], values[shown].tolist(), strict=True)
    marked = "".join(f"{piece}[{value:.0f}]" if abs(value) >= _LEAST_SHOWN else piece for piece, value in tokens)
    return f"highest {values.max():.1f}, lowest {values.min():.1f}: {_quoted(marked)}"


@dataclass(frozen=True)
class Experiments:
    """All that the agent can reach: the model, the units, and the select texts."""

    ctx: StageContext
    model: Model
    units: Units
    corpus: Sequence[str]

    def run(self, unit: int, experiment: Experiment) -> str:
        match experiment:
            case TopTexts():
                return self._top_texts(unit, experiment)
            case Read():
                return self._read(unit, experiment)
            case NextTokens():
                return self._next_tokens(unit, experiment)
            case Generate():
                return self._generate(unit, experiment)

    def _require_room(self, tokens: int) -> None:
        if tokens > self.model.result.context:
            raise BadCall(f"That takes {tokens} tokens, and the model's context holds {self.model.result.context}.")

    def _tokens_of(self, text: str) -> Tokens:
        ids = plain_text(self.model.encoder(self.ctx), text).ids
        self._require_room(len(ids))
        return Tokens(ids, len(ids))

    def _top_texts(self, unit: int, asked: TopTexts) -> str:
        if asked.skip >= len(self.corpus):
            raise BadCall(f"The corpus has only {len(self.corpus)} texts.")
        ranking = np.argsort(-self.units.select_peaks.toward(asked.side, unit), kind="stable")
        texts = [self.corpus[index] for index in ranking[asked.skip : asked.skip + MOST_TEXTS]]
        lines = [f"Texts {asked.skip + 1} to {asked.skip + len(texts)} of {len(self.corpus)}:"]
        for text in self.units.along(self.ctx, self.model, texts):
            strengths = text.values[:, unit] * (1 if asked.side == "high" else -1)
            strongest = int(strengths.argmax()) if len(strengths) else 0
            around = slice(max(0, strongest - _TOKENS_BEFORE), strongest + _TOKENS_AFTER + 1)
            lines.append(_annotated(text, unit, around))
        return "\n".join(lines)

    def _read(self, unit: int, asked: Read) -> str:
        for text in asked.texts:
            self._tokens_of(text)
        return "\n".join(_annotated(text, unit) for text in self.units.along(self.ctx, self.model, asked.texts))

    def _next_tokens(self, unit: int, asked: NextTokens) -> str:
        from trimtab.backends.exact.unit_values import next_token_probabilities

        engine, tokens = self.model.engine(self.ctx), self._tokens_of(asked.text)
        before = next_token_probabilities(engine, tokens, ORIGINAL)
        after = next_token_probabilities(engine, tokens, self.units.push(unit, asked.strength))
        by_gain = np.argsort(before - after, kind="stable").tolist()

        def change(token: int) -> str:
            return f"{_quoted(engine.encoder.token_label(token))} {before[token]:.1%} to {after[token]:.1%}"

        gained = ", ".join(map(change, by_gain[:_TOKENS_LISTED]))
        lost = ", ".join(map(change, reversed(by_gain[-_TOKENS_LISTED:])))
        return f"Gained most: {gained}\nLost most: {lost}"

    def _generate(self, unit: int, asked: Generate) -> str:
        prompt = Prompt(asked.prompt)
        try:
            self._require_room(len(self.model.encoder(self.ctx).encode(prompt)) + REPLY_TOKENS)
        except BadInput as error:
            raise BadCall("The model's chat template rejects this prompt.") from error
        edits = {
            "Pushed up": self.units.push(unit, asked.strength),
            "Pushed down": self.units.push(unit, -asked.strength),
            "Left alone": ORIGINAL,
        }
        replies = CachedModel(self.ctx, self.model).replies([prompt], list(edits.values()), REPLY_TOKENS)
        return "\n".join(f"{arm}: {_quoted(reply.text)}" for arm, (reply,) in zip(edits, replies, strict=True))
