"""Assign groups to splits, so that new rows never move old ones."""

import hashlib

import polars as pl

from trimtab.data.spec import Shares

SPLITS = ("train", "select", "heldout")


def split_of(group: str, shares: Shares) -> str:
    place = int.from_bytes(hashlib.sha256(group.encode()).digest()[:6]) / 2**48
    return "train" if place < shares.train else "select" if place < shares.train + shares.select else "heldout"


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
    return subjects.replace_strict(
        distinct, pl.Series([hashlib.sha256(one.encode()).hexdigest()[:16] for one in roots])
    )


def aligned(table: pl.DataFrame, own: pl.DataFrame) -> pl.DataFrame:
    """A group or statement that the study's `own` data has keeps the split that it has there."""
    for key in ("group", "subject"):
        known = dict(own.select(key, "split").iter_rows())
        table = table.with_columns(split=pl.col(key).replace_strict(known, default=pl.col("split")))
    return table
