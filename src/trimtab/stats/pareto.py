"""The trade-off between effect and damage."""

import math
from collections.abc import Sequence


def pareto_front(kl: Sequence[float], effect: Sequence[float]) -> list[int]:
    """The indices, by rising KL, of the points that no other beats on both counts."""
    front: list[int] = []
    measured = [i for i in range(len(kl)) if math.isfinite(kl[i]) and math.isfinite(effect[i])]
    for i in sorted(measured, key=lambda i: (kl[i], -effect[i])):
        if not front or effect[i] > effect[front[-1]]:
            front.append(i)
    return front
