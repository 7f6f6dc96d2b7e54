"""The rows that a direction was fitted and chosen on, in a form that can be shared: hashes, and never the texts."""

import base64
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import polars as pl

from trimtab.core.files import Record
from trimtab.core.hashing import digest
from trimtab.data.near_copies import without_punctuation

FITTED_ON = "fitted_on"
"""The key of these rows in the header of a file that trimtab wrote."""

_HASH_BYTES = 8


def _hashes(subjects: Iterable[str]) -> list[bytes]:
    texts = without_punctuation(pl.Series(list(subjects), dtype=pl.String))
    return [hashlib.sha256(text.encode()).digest()[:_HASH_BYTES] for text in texts]


@dataclass(frozen=True)
class FittedRows:
    """Prompts or statements, each known whatever its case, spacing and punctuation."""

    hashes: frozenset[bytes] = frozenset()
    is_complete: bool = True
    """False if the direction descends from a file that does not say what it was fitted on."""

    @classmethod
    def of(cls, subjects: Iterable[str]) -> Self:
        return cls(frozenset(_hashes(subjects)))

    @classmethod
    def of_data_set(cls, rows: pl.DataFrame) -> Self:
        """All of a data set's rows that are not held out."""
        return cls.of(rows.filter(pl.col("split") != "heldout")["subject"].unique())

    @classmethod
    def union(cls, parts: Iterable["FittedRows"]) -> Self:
        parts = list(parts)
        return cls(frozenset().union(*(part.hashes for part in parts)), all(part.is_complete for part in parts))

    def holds(self, subjects: Iterable[str]) -> pl.Series:
        """Whether each of these subjects is among the rows."""
        return pl.Series([one in self.hashes for one in _hashes(subjects)], dtype=pl.Boolean)

    @property
    def identity(self) -> str:
        return digest(self.to_json())

    def to_json(self) -> Record:
        return {"hashes": base64.b64encode(b"".join(sorted(self.hashes))).decode(), "complete": self.is_complete}

    @classmethod
    def from_json(cls, record: Any) -> Self:
        """Raises KeyError, TypeError or ValueError for anything that `to_json` did not write."""
        joined = base64.b64decode(record["hashes"], validate=True)
        if len(joined) % _HASH_BYTES or not isinstance(record["complete"], bool):
            raise ValueError("its record of the rows that it was fitted on is damaged")
        hashes = (joined[start : start + _HASH_BYTES] for start in range(0, len(joined), _HASH_BYTES))
        return cls(frozenset(hashes), record["complete"])


UNKNOWN = FittedRows(is_complete=False)
