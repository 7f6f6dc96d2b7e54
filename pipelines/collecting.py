"""Free a home's caches."""

from collections import defaultdict
from typing import Any

from trimtab.audit.collecting import garbage
from trimtab.core.errors import Problem
from trimtab.resources.home import Home
from trimtab.resources.workshop import unfinished_runs


def collect(home: Home, *, delete: bool) -> dict[str, Any]:
    kinds: dict[str, dict[str, int]] = defaultdict(lambda: {"folders": 0, "bytes": 0})
    with home.lock("gc"):  # No run starts meanwhile.
        if delete and any(process.alive for process in unfinished_runs(home)):
            raise Problem("A run is in progress, and may be about to use these caches. Try again when it has ended.")
        for found in garbage(home.store):
            for place, size in sorted(found.sizes.items()):
                kinds[place.partition("/")[0]]["folders"] += 1
                kinds[place.partition("/")[0]]["bytes"] += size
            if delete:
                found.remove()
    return {"deleted": delete, "bytes": sum(kind["bytes"] for kind in kinds.values()), "kinds": dict(kinds)}
