"""The default scorer: a classifier that is fitted to the text of the data's positive and negative replies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from pydantic import Field

from trimtab.methods.scorers.base import Exchange, TextScorer, Tools

_HASHED_FEATURES = 2**16
_INVERSE_PENALTY = 10.0


def _log_lengths(texts: Sequence[str]) -> Float[np.ndarray, " texts"]:
    return np.log1p([len(text.strip()) for text in texts])


def _features(texts: Sequence[str], length_centre: float) -> Any:
    """A sparse row for each text: which runs of one to five characters it holds, and last its log length.

    Runs of characters need no rules for words, so they serve any script, and they keep case and punctuation.
    """
    from scipy import sparse
    from sklearn.feature_extraction.text import HashingVectorizer

    runs = HashingVectorizer(
        analyzer="char_wb",
        ngram_range=(1, 5),
        n_features=_HASHED_FEATURES,
        lowercase=False,
        binary=True,
        alternate_sign=False,
    )
    lengths = _log_lengths(texts) - length_centre
    return sparse.hstack([runs.transform(texts), lengths[:, None]], format="csr")


@dataclass(frozen=True, eq=False)
class ReplyClassifier:
    """A logistic regression on the wording and the length of a reply. It never sees the model's activations."""

    weights: Float[np.ndarray, " features"]
    intercept: float
    length_centre: float

    @classmethod
    def fit(cls, texts: Sequence[str], labels: Bool[np.ndarray, " texts"]) -> "ReplyClassifier":
        from sklearn.linear_model import LogisticRegression

        length_centre = float(_log_lengths(texts).mean())
        regression = LogisticRegression(C=_INVERSE_PENALTY, class_weight="balanced", solver="newton-cg")
        regression.fit(_features(texts, length_centre), labels)
        return cls(regression.coef_[0].astype(np.float32), float(regression.intercept_[0]), length_centre)

    def is_positive(self, texts: Sequence[str]) -> Bool[np.ndarray, " texts"]:
        return _features(texts, self.length_centre) @ self.weights + self.intercept > 0


class FittedScorer(TextScorer):
    """1 if the reply is more like the data's positive replies than its negative ones.

    No study file names this scorer. A study that names no `behaviour` fits one.
    """

    identity: str
    """The hash of the classifier, which stands for it in the keys of stages."""
    classifier: Any = Field(exclude=True, repr=False)

    @property
    def description(self) -> str:
        return "the share of replies whose wording and length are like those of the data's positive replies"

    @property
    def is_share(self) -> bool:
        return True

    def score(self, exchanges: Sequence[Exchange], tools: Tools) -> list[float | None]:
        if not exchanges:
            return []
        return self.classifier.is_positive([reply for _, reply in exchanges]).astype(float).tolist()
