"""Which artifacts of a lineage hold another study's rows.

The store is a cache for all studies. When two studies have the same training rows, the second reuses the first one's
directions, and their record leads back to the first study's whole data set. That is true lineage, but those rows are
not the second study's to hand out.
"""

from collections.abc import Sequence

from trimtab.audit.history import History
from trimtab.audit.lineage import Lineage
from trimtab.core.artifact import Reference, sources_of

_DATA_STAGES = ("row_set", "side_sets")


def _own(lineage: Lineage, roots: Sequence[Reference], history: History) -> set[Reference]:
    """The study's results, its reports' assets, the data that it registered, and what its nights evaluated."""
    nights = [root for root in roots if root.stage == "night"]
    others = [root for root in roots if root.stage != "night"]
    registered = {name for entry in history.results() for names in entry["sources"].values() for name in names}
    row_sets = [one for one in lineage.records if one.stage == "row_set"]
    own_rows = {one for one in row_sets if lineage.facts(one)["fingerprint"] in registered}
    return lineage.direct_inputs(roots) | own_rows | (lineage.above(nights) - lineage.above(others))


def of_other_studies(lineage: Lineage, roots: Sequence[Reference], history: History) -> set[Reference]:
    """Other studies' data sets in a lineage, and what was made from them on the way to this study's own artifacts."""
    own = _own(lineage, roots, history)
    candidates = lineage.records.keys() - own
    found = {one for one in candidates if one.stage in _DATA_STAGES}
    while made_from_them := {one for one in candidates - found if found.intersection(sources_of(lineage.records[one]))}:
        found |= made_from_them
    return found
