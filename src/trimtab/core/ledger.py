"""What has happened, as small sealed records beside the artifacts: results, held-out use, nights and promotions."""

from contextlib import suppress
from dataclasses import dataclass

from trimtab.core.errors import Damaged
from trimtab.core.files import Record
from trimtab.core.storage import Storage
from trimtab.core.store import now

LEDGER = "ledger"


@dataclass(frozen=True)
class Ledger:
    storage: Storage

    def get(self, name: str) -> Record | None:
        return self.storage.read(f"{LEDGER}/{name}.json")

    def intact(self, name: str) -> Record | None:
        """For an entry that a run can write again, damage is the same as absence."""
        try:
            return self.get(name)
        except Damaged:
            return None

    def names(self, folder: str) -> list[str]:
        files = (name.removeprefix(f"{LEDGER}/") for name in self.storage.sizes(f"{LEDGER}/{folder}"))
        return [name.removesuffix(".json") for name in files if name.endswith(".json")]

    def set(self, name: str, entry: Record) -> None:
        """An entry that already says this keeps its time."""
        if (held := self.intact(name)) is None or held != {"time": held["time"], **entry}:
            self.storage.write(f"{LEDGER}/{name}.json", {"time": now(), **entry})

    def add(self, name: str, entry: Record) -> None:
        """An entry that is already there stays as it is."""
        if self.get(name) is None:
            self.set(name, entry)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.storage.system.rm_file(self.storage.path(f"{LEDGER}/{name}.json"))

    def entries(self, folder: str) -> list[Record]:
        """Oldest first."""
        return sorted(filter(None, map(self.get, self.names(folder))), key=lambda entry: entry["time"])
