"""Ways to tell what a probe found in the model from what the probe learned by itself."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from trimtab.core.hashing import digest
from trimtab.methods.probes import PROBES, Features, Labelled, Task

_PERMUTED_EXAMPLES = 1000
"""Shuffled labels hold nothing to learn, so more examples than this would not change a probe."""

_PORTIONS = (0.004, 0.008, 0.016, 0.032, 0.0625, 0.125, 0.25, 0.5, 1)
"""The shares of the train split after which the online code's probe is fitted again."""


def control_targets(types: Sequence[str], train_targets: np.ndarray) -> np.ndarray:
    """The labels of a control task, which only memory can predict (Hewitt and Liang 2019).

    Each word type gets one label, drawn at random from the training labels.
    """
    drawn_row = {word: int(digest(word)[:12], 16) % len(train_targets) for word in set(types)}
    return train_targets[[drawn_row[word] for word in types]]


def permuted_scores(
    method: str, task: Task, train: Labelled, test: Labelled, penalty: float, count: int, seed: int, device: str = "cpu"
) -> list[float]:
    """The scores on `test` of `count` probes, each fitted to another shuffle of the same examples' labels."""
    from trimtab.methods.solvers.devices import batch_size

    generator = np.random.default_rng(seed)
    rows = generator.permutation(len(train.targets))[:_PERMUTED_EXAMPLES]
    features, targets = train.features[rows], train.targets[rows]
    size = batch_size(device, task.numbers_per_fit(len(rows), features.shape[1]) + len(task.names) * len(test.targets))
    scores = []
    for start in range(0, count, size):
        shuffles = np.stack([generator.permutation(targets) for _ in range(min(size, count - start))])
        fitted = PROBES[method].fit_many(features[None], shuffles, task, [penalty], device)
        by_shuffle = fitted.outputs(test.features[None], device)[0, 0]
        scores += [task.score(test.targets, outputs) for outputs in by_shuffle]
    return scores


def compression(task: Task, train: Labelled, penalty: float, seed: int, device: str = "cpu") -> float:
    """How many times shorter the labels are in an online code than in a uniform code (Voita and Titov 2020).

    In the online code, each portion of the labels is coded by a logistic probe that was fitted to the portions before.
    """
    from scipy.special import softmax

    order = np.random.default_rng(seed).permutation(len(train.targets))
    ends = sorted({max(2, round(portion * len(order))) for portion in _PORTIONS})
    classes = len(task.names)
    uniform_bits_per_label = np.log2(classes)
    online_bits = ends[0] * uniform_bits_per_label
    for start, end in pairwise(ends):
        seen = order[:start]
        new = order[start:end]
        probe = PROBES["logistic"](train.features[seen], train.targets[seen], task, penalty, device)
        probabilities = softmax(probe(train.features[new]), axis=1)
        of_true_class = probabilities[np.arange(len(new)), train.targets[new]]
        # One example's worth of uniform code is mixed in, so that a class not yet seen has a finite length.
        smoothed = (start * of_true_class + 1 / classes) / (start + 1)
        online_bits -= np.log2(smoothed).sum()
    return float(len(order) * uniform_bits_per_label / online_bits)


def text_features(train: Sequence[str], *others: Sequence[str]) -> list[Features]:
    """For each list of texts, the TF-IDF of the words and pairs of words that are commonest in `train`."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    vectoriser = TfidfVectorizer(token_pattern=r"\w+|\S", ngram_range=(1, 2), max_features=1500, dtype=np.float32)
    vectoriser.fit(train)
    return [vectoriser.transform(texts).toarray() for texts in (train, *others)]


def expected_layer(layers: Sequence[int], scores: Sequence[float]) -> float | None:
    """The mean layer, weighted by what each adds to the best score below it (after Tenney et al. 2019).

    The result is None if no layer improves on the first.
    """
    best_so_far = np.maximum.accumulate(scores)
    gains = np.diff(best_so_far)
    if gains.sum() > 0:
        return float(gains @ layers[1:] / gains.sum())
    return None
