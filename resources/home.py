"""The one folder that holds all state, or the settings that say where else it is."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from trimtab.audit.history import History
from trimtab.core.errors import BadInput
from trimtab.core.leases import exclusive
from trimtab.core.ledger import Ledger
from trimtab.core.location import home_folder
from trimtab.core.storage import Storage
from trimtab.core.store import Store
from trimtab.resources.addresses import Addresses, Ports
from trimtab.resources.naming import Names, is_there
from trimtab.resources.settings import Settings
from trimtab.stages.heldout_log import HeldoutLog
from trimtab.study.loading import StudyFile, read_yaml, validated


@dataclass(frozen=True)
class Home:
    """A folder with the store, the ledger, and the databases of Dagster and MLflow. Reading it creates nothing."""

    root: Path

    @classmethod
    def from_environment(cls) -> "Home":
        """The home that TRIMTAB_HOME names. Its folder is created if need be."""
        root = home_folder()
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)  # It will hold users' prompts.
        except OSError as error:
            raise BadInput(f"TRIMTAB_HOME, {root}, cannot be used as a folder: {error.strerror}.") from error
        return cls(root)

    @cached_property
    def settings(self) -> Settings:
        path = self.root / "trimtab.yaml"
        return validated(Settings, read_yaml(path) or {}, path) if path.exists() else Settings()

    @cached_property
    def store(self) -> Store:
        return Store(self.root / "store", Storage.at(self.settings.store) if self.settings.store else None)

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.store.storage)

    @property
    def heldout_log(self) -> HeldoutLog:
        return HeldoutLog(self.ledger)

    def history(self, study: str) -> History:
        return History(self.ledger, study)

    @property
    def addresses(self) -> Addresses:
        """Where links lead today."""
        return Addresses.of(self.settings, Ports.current(self.root))

    @property
    def default_addresses(self) -> Addresses:
        """Where the links of a stored report lead. They ignore the ports in use, so other ports make no new report."""
        return Addresses.of(self.settings, Ports())

    def lock(self, name: str) -> FileLock:
        """A lock among this machine's processes. The system releases it when its holder dies."""
        (self.root / "locks").mkdir(exist_ok=True)
        return FileLock(self.root / "locks" / f"{name}.lock")

    @contextmanager
    def exclusive(self, name: str) -> Iterator[None]:
        """A lock that also keeps out the other machines that share the store."""
        with self.lock(name), exclusive(self.store.shared, name):
            yield

    @property
    def names(self) -> Names:
        return Names(self.store)

    def studies(self) -> dict[str, str]:
        """The studies that have been run here, by name: each one's path, or its name if it is bundled."""
        return self.names.all()

    def named(self, file: StudyFile) -> StudyFile:
        """The study under its name in this home. It gets a suffix if another study holds the name."""
        return replace(file, name=self.names.choose(file))

    def register(self, file: StudyFile) -> StudyFile:
        """Give the study its name in this home, and remember where its file is."""
        name = self.names.choose(file)
        if self.names.holder(name) != file.reference:
            with self.exclusive("studies"):
                name = self.names.choose(file)  # Another study may have taken the name meanwhile.
                self.names.give(name, file)
        return replace(file, name=name)

    def claim(self, name: str, file: StudyFile) -> StudyFile:
        """Register a study under the name that it got when Dagster's definitions were loaded."""
        if self.names.holder(name) != file.reference:
            with self.exclusive("studies"):
                if not self.names.may_take(name, file):
                    raise BadInput(
                        f"Since the definitions were loaded, another study has taken the name {name}, or "
                        f"{file.path.name} has got another name. Reload the definitions in Dagster."
                    )
                self.names.give(name, file)
        return replace(file, name=name)

    def name_of(self, study: str) -> str:
        """A study's name, from that name or from its file. The file need not be readable any more."""
        known = self.studies()
        if study in known:
            return study
        path = Path(study).expanduser()
        names = [name for name, file in known.items() if file == str(path.parent.resolve() / path.name)]
        return names[0] if len(names) == 1 else self.named(self.names.load(study)).name

    def follow(self, study: str) -> str:
        """As `name_of`, and if the study is given by a file that has moved, remember its new place."""
        name = self.name_of(study)
        holder = self.names.holder(name)
        if holder and not is_there(holder) and Path(study).expanduser().is_file():
            return self.register(self.names.load(study)).name
        return name
