"""Find shares that hold out enough groups of a data set, and still leave enough to fit and choose on."""

from collections.abc import Callable, Iterator

import polars as pl

from trimtab.data.spec import Shares
from trimtab.data.splitting import split_of

_STEP = 5
_SELECT = (20, 25, 15)
_LEAST_SHARE = 25
"""In percent, as are the two above: the least for the train split, or for the select split where there is no train."""
_ENOUGH_GROUPS = 10
"""The train and select splits keep this many groups, or all that they have if that is fewer."""


def _candidates(has_train: bool) -> Iterator[Shares]:
    """The smallest held-out share first."""
    for heldout in range(25, 100, _STEP):
        for select in _SELECT if has_train else [100 - heldout]:
            train = 100 - heldout - select
            if (train if has_train else select) >= _LEAST_SHARE:
                yield Shares(train=train / 100, select=select / 100, heldout=heldout / 100)


def _split_by(rows: pl.DataFrame, shares: Shares) -> pl.DataFrame:
    groups = rows["group"].unique()
    splits = pl.Series([split_of(group, shares) for group in groups])
    return rows.with_columns(split=pl.col("group").replace_strict(groups, splits))


def _classes(rows: pl.DataFrame) -> set[bool | str]:
    """A target that is a JSON list holds numbers, and names no class."""
    names = {target for target in rows["target"].drop_nulls().unique() if not target.startswith("[")}
    return names.union(rows["label"].drop_nulls().unique())


def _still_suffices(before: pl.DataFrame, after: pl.DataFrame) -> bool:
    """Whether a split keeps enough groups, and every class that it had."""
    has_groups = after["group"].n_unique() >= min(_ENOUGH_GROUPS, before["group"].n_unique())
    return has_groups and _classes(before) <= _classes(after)


def shares_with_enough(rows: pl.DataFrame, is_enough: Callable[[pl.DataFrame], bool]) -> Shares | None:
    """The shares with the fewest held-out rows under which `is_enough` holds of these very rows, if there are any."""
    for shares in _candidates(has_train=(rows["split"] == "train").any()):
        changed = _split_by(rows, shares)
        kept = (_still_suffices(rows.filter(split=name), changed.filter(split=name)) for name in ("train", "select"))
        if all(kept) and is_enough(changed):
            return shares
    return None


def as_yaml(shares: Shares) -> str:
    return f"{{train: {shares.train:g}, select: {shares.select:g}, heldout: {shares.heldout:g}}}"
