"""The one folder that holds all state."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from trimtab.core.errors import BadInput
from trimtab.core.files import read_record, write_record
from trimtab.core.hashing import digest
from trimtab.core.store import Store
from trimtab.stages.looks import HeldoutLog
from trimtab.study.loading import StudyFile, bundled_studies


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

    @property
    def store(self) -> Store:
        return Store(self.root / "store")

    @property
    def heldout_log(self) -> HeldoutLog:
        return HeldoutLog(self.root / "heldout_log")

    def lock(self, name: str) -> FileLock:
        (self.root / "locks").mkdir(exist_ok=True)
        return FileLock(self.root / "locks" / f"{name}.lock")

    def studies(self) -> dict[str, str]:
        """The studies that have been run or shown here, by name: each one's path, or its name if it is bundled."""
        return {path.stem: read_record(path)["study"] for path in sorted((self.root / "studies").glob("*.json"))}

    def named(self, file: StudyFile) -> StudyFile:
        """The study under its name in this home. It gets a suffix if another file that still exists holds the name."""
        known = self.studies()
        suffixed = f"{file.name}_{digest(file.reference)[:6]}"
        holder = known.get(file.name, file.reference)
        taken = holder != file.reference and (holder in bundled_studies() or Path(holder).is_file())
        return replace(file, name=suffixed) if taken or suffixed in known else file

    def enrol(self, file: StudyFile) -> StudyFile:
        with self.lock("studies"):
            file = self.named(file)
            if self.studies().get(file.name) != file.reference:
                write_record(self.root / "studies" / f"{file.name}.json", {"study": file.reference})
        return file
