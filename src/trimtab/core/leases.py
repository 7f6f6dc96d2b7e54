"""Locks between the machines that share a store.

A file lock is seen by one machine only. A lease is a small file in the shared store, which its holder writes again
every few seconds. A lease that has not been written for `EXPIRY_SECONDS` belongs to a dead process, and is removed.
Ages are measured on the store's clock, so the machines' clocks need not agree.
"""

import random
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from trimtab.core.files import sealed
from trimtab.core.storage import Storage

LEASES = "leases"
EXPIRY_SECONDS = 120

_RENEW_SECONDS = 10
_LONGEST_PAUSE_SECONDS = 2


@dataclass(frozen=True)
class Lease:
    """One process's hold on a name. Several processes may hold the same name."""

    storage: Storage
    path: str

    def write(self) -> None:
        self.storage.system.pipe_file(self.path, sealed({}))

    def others(self, name: str) -> list[str]:
        """The living leases on a name, other than this one."""
        system = self.storage.system
        paths = system.ls(self.storage.path(LEASES), detail=False)
        rivals = [path for path in paths if path != self.path and path.rpartition("/")[2].partition(".")[0] == name]
        living = []
        for path in rivals:
            with suppress(FileNotFoundError):  # Its holder has just let go of it.
                age = system.modified(self.path) - system.modified(path)
                if age.total_seconds() < EXPIRY_SECONDS:
                    living.append(path)
                else:
                    system.rm_file(path)
        return living


@contextmanager
def leased(storage: Storage, name: str) -> Iterator[Lease]:
    """Hold a lease on a name, which must have no dot or slash in it. This never waits for other holders."""
    lease = Lease(storage, storage.path(f"{LEASES}/{name}.{uuid.uuid4().hex}"))
    released = threading.Event()

    def renew() -> None:
        while not released.wait(_RENEW_SECONDS):
            with suppress(OSError):  # The store may answer again before the lease expires.
                lease.write()

    storage.system.makedirs(storage.path(LEASES), exist_ok=True)
    lease.write()
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield lease
    finally:
        released.set()
        renewer.join()
        with suppress(FileNotFoundError):
            storage.system.rm_file(lease.path)


@contextmanager
def leased_without(storage: Storage, name: str, rival: str) -> Iterator[Lease]:
    """Hold a lease on `name` from a moment when no other process holds one on `rival`.

    Each process writes its own lease before it looks for the other's, so at least one of two sees the other. If both
    do, both step back, and a random pause lets one of them go first.
    """
    longest_pause, pauses = 0.05, random.SystemRandom()
    while True:
        with leased(storage, name) as lease:
            if not lease.others(rival):
                yield lease
                return
        time.sleep(pauses.uniform(0, longest_pause))
        longest_pause = min(2 * longest_pause, _LONGEST_PAUSE_SECONDS)


@contextmanager
def exclusive(storage: Storage | None, name: str) -> Iterator[None]:
    """Be the only holder of a name, on any machine. With no shared store there are no other machines to wait for."""
    if storage is None:
        yield
        return
    with leased_without(storage, name, rival=name):
        yield
