"""How much a direction depends on the particular groups that it was fitted on."""

from collections.abc import Sequence

import numpy as np

from trimtab.methods.extractors import Contrast, Extractor
from trimtab.stats.intervals import Interval

_RESAMPLES = 200


def refit_cosine(extract: Extractor, train: Contrast, groups: Sequence[str], seed: int) -> Interval | None:
    """The median and the central 95% of the cosine between a direction and its refits on resampled groups."""
    generator = np.random.default_rng(seed)
    original = extract(train)
    _, group_of = np.unique(np.asarray(groups), return_inverse=True)
    group_count = group_of.max() + 1
    cosines = []
    for _ in range(_RESAMPLES):
        times_drawn = np.bincount(generator.integers(group_count, size=group_count), minlength=group_count)
        sample = train.take(np.repeat(np.arange(len(groups)), times_drawn[group_of]))
        has_both_classes = sample.labels.any() and not sample.labels.all()
        if not has_both_classes:
            continue
        refit = extract(sample)
        if refit.any():
            cosines.append(refit @ original / np.linalg.norm(refit) / np.linalg.norm(original))
    if not cosines:
        return None
    median, low, high = np.quantile(cosines, [0.5, 0.025, 0.975]).tolist()
    return Interval(median, low, high)
