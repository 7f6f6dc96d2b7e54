"""Find what can be freed: caches, drafts, and artifacts that no recorded result was made from."""

import re
from collections import Counter
from dataclasses import dataclass

from trimtab.audit.history import stored
from trimtab.audit.lineage import Lineage
from trimtab.core.artifact import RECORD
from trimtab.core.errors import Damaged, listing
from trimtab.core.ledger import Ledger
from trimtab.core.storage import Storage
from trimtab.core.store import DRAFTS, Store


@dataclass(frozen=True)
class Garbage:
    storage: Storage
    sizes: Counter[str]
    """Bytes by folder."""

    def remove(self) -> None:
        for place in self.sizes:
            self.storage.remove(place)


def _evidence(storage: Storage) -> set[str]:
    lineage = Lineage.of(storage, stored(Ledger(storage)), hashing=False)
    if lineage.faults:
        raise Damaged(f"Nothing was freed, since what must be kept cannot be traced: {listing(lineage.faults, 3)}")
    return {one.place for one in lineage.records}


def garbage(store: Store) -> list[Garbage]:
    """In the store, and in this machine's copy of a shared one, which may hold results from before it was shared."""
    storages = list(filter(None, [store.shared, Storage.at(store.root)]))
    kept, found = set().union(*map(_evidence, storages)), []
    for storage in storages:
        files, sizes = storage.sizes(), Counter[str]()
        for name, size in files.items():
            stage, key, file = [*name.split("/", 2), "", ""][:3]
            # Other tools may share a bucket.
            ours = stage == DRAFTS or (re.fullmatch("[0-9a-f]{32}", key) and f"{stage}/{key}/{RECORD}" in files)
            if file and ours and f"{stage}/{key}" not in kept:
                sizes[f"{stage}/{key}"] += size
        found.append(Garbage(storage, sizes))
    return found
