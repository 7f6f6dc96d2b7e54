"""The labels of a split, as places in an order."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from trimtab.core.errors import BadInput, listing
from trimtab.stages.sets import Split


def labels_of(split: Split) -> list[str]:
    """The split's distinct labels, sorted, so that they tell nothing of their order."""
    return split.rows["target"].drop_nulls().unique().sort().to_list()


def places_of(split: Split, order: Sequence[str]) -> Int[np.ndarray, " examples"]:
    """The place of each example's label in an order."""
    require_every_label(split, order)
    place_of = {label: place for place, label in enumerate(order)}
    return np.array([place_of[label] for label in split.rows["target"]])


def require_every_label(split: Split, order: Sequence[str]) -> None:
    """Refuse a split whose labels are not exactly those of the order."""
    labels = labels_of(split)
    if not labels:
        raise BadInput(
            "`circle` needs a label such as Monday for each row, and the data has only two classes. Name the column "
            "of labels under `data.label`, and give no `positive_label`."
        )
    if unknown := [label for label in labels if label not in order]:
        raise BadInput(
            f"The data has the labels {listing(map(repr, unknown))}, which `circle.order` lacks. List every label "
            "there as the data spells it, or remove those rows."
        )
    if missing := [label for label in order if label not in labels]:
        raise BadInput(
            f"The {split.result.split} split has no example of {listing(map(repr, missing))}. Every label of "
            "`circle.order` must stand in every split, so add rows for each."
        )


def require_spans(split: Split, key: str) -> None:
    if not split.result.spans:
        raise BadInput(
            f"`{key}` must know which words of a text its label is about. Name the column that quotes them under "
            "`data.span`."
        )
