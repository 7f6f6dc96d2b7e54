"""How well a scorer agrees with given labels."""

from dataclasses import dataclass

from trimtab.stats.intervals import Interval, mean_interval
from trimtab.stats.scores import Metric

LABEL_ARM, SCORER_ARM = "label", "scorer"


@dataclass(frozen=True)
class Agreement:
    accuracy: Interval | None
    kappa: float | None
    """Cohen's kappa, or None where labels and scores are all of one class."""
    missed: int
    false_alarms: int
    scored: int
    unscored: int


def agreement(metric: Metric) -> Agreement:
    """A score of a half or more counts as finding the behaviour."""
    from sklearn.metrics import cohen_kappa_score, confusion_matrix

    everything = metric.paired(SCORER_ARM, against=LABEL_ARM)
    if (pairs := everything.drop_nulls()).is_empty():
        return Agreement(None, None, 0, 0, 0, everything.height)
    labels, found = (pairs[column].to_numpy() >= 0.5 for column in ("before", "after"))
    (_, false_alarms), (missed, _) = confusion_matrix(labels, found, labels=[False, True])
    return Agreement(
        accuracy=mean_interval((labels == found).astype(float), pairs["group"].to_list(), (0, 1)),
        kappa=float(cohen_kappa_score(labels, found)) if len({*labels, *found}) > 1 else None,
        missed=int(missed),
        false_alarms=int(false_alarms),
        scored=pairs.height,
        unscored=everything.height - pairs.height,
    )
