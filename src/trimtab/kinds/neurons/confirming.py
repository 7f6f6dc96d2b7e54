"""Test whether a unit brings out more of its words on held-out prompts than the best random directions do of theirs.

Any strong push brings out the same words on new prompts, so that alone says nothing about a neuron. The rivals are
random directions that were chosen as the candidates were, and each has its own words and strength.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from trimtab.stats.intervals import Interval, mean_interval

WordCounts = Float[np.ndarray, "units prompts"]
"""How many more of its own words each unit's rollout holds than the original model's does."""


class AgainstRivals(NamedTuple):
    lead: Interval
    """The unit's words per rollout, less those of the rival that has the most."""
    p: float
    """That it does no better than some rival. It is adjusted for the number of units that were tested."""


def _sign_flip_p(differences: Float[np.ndarray, "rivals groups"]) -> Float[np.ndarray, " rivals"]:
    """For each rival, the exact chance of so great a sum if each group's difference could have had either sign."""
    groups = differences.shape[1]
    is_flipped = (np.arange(2**groups)[:, None] >> np.arange(groups)) & 1
    flipped_sums = is_flipped.astype(float) @ differences.T
    # Flipping some signs leaves the sum at least as great exactly when the flipped differences sum to zero or less.
    return np.mean(flipped_sums <= 0, axis=0)


def against_rivals(units: WordCounts, rivals: WordCounts, groups: Sequence[str]) -> list[AgainstRivals]:
    """Compare each unit with every rival, prompt by prompt. The time doubles with each group, so give 20 at most.

    A unit must beat all the rivals, so its p-value is the greatest of theirs. The units' p-values are then adjusted by
    the method of Benjamini and Hochberg, which bounds the expected share of false ones among those that pass.
    """
    from scipy.stats import false_discovery_control

    if not len(units):
        return []
    is_in_group = np.asarray(groups)[:, None] == np.unique(groups)
    ps = [_sign_flip_p((unit - rivals) @ is_in_group).max() for unit in units]
    best_rival = rivals[rivals.mean(axis=1).argmax()]
    leads = [mean_interval(unit - best_rival, groups) for unit in units]
    return [AgainstRivals(lead, float(p)) for lead, p in zip(leads, false_discovery_control(ps), strict=True)]
