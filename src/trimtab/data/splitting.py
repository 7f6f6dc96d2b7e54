"""Assign groups to splits, so that new rows never move old ones."""

import hashlib

import polars as pl

from trimtab.data.spec import Shares

SPLITS = ("train", "select", "heldout")


def split_of(group: str, shares: Shares) -> str:
    place = int.from_bytes(hashlib.sha256(group.encode()).digest()[:6]) / 2**48
    return "train" if place < shares.train else "select" if place < shares.train + shares.select else "heldout"


def _group_name(least_subject: str) -> str:
    return hashlib.sha256(least_subject.encode()).hexdigest()[:16]


def group_names(subjects: pl.Series) -> pl.Series:
    """The name of the group whose least subject each of these is. A null stays null."""
    distinct = subjects.drop_nulls().unique()
    names = pl.Series([_group_name(subject) for subject in distinct], dtype=pl.String)
    return subjects.replace_strict(distinct, names, default=None, return_dtype=pl.String)


def linked_groups(ids: pl.Series, subjects: pl.Series) -> pl.Series:
    """Group the rows that share a subject, directly or through other rows. A group takes its least subject's hash."""
    parent: dict[str, str] = {}

    def root(subject: str) -> str:
        while (above := parent.setdefault(subject, subject)) != subject:
            parent[subject] = parent[above]
            subject = above
        return subject

    links = pl.DataFrame({"id": ids, "own": subjects}).select("own", first=pl.col("own").first().over("id"))
    for linked in links.filter(pl.col("own") != pl.col("first")).iter_rows():
        least, most = sorted(map(root, linked))
        parent[most] = least
    distinct = subjects.unique()
    roots = (root(subject) if subject in parent else subject for subject in distinct)
    return subjects.replace_strict(distinct, pl.Series([_group_name(one) for one in roots]))


def aligned(table: pl.DataFrame, own: pl.DataFrame) -> pl.DataFrame:
    """A group or statement that the study's `own` data has keeps the split that it has there.

    Near copies that were grouped with such a statement go with it.
    """
    for key in ("group", "subject"):
        known = dict(own.select(key, "split").iter_rows())
        table = table.with_columns(split=pl.col(key).replace_strict(known, default=pl.col("split")))
    if "copy_of" not in table.columns:
        return table
    is_joined = pl.col("copy_of").eq_missing(pl.col("group"))
    known_split = pl.when(pl.col("subject").is_in(own["subject"].implode())).then("split")
    of_a_copy = known_split.fill_null(known_split.max().over("group"))
    table = table.with_columns(split=pl.when(is_joined).then(of_a_copy).fill_null(pl.col("split")))
    is_parted = is_joined & (pl.col("split").n_unique().over("group") > 1)
    return table.with_columns(group=pl.when(is_parted).then(pl.format("{}.{}", "group", "split")).otherwise("group"))
