"""A language model that is asked questions, here or at an endpoint."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

from pydantic import model_validator

from trimtab.core.edit import ORIGINAL
from trimtab.core.errors import BadInput
from trimtab.core.example import Prompt
from trimtab.core.spec import Spec
from trimtab.methods.coherence import visible
from trimtab.methods.scorers.base import Tools
from trimtab.methods.scorers.endpoint import CutOff, Endpoint
from trimtab.model.spec import ModelSpec

_LOCAL_BATCH = 128


class GeneratorModel(Spec):
    """A model that is asked questions. Its answers are cached."""

    shorthand: ClassVar[str | None] = "model"
    limit_key: ClassVar[str] = "author_tokens"
    """The key of a study file that limits the length of its answers."""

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
        """The model's name, for messages."""
        if self.endpoint:
            return self.endpoint.model
        assert self.model
        return self.model.id

    @property
    def reasons(self) -> bool:
        """Whether it reasons before it answers. The reasoning counts toward the limit on tokens."""
        return self.endpoint.api == "reasoning" if self.endpoint else bool(self.model and self.model.thinking)

    def fingerprint(self, tools: Tools) -> Any:
        """All that the answers depend on, apart from the questions."""
        if self.endpoint:
            return self.endpoint.identity
        assert self.model
        return tools.locate(self.model).identity

    def verify(self, tools: Tools) -> None:
        """Refuse a model that cannot be found or an endpoint that is not set up, before any question is asked."""
        if self.endpoint:
            self.endpoint.verify()
        self.fingerprint(tools)

    def _new_answers(self, questions: list[str], tokens: int, tools: Tools) -> Iterator[tuple[str, str]]:
        if self.endpoint:
            yield from self.endpoint.ask(questions, tokens, tools.progress)
            return
        from trimtab.backends.exact.engine import Engine
        from trimtab.backends.exact.generation import generate

        assert self.model
        engine = tools.loaded(tools.locate(self.model), Engine.load)
        engine.progress = tools.progress
        for at in range(0, len(questions), _LOCAL_BATCH):
            batch = questions[at : at + _LOCAL_BATCH]
            prompts = [engine.encoder.encode(Prompt(question)) for question in batch]
            (replies,) = generate(engine, prompts, [ORIGINAL], tokens)
            any_cut_off = False
            for question, reply in zip(batch, replies, strict=True):
                if self.reasons and len(reply.tokens) >= tokens and not visible(reply.text).strip():
                    any_cut_off = True
                else:
                    yield question, reply.text
            if any_cut_off:
                raise CutOff

    def answers(self, questions: Sequence[str], tokens: int, tools: Tools) -> list[str | None]:
        """The answer to each question, or None where an endpoint filtered it or gave no chat completion."""
        answerer = [self.fingerprint(tools), tokens]
        try:
            found = tools.answers.recall(answerer, questions, lambda new: self._new_answers(new, tokens, tools))
        except CutOff:
            raise BadInput(
                f"The model {self.name} used all of its {tokens} tokens before it began to answer. "
                f"Its reasoning counts toward that limit, so raise `{self.limit_key}`."
            ) from None
        tools.progress.unanswered += found.count(None)
        return found
