"""The one folder that holds all state, or the settings that say where else it is."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from trimtab.audit.history import History
from trimtab.core.errors import BadInput
from trimtab.core.hashing import digest
from trimtab.core.ledger import Ledger
from trimtab.core.shelf import Shelf
from trimtab.core.store import Store
from trimtab.resources.settings import Settings
from trimtab.stages.looks import HeldoutLog
from trimtab.study.loading import StudyFile, bundled_studies, load_study, read_yaml, validated

DAGSTER_PORT, MLFLOW_PORT = 3000, 5000


@dataclass(frozen=True)
class Home:
    root: Path

    @classmethod
    def from_environment(cls) -> "Home":
        root = Path(os.environ.get("TRIMTAB_HOME") or "~/.trimtab").expanduser().resolve()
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
        return Store(self.root / "store", Shelf.at(self.settings.store) if self.settings.store else None)

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.store.shelf)

    @property
    def heldout_log(self) -> HeldoutLog:
        return HeldoutLog(self.ledger)

    def history(self, study: str) -> History:
        return History(self.ledger, study)

    @property
    def dagster_ui(self) -> str:
        return self.settings.dagster_ui or f"http://127.0.0.1:{os.environ.get('TRIMTAB_PORT', DAGSTER_PORT)}"

    @property
    def mlflow_ui(self) -> str:
        return self.settings.mlflow or f"http://127.0.0.1:{os.environ.get('TRIMTAB_MLFLOW_PORT', MLFLOW_PORT)}"

    def lock(self, name: str) -> FileLock:
        """The system releases it when its holder dies."""
        (self.root / "locks").mkdir(exist_ok=True)
        return FileLock(self.root / "locks" / f"{name}.lock")

    def studies(self) -> dict[str, str]:
        """The studies that have been run or shown here, by name: each one's path, or its name if it is bundled."""
        entries = filter(None, map(self.ledger.intact, self.ledger.names("studies")))
        return {entry["name"]: entry["study"] for entry in entries}

    def _holder(self, name: str) -> str | None:
        return (self.ledger.intact(f"studies/{name}") or {}).get("study")

    def named(self, file: StudyFile) -> StudyFile:
        """The study under its name in this home. It gets a suffix if another file holds the name.

        A file that is gone gives up its name, but one with an approved edit only to a file that asks for it by `name`.
        """
        suffixed = f"{file.name}_{digest(file.reference)[:6]}"
        holder = self._holder(file.name) or file.reference
        approved = not file.study.name and self.history(file.name).was_promoted
        taken = holder != file.reference and (holder in bundled_studies() or Path(holder).is_file() or approved)
        return replace(file, name=suffixed) if taken or self._holder(suffixed) else file

    def enrol(self, file: StudyFile) -> StudyFile:
        with self.lock("studies"):
            file = self.named(file)
            self.ledger.set(f"studies/{file.name}", {"name": file.name, "study": file.reference})
        return file

    def name_of(self, study: str) -> str:
        """From a study's name or file. The file need not be readable any more."""
        known, path = self.studies(), Path(study).expanduser()
        names = [name for name, file in known.items() if file == str(path.parent.resolve() / path.name)]
        if study in known or len(names) == 1:
            return study if study in known else names[0]
        return self.named(load_study(study)).name
