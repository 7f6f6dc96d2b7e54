"""The trade-off between effect and damage."""

import math
from collections.abc import Sequence


def pareto_front(kl: Sequence[float], effect: Sequence[float]) -> list[int]:
    """The indices of the points for which no other has both a larger effect and a smaller KL, in order of rising KL."""
    front: list[int] = []
    measured = [i for i in range(len(kl)) if math.isfinite(kl[i]) and math.isfinite(effect[i])]
    for i in sorted(measured, key=lambda i: (kl[i], -effect[i])):
        if not front or effect[i] > effect[front[-1]]:
            front.append(i)
    return front
