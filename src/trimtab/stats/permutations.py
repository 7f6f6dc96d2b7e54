"""Permute labels in a way that keeps the dependence between the rows of a group."""

from collections.abc import Iterator, Sequence

import numpy as np


def permuted_by_group(labels: np.ndarray, groups: Sequence[str], count: int, seed: int) -> Iterator[np.ndarray]:
    """`count` permutations of the labels.

    Groups whose rows all have one label exchange their labels as wholes, because their rows are not independent.
    A group that has several labels, such as a contrast pair, has them shuffled among its own rows.
    """
    generator = np.random.default_rng(seed)
    _, first_rows, group_of_row = np.unique(groups, return_index=True, return_inverse=True)
    first_labels = labels[first_rows]
    differs_from_first = labels != first_labels[group_of_row]
    differing_rows_per_group = np.bincount(group_of_row, weights=differs_from_first)
    has_one_label = differing_rows_per_group == 0
    in_mixed_group = ~has_one_label[group_of_row]
    rows_by_group = np.argsort(group_of_row)
    for _ in range(count):
        group_labels = first_labels.copy()
        group_labels[has_one_label] = generator.permutation(first_labels[has_one_label])

        # Sorting by group, and then by a random number, puts each group's rows in a random order.
        random_numbers = generator.random(len(labels))
        shuffled_by_group = np.lexsort((random_numbers, group_of_row))
        within_groups = np.empty_like(labels)
        within_groups[rows_by_group] = labels[shuffled_by_group]

        yield np.where(in_mixed_group, within_groups, group_labels[group_of_row])
