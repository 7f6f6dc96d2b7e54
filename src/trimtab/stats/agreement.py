"""How well a scorer agrees with given labels."""

from dataclasses import dataclass

from trimtab.stats.intervals import Interval, mean_interval
from trimtab.stats.scores import Metric

LABEL_ARM, SCORER_ARM = "label", "scorer"


@dataclass(frozen=True)
class Agreement:
    """A scorer against labels: its accuracy, and the counts of its two sorts of error."""

    accuracy: Interval | None
    kappa: float | None
    """Cohen's kappa, or None where labels and scores are all of one class."""
    missed: int
    false_alarms: int
    scored: int
    unscored: int


def agreement(metric: Metric) -> Agreement:
    """Compare the scorer's arm with the labels' arm. A score of a half or more counts as finding the behaviour."""
    from sklearn.metrics import cohen_kappa_score, confusion_matrix

    everything = metric.paired(SCORER_ARM, against=LABEL_ARM)
    pairs = everything.drop_nulls()
    if pairs.is_empty():
        return Agreement(accuracy=None, kappa=None, missed=0, false_alarms=0, scored=0, unscored=everything.height)
    labels = pairs["before"].to_numpy() >= 0.5
    found = pairs["after"].to_numpy() >= 0.5
    has_both_classes = len({*labels, *found}) > 1
    (_, false_alarms), (missed, _) = confusion_matrix(labels, found, labels=[False, True])
    return Agreement(
        accuracy=mean_interval((labels == found).astype(float), pairs["group"].to_list(), (0, 1)),
        kappa=float(cohen_kappa_score(labels, found)) if has_both_classes else None,
        missed=int(missed),
        false_alarms=int(false_alarms),
        scored=pairs.height,
        unscored=everything.height - pairs.height,
    )
