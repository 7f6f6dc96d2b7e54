"""What a server serves: a model, the edit on it, and the monitor that reads it."""

from dataclasses import dataclass

from trimtab.backends.exact.decoding.rows import TokenReader
from trimtab.backends.exact.engine import Engine
from trimtab.core.edit import Edit
from trimtab.methods.monitors import AlarmRule


@dataclass(frozen=True)
class ServedMonitor:
    name: str
    """The study in which it was tested, and the start of that report's key."""
    rule: AlarmRule
    reader: TokenReader

    @property
    def reads_replies(self) -> bool:
        return self.rule.turns != "user"


@dataclass(frozen=True, eq=False)
class Deployment:
    """A request keeps the deployment that it arrived under, even if another has been approved meanwhile."""

    name: str
    """The study's name, which clients see as the model's."""
    version: str
    """The edit's address in MLflow and the start of its report's key. With no edit, it is the monitor's name."""
    engine: Engine
    edit: Edit
    monitor: ServedMonitor | None
