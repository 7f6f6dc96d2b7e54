"""Ways to tell what a probe found in the model from what it learned by itself."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from trimtab.core.hashing import digest
from trimtab.methods.probes import PROBES, Features, Labelled, Linear, Task

_PERMUTED_EXAMPLES = 1000
_PORTIONS = (0.004, 0.008, 0.016, 0.032, 0.0625, 0.125, 0.25, 0.5, 1)


def control_targets(types: Sequence[str], train_targets: np.ndarray) -> np.ndarray:
    """Each word type has one label, drawn from the training labels (Hewitt and Liang 2019). Only memory predicts it."""
    drawn = {word: int(digest(word)[:12], 16) % len(train_targets) for word in set(types)}
    return train_targets[[drawn[word] for word in types]]


def permuted(method: str, task: Task, train: Labelled, penalty: float, count: int, seed: int) -> Iterator[Linear]:
    """Probes that were fitted to shuffled labels. With nothing to learn, more examples would not change them."""
    generator = np.random.default_rng(seed)
    for _ in range(count):
        rows = generator.permutation(len(train.targets))[:_PERMUTED_EXAMPLES]
        yield PROBES[method](train.features[rows], generator.permutation(train.targets[rows]), task, penalty)


def compression(task: Task, train: Labelled, penalty: float, seed: int) -> float:
    """The labels' length in a uniform code over their length in an online code (Voita and Titov 2020).

    Each portion of the labels is coded by a logistic probe that was fitted to the portions before it.
    """
    from scipy.special import softmax

    order = np.random.default_rng(seed).permutation(len(train.targets))
    ends = sorted({max(2, round(portion * len(order))) for portion in _PORTIONS})
    uniform = np.log2(len(task.names))
    bits = ends[0] * uniform
    for start, end in pairwise(ends):
        seen, new = order[:start], order[start:end]
        probe = PROBES["logistic"](train.features[seen], train.targets[seen], task, penalty)
        likely = softmax(probe(train.features[new]), axis=1)[np.arange(len(new)), train.targets[new]]
        # One example's worth of uniform code is mixed in, so that a class not yet seen has a finite length.
        bits -= np.log2((start * likely + 1 / len(task.names)) / (start + 1)).sum()
    return float(len(order) * uniform / bits)


def text_features(train: Sequence[str], *others: Sequence[str]) -> list[Features]:
    """TF-IDF of the commonest words and pairs of words."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    words = TfidfVectorizer(token_pattern=r"\w+|\S", ngram_range=(1, 2), max_features=1500, dtype=np.float32).fit(train)
    return [words.transform(texts).toarray() for texts in (train, *others)]


def expected_layer(layers: Sequence[int], scores: Sequence[float]) -> float | None:
    """The mean layer, weighted by what each adds to the best score below it (after Tenney et al. 2019)."""
    gains = np.diff(np.maximum.accumulate(scores))
    return float(gains @ layers[1:] / gains.sum()) if gains.sum() > 0 else None
