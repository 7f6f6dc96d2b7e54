"""Find what can be freed: caches, drafts, and artifacts that no recorded result was made from."""

from collections import Counter
from dataclasses import dataclass

from trimtab.audit.history import stored
from trimtab.audit.lineage import Lineage
from trimtab.core.errors import Damaged, listing
from trimtab.core.ledger import LEDGER, Ledger
from trimtab.core.shelf import Shelf
from trimtab.core.store import DRAFTS, Store


@dataclass(frozen=True)
class Garbage:
    shelf: Shelf
    sizes: Counter[str]
    """Bytes by folder."""

    def remove(self) -> None:
        for place in self.sizes:
            self.shelf.remove(place)


def garbage(store: Store) -> list[Garbage]:
    """In the store, and in this machine's copy of a shared one."""
    lineage = Lineage.of(store.shelf, stored(Ledger(store.shelf)), hashing=False)
    if lineage.faults:
        raise Damaged(f"Nothing was freed, since what must be kept cannot be traced: {listing(lineage.faults, 3)}")
    kept = {one.place for one in lineage.records if not one.cache}
    found = []
    for shelf in filter(None, [store.shared, Shelf.at(store.root)]):
        sizes: Counter[str] = Counter()
        for name, size in shelf.sizes().items():
            stage, key, file = [*name.split("/", 2), "", ""][:3]
            ours = stage == DRAFTS or (len(key) == 32 and not key.strip("0123456789abcdef"))
            if file and ours and stage != LEDGER and f"{stage}/{key}" not in kept:
                sizes[f"{stage}/{key}"] += size
        found.append(Garbage(shelf, sizes))
    return found
