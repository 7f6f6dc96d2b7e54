"""What has happened, as small sealed records beside the artifacts: results, looks, nights and promotions."""

from dataclasses import dataclass

from trimtab.core.files import Record
from trimtab.core.shelf import Shelf
from trimtab.core.store import now

LEDGER = "ledger"


@dataclass(frozen=True)
class Ledger:
    shelf: Shelf

    def get(self, name: str) -> Record | None:
        return self.shelf.read(f"{LEDGER}/{name}.json")

    def set(self, name: str, entry: Record) -> None:
        """An entry that already says this keeps its time."""
        if (held := self.get(name)) is None or held != {"time": held["time"], **entry}:
            self.shelf.write(f"{LEDGER}/{name}.json", {"time": now(), **entry})

    def add(self, name: str, entry: Record) -> None:
        """An entry that is already there stays as it is."""
        if self.get(name) is None:
            self.set(name, entry)

    def entries(self, folder: str) -> list[Record]:
        """Oldest first."""
        return sorted(self.shelf.records(f"{LEDGER}/{folder}").values(), key=lambda entry: entry["time"])
