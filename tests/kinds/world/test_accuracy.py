import numpy as np
import pytest

from trimtab.kinds.world.accuracy import Accuracies, Reading, reading_criteria
from trimtab.kinds.world.changes import errors
from trimtab.kinds.world.fit import commonest_by_step


def reading(name, linear, untrained, commonest):
    noise = np.random.default_rng(len(name)).normal(0, 0.01, (3, 40))
    trained, control = ({"linear": Accuracies(1, one, one)} for one in (linear + noise[0], untrained + noise[1]))
    return Reading(name, trained, control, commonest + noise[2])


@pytest.mark.parametrize(
    ("own", "rival", "unmet"),
    [
        ((0.9, 0.6, 0.5), (0.6, 0.6, 0.5), []),
        ((0.9, 0.88, 0.5), (0.6, 0.6, 0.5), ["Untrained model"]),
        ((0.9, 0.6, 0.5), (0.9, 0.6, 0.7), ["Rival other"]),
        ((0.9, 0.6, 0.8), (0.7, 0.6, 0.5), ["Rival other"]),
        ((0.9, 0.6, 0.88), (0.5, 0.5, 0.6), ["Commonest label"]),
    ],
)
def test_the_probe_must_be_clearly_ahead_of_each_control_and_not_by_easier_labels(own, rival, unmet):
    criteria = reading_criteria([reading("own", *own), reading("other", *rival)], list(map(str, range(40))))
    assert [one.name for one in criteria if one.state != "passed"] == unmet


def test_the_guess_is_the_commonest_scored_label_at_each_step():
    labels, numbers = np.array([[0, 0, 0, 1, 2, 2, 2, 1, 0]]).T, np.array([0, 0, 0, 0, 1, 1, 1, 1, 2])
    assert commonest_by_step(labels, labels != 0, numbers)[:, 0].tolist() == [1, 2, 2]


def test_errors_count_both_the_invalid_predictions_and_the_missed_steps():
    assert errors(np.array([[1, 2, 9], [1, 9, 2], [8, 9, 1]]), frozenset({1, 2})).tolist() == [0, 2, 4]
