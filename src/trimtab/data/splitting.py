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

    first: dict[str, str] = {}
    for row_id, subject in zip(ids, subjects, strict=True):
        least, most = sorted((root(first.setdefault(row_id, subject)), root(subject)))
        parent[most] = least
    return pl.Series([hashlib.sha256(root(subject).encode()).hexdigest()[:16] for subject in subjects])
