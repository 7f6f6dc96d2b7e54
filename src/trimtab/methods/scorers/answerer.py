"""A language model that is asked questions, here or at an endpoint."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

from pydantic import model_validator

from trimtab.core.edit import ORIGINAL
from trimtab.core.example import Prompt
from trimtab.core.spec import Spec
from trimtab.engine.spec import ModelSpec
from trimtab.methods.scorers.base import Tools
from trimtab.methods.scorers.endpoint import Endpoint

_LOCAL_BATCH = 128


class Answerer(Spec):
    """A model that is asked questions. Its answers are cached."""

    shorthand: ClassVar[str | None] = "model"

    model: ModelSpec | None = None
    """One to run here."""
    endpoint: Endpoint | None = None
    """In place of `model`."""

    @model_validator(mode="after")
    def _is_one_model(self) -> Self:
        if (self.model is None) == (self.endpoint is None):
            raise ValueError("give either a local `model` or an `endpoint`")
        return self

    @property
    def name(self) -> str:
        return self.endpoint.model if self.endpoint else self.model.id if self.model else ""

    def fingerprint(self, tools: Tools) -> Any:
        return tools.locate(self.model).identity if self.model else self.endpoint and self.endpoint.identity

    def verify(self, tools: Tools) -> None:
        if self.endpoint:
            self.endpoint.verify()
        self.fingerprint(tools)

    def _new_answers(self, questions: list[str], tokens: int, tools: Tools) -> Iterator[tuple[str, str]]:
        if self.endpoint:
            yield from self.endpoint.ask(questions, tokens, tools.meter)
            return
        from trimtab.engine.engine import Engine
        from trimtab.engine.generation import generate

        assert self.model
        engine = tools.loaded(tools.locate(self.model), Engine.load)
        engine.meter = tools.meter
        for at in range(0, len(questions), _LOCAL_BATCH):
            batch = questions[at : at + _LOCAL_BATCH]
            (replies,) = generate(engine, [engine.encoder.encode(Prompt(one)) for one in batch], [ORIGINAL], tokens)
            yield from zip(batch, (reply.text for reply in replies), strict=True)

    def answers(self, questions: Sequence[str], tokens: int, tools: Tools) -> list[str | None]:
        """None where an endpoint gave something other than a completion."""
        who = [self.fingerprint(tools), tokens]
        found = tools.answers.recall(who, questions, lambda new: self._new_answers(new, tokens, tools))
        tools.meter.unanswered += found.count(None)
        return found
