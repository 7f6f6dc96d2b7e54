"""The keys of a study that steering reads, besides its own section."""

from typing import Protocol

from trimtab.data.spec import RowSource
from trimtab.export import Export
from trimtab.graph.needs import StudySettings
from trimtab.kinds.features.spec import Features
from trimtab.kinds.steer.persona_spec import Persona
from trimtab.kinds.steer.screening_spec import Screening
from trimtab.kinds.steer.spec import DirectionSource, Evaluate, Steer
from trimtab.methods.forms import Extraction


class SteeringStudy(StudySettings, Protocol):
    """A study that has a `steer` section. The study file's own class documents each key."""

    @property
    def steering(self) -> Steer: ...
    @property
    def persona(self) -> Persona | None: ...
    @property
    def direction(self) -> DirectionSource | None: ...
    @property
    def features(self) -> Features | None: ...
    @property
    def neutral(self) -> RowSource: ...
    @property
    def extract(self) -> Extraction: ...
    @property
    def evaluate(self) -> Evaluate: ...
    @property
    def screen(self) -> Screening | None: ...
    @property
    def export(self) -> tuple[Export, ...]: ...

    def refuse_too_many_candidates(self, layers: int) -> None:
        """Raise ValueError if a search of this many layers would be too large."""
