"""Free a home's caches."""

from collections import defaultdict
from contextlib import nullcontext
from typing import Any

from trimtab.audit.collecting import garbage
from trimtab.resources.home import Home
from trimtab.resources.run_resources import without_runs


def collect(home: Home, *, delete: bool) -> dict[str, Any]:
    kinds: dict[str, dict[str, int]] = defaultdict(lambda: {"folders": 0, "bytes": 0})
    with without_runs(home) if delete else nullcontext():
        for found in garbage(home.store):
            for place, size in sorted(found.sizes.items()):
                kinds[place.partition("/")[0]]["folders"] += 1
                kinds[place.partition("/")[0]]["bytes"] += size
            if delete:
                found.remove()
    return {"deleted": delete, "bytes": sum(kind["bytes"] for kind in kinds.values()), "kinds": dict(kinds)}
