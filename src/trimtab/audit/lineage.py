"""Walk from results back to their data rows, hashing every file on the way."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import polars as pl

from trimtab.core.artifact import FACTS, RECORD, Reference, key_of, sources_of
from trimtab.core.errors import Damaged
from trimtab.core.files import Record, decoded
from trimtab.core.hashing import canonical
from trimtab.core.storage import Storage
from trimtab.core.store import altered
from trimtab.data.fitted_rows import FittedRows
from trimtab.kinds.earlier_releases import FITTING_STAGES, TESTED_SPLITS
from trimtab.stages.fitted_rows import IMPORTED, stored_fitted_rows
from trimtab.stages.sets import ROWS, subjects

_SPLIT_STAGES = ("train_split", "select_split")
_DATA_STAGES = ("row_set", "side_sets")


def is_fit(record: Record) -> bool:
    """Whether an artifact was made by a stage that fits or chooses."""
    return record["role"] == "fit" if "role" in record else record["stage"] in FITTING_STAGES


def _leaves_out_heldout_rows(record: Record) -> bool:
    return record.get("leaves_out_heldout_rows", record["stage"] in _SPLIT_STAGES)


@dataclass
class Lineage:
    storage: Storage
    records: dict[Reference, Record] = field(default_factory=dict)
    freed: set[Reference] = field(default_factory=set)
    faults: list[str] = field(default_factory=list)
    withheld: frozenset[str] = frozenset()
    """The places of the artifacts that a bundle holds only the record of, because they are another study's."""

    @classmethod
    def of(
        cls, storage: Storage, roots: Iterable[Reference], *, hashing: bool = True, withheld: Iterable[str] = ()
    ) -> "Lineage":
        """Without `hashing`, only records are read, and not those of caches."""
        lineage, seen, waiting = cls(storage, withheld=frozenset(withheld)), set(), list(roots)
        while waiting:
            if (reference := waiting.pop()) not in seen and (hashing or not reference.cache):
                seen.add(reference)
                before = len(lineage.faults)
                try:
                    waiting += lineage._visit(reference, hashing)
                except Damaged as damage:
                    lineage.faults.append(str(damage))
                if reference.cache and len(lineage.faults) > before:
                    lineage.faults[-1] += " It is a cache, which `trimtab gc --yes` removes."
        return lineage

    def _visit(self, reference: Reference, hashing: bool) -> list[Reference]:
        place = reference.place
        record = self.storage.read(f"{place}/{RECORD}")
        if record and hashing and place not in self.withheld:
            self.faults += [f"{name} is missing or has changed." for name in altered(self.storage, place, record)]
        if record is None or Reference.to(record) != reference:
            if reference.cache and (record is None or key_of(record) == reference.key):
                self.freed.add(reference)
                return []
            raise Damaged(f"{place} is {'not the artifact that was built on' if record else 'missing'}.")
        keyed = canonical(record["arguments"])
        if any(one["content"] not in keyed for one in record["inputs"].values()):
            raise Damaged(f"{place} lists an input that its key does not cover.")
        self.records[reference] = record
        return sources_of(record)

    def facts(self, reference: Reference) -> Record:
        with self.storage.open(name := f"{reference.place}/{FACTS}") as file:
            return decoded(file.read(), name)

    def rows(self, reference: Reference) -> pl.DataFrame:
        with self.storage.open(f"{reference.place}/{ROWS}") as file:
            return pl.read_parquet(file.read())

    def above(self, references: Iterable[Reference]) -> set[Reference]:
        """These artifacts and all that they were made from."""
        found, waiting = set(), list(references)
        while waiting:
            if (reference := waiting.pop()) in self.records and reference not in found:
                found.add(reference)
                waiting += sources_of(self.records[reference])
        return found

    def direct_inputs(self, results: Iterable[Reference]) -> set[Reference]:
        """These results, and the assets that the reports among them name."""
        found = {result for result in results if result in self.records}
        reports = [self.records[result] for result in found if result.stage == "report"]
        return found | {source for report in reports for source in sources_of(report)}

    def _behind_fits(self, result: Reference) -> set[Reference]:
        """A result's fits and choices, and all that they were made from."""
        return self.above(one for one in self.above([result]) if is_fit(self.records[one]))

    def fitted_splits(self, result: Reference) -> list[Reference]:
        """The splits that a result's fits and choices saw, as far as their rows can be read."""
        splits = [one for one in self._behind_fits(result) if _leaves_out_heldout_rows(self.records[one])]
        return [one for one in splits if one.place not in self.withheld]

    def imported_rows(self, result: Reference) -> FittedRows:
        """The rows that a report's imported files were fitted and chosen on. There are none if it imports nothing."""
        imported = self.records[result]["inputs"].get(f"assets.{IMPORTED}")
        return stored_fitted_rows(self.storage, Reference(**imported).place) if imported else FittedRows()

    def leaks(self, result: Reference) -> list[str]:
        """The ways in which a result's held-out rows reached one of its fits or choices."""
        found = []
        for one in self._behind_fits(result):
            record = self.records[one]
            if one.stage == "heldout_split":
                found.append(f"{one.place} is an input of a fit or a choice.")
            elif not _leaves_out_heldout_rows(record) and any(
                each.stage in _DATA_STAGES for each in sources_of(record)
            ):
                found.append(f"{one.place} read a whole data set, held-out rows included.")
        inputs = self.records[result]["inputs"]
        for asset in self.records[result]["arguments"].get("apart_from_fits", TESTED_SPLITS):
            if f"assets.{asset}" not in inputs:
                continue
            hidden = subjects(self.rows(Reference(**inputs[f"assets.{asset}"])))
            if reused := self.imported_rows(result).holds(hidden).sum():
                found.append(f"The direction that {result.place} imports was fitted on {reused} held-out prompts.")
            for one in self.fitted_splits(result):
                if shared := hidden & subjects(self.rows(one)):
                    found.append(f"{len(shared)} held-out prompts also stand in {one.place}.")
        return sorted(found)
