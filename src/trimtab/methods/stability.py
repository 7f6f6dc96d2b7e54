"""How much a direction owes to the particular groups that it was fitted on."""

from collections.abc import Sequence

import numpy as np

from trimtab.methods.extractors import Contrast, Extractor
from trimtab.stats.intervals import Interval

_RESAMPLES = 200


def stability(extract: Extractor, train: Contrast, groups: Sequence[str], seed: int) -> Interval | None:
    """The median and central 95% of the cosine between the direction and its refits on resampled groups."""
    generator, whole = np.random.default_rng(seed), extract(train)
    _, group_of = np.unique(np.asarray(groups), return_inverse=True)
    count = group_of.max() + 1
    cosines = []
    for _ in range(_RESAMPLES):
        copies = np.bincount(generator.integers(count, size=count), minlength=count)[group_of]
        sample = train.take(np.repeat(np.arange(len(groups)), copies))
        if sample.labels.any() and not sample.labels.all() and (refit := extract(sample)).any():
            cosines.append(refit @ whole / np.linalg.norm(refit) / np.linalg.norm(whole))
    return Interval(*map(float, np.quantile(cosines, [0.5, 0.025, 0.975]))) if cosines else None
