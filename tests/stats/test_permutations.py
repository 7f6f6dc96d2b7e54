"""Permutation tests on rows that come in groups."""

import numpy as np
import pytest
from scipy.stats import rankdata

from trimtab.stats.intervals import placebo_p
from trimtab.stats.permutations import permuted_by_group

GROUPS = 24
STUDIES = 200


def one_label_to_a_group(generator):
    groups = np.repeat(np.arange(GROUPS), generator.integers(1, 12, GROUPS))
    return groups, generator.permutation(np.arange(GROUPS) % 2)[groups]


def contrast_pairs(generator):
    return np.repeat(np.arange(GROUPS), 2), np.tile([0, 1], GROUPS)


def single_rows(generator):
    return np.arange(2 * GROUPS), np.tile([0, 1], GROUPS)


def significant_studies(design, effect, by_group=True):
    significant = 0
    for seed in range(STUDIES):
        generator = np.random.default_rng(seed)
        groups, labels = design(generator)
        order = generator.permutation(len(groups))
        groups, labels = groups[order], labels[order]
        ranks = rankdata(
            generator.normal(size=2 * GROUPS)[groups] + generator.normal(0, 0.3, len(groups)) + effect * labels
        )
        units = groups if by_group else np.arange(len(groups))
        permutations = [labels, *permuted_by_group(labels, [str(unit) for unit in units], 19, seed + STUDIES)]
        found, *by_chance = [ranks[one == 1].mean() - ranks[one == 0].mean() for one in permutations]
        significant += placebo_p(found, by_chance) <= 0.05
    return significant


@pytest.mark.parametrize("design", [one_label_to_a_group, contrast_pairs, single_rows])
def test_nulls_are_rarely_significant_and_real_effects_nearly_always_are(design):
    assert significant_studies(design, effect=0) <= 15
    assert significant_studies(design, effect=2) >= 180


def test_the_same_nulls_are_often_significant_when_their_groups_are_ignored():
    assert significant_studies(one_label_to_a_group, effect=0, by_group=False) > 30


def test_a_group_keeps_one_label_or_its_own_mix_of_labels():
    groups = np.array(list("abcabcdc"))
    labels = np.array([0, 1, 1, 0, 1, 0, 1, 0])
    permutations = np.array(list(permuted_by_group(labels, list(groups), 50, seed=0)))
    for whole in "abd":
        assert (np.ptp(permutations[:, groups == whole], axis=1) == 0).all()
    assert (permutations[:, groups == "c"].sum(axis=1) == 1).all()
    assert np.ptp(permutations, axis=0).all()
