"""Ways to explore layers and strengths on the select split. Importing a file registers its search."""

from trimtab.methods.search import grid, guided, joint
from trimtab.methods.search.base import (
    SEARCHES,
    SHARE_OF_THE_BUDGET,
    Candidate,
    Point,
    Space,
    rescaled,
    shortlist,
    weakest_of_each,
)

__all__ = [
    "SEARCHES",
    "SHARE_OF_THE_BUDGET",
    "Candidate",
    "Point",
    "Space",
    "grid",
    "guided",
    "joint",
    "rescaled",
    "shortlist",
    "weakest_of_each",
]
