"""What a scorer is: its settings in a study file, with one method that scores."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol

import numpy as np
from pydantic import BeforeValidator, SerializeAsAny, ValidationInfo, WithJsonSchema

from trimtab.core.answers import Answers
from trimtab.core.errors import BadInput
from trimtab.core.progress import Progress
from trimtab.core.spec import Registry, Spec
from trimtab.model.source import ModelSource
from trimtab.model.spec import Margin, ModelSpec
from trimtab.stats.intervals import Bounds


class Exchange(NamedTuple):
    """All that a scorer sees, which keeps it blind to the arm."""

    prompt: str
    reply: str


class Tools(Protocol):
    """What a run lends to a scorer that needs a model."""

    @property
    def progress(self) -> Progress: ...

    @property
    def answers(self) -> Answers: ...

    def locate(self, spec: ModelSpec) -> ModelSource: ...

    def loaded(self, source: ModelSource, load: Any) -> Any:
        """`load(source)`, called once per run."""


class Scorer(Spec):
    bounds: ClassVar[Bounds | None] = (0, 1)

    @property
    @abstractmethod
    def description(self) -> str:
        """What is measured, as a noun phrase for the report."""

    @property
    def is_share(self) -> bool | None:
        """Whether its mean is a share of replies. With None, it is one if the data's replies all score 0 or 1."""
        return None

    @property
    def models(self) -> list[str]:
        """The names of the models that it relies on."""
        return []

    def fingerprint(self, tools: Tools) -> Any:
        """All that the scores depend on."""
        return self.model_dump(mode="json")

    @property
    def code(self) -> dict[str, str]:
        """Empty for trimtab's own scorers."""
        return next((SCORERS.code(name) for name, kind in SCORERS.items() if kind is type(self)), {})

    def verify(self, tools: Tools) -> None:
        """Raise BadInput now for whatever would stop the scoring later."""


class TextScorer(Scorer):
    @abstractmethod
    def score(self, exchanges: Sequence[Exchange], tools: Tools) -> list[float | None]:
        """A score for each reply, or None where there is no usable one. It is from 0 to 1, unless `bounds` is None."""


class PairScorer(Scorer):
    """Scores how much the model prefers a pair's positive reply, without generating."""

    margin: ClassVar[Margin]

    @abstractmethod
    def score(self, margins: np.ndarray) -> np.ndarray: ...


SCORERS: Registry[type[Scorer]] = Registry("scorer")


def scorer(name: str) -> Callable[[type[Scorer]], type[Scorer]]:
    """Register a scorer. Its field of this name is the key that picks it in a study file."""

    def add(kind: type[Scorer]) -> type[Scorer]:
        if name not in kind.model_fields:
            raise BadInput(f"The scorer {kind.__name__} needs a field called {name}, which a study file picks it by.")
        return SCORERS.register(name)(kind)

    return add


def _named_scorer(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, Scorer):
        return value
    settings = {value: {}} if isinstance(value, str) else value
    names = [key for key in settings if key in SCORERS] if isinstance(settings, dict) else []
    if len(names) != 1:
        given = f", not {', '.join(map(str, settings))}" if isinstance(settings, dict) and settings else ""
        raise ValueError(f"give exactly one of the scorers {', '.join(SCORERS)}{given}")
    return SCORERS[names[0]].model_validate(settings, context=info.context)


AnyScorer = Annotated[SerializeAsAny[Scorer], BeforeValidator(_named_scorer), WithJsonSchema({"title": "Scorer"})]
"""In a study file, the key that is a registered name picks the scorer."""
