"""What an imported file was fitted on: found in this home if the file does not say, and stated in the report."""

from collections.abc import Iterator
from pathlib import Path

from trimtab.core.artifact import FACTS, RECORD, Reference
from trimtab.core.files import Record, decoded
from trimtab.core.ledger import Ledger
from trimtab.core.result import Result
from trimtab.core.storage import Storage
from trimtab.data.fitted_rows import UNKNOWN, FittedRows
from trimtab.export.importing import Provenance
from trimtab.stages.fitted_rows import IMPORTED, WithFittedRows, assets_of, fitted_rows_of_report
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

_VECTORS_FILE = "directions.safetensors"


def _facts(storage: Storage, place: str) -> Record:
    with storage.open(name := f"{place}/{FACTS}") as file:
        return decoded(file.read(), name)


def _reports(storage: Storage) -> Iterator[tuple[str, Record]]:
    """The place and the record of each report in the home."""
    for entry in Ledger(storage).entries("results"):
        result = Reference(**entry["artifact"])
        if result.stage == "report" and (record := storage.read(f"{result.place}/{RECORD}")):
            yield result.place, record


def _has_made(storage: Storage, report: Record, file: Provenance) -> bool:
    """Whether a report's study stored this very file, or registered its direction. One that imported it has not."""
    made: set[str] = set()
    for asset in assets_of(report):
        record = storage.read(f"{asset.place}/{RECORD}")
        if record and asset.stage == IMPORTED and file.sha256 in _facts(storage, asset.place).get("sha256", ()):
            return False
        if record and _VECTORS_FILE in record["files"]:
            made.update(record["files"].values())
            made.update(direction["hash"] for direction in _facts(storage, asset.place)["directions"])
    return file.sha256 in made or file.direction in made


def fitted_rows_of_file(storage: Storage, file: Provenance) -> FittedRows:
    """The rows that a file names, or else those of the studies in this home that made it."""
    if file.fitted_on:
        return file.fitted_on
    makers = [
        report
        for place, report in _reports(storage)
        if (place == file.report if file.report else _has_made(storage, report, file))
    ]
    return FittedRows.union(fitted_rows_of_report(storage, report) for report in makers) if makers else UNKNOWN


class Reuse(Result):
    """How the study's prompts stand to the rows that its imported files were fitted and chosen on."""

    prompts_kept_out: int
    """How many prompts went to the select split in place of the held-out one."""
    rows_are_known: bool
    remarks: list[str]


@stage(role="report")
def reuse(ctx: StageContext, folder: Path, imported: WithFittedRows, prompts_kept_out: int) -> Reuse:
    remarks = []
    if prompts_kept_out:
        remarks.append(
            f"{prompts_kept_out} prompts were kept out of the held-out split, because the imported direction was "
            "fitted or chosen on them or on others of their group. They are in the select split."
        )
    rows_are_known = imported.fitted_on.is_complete
    if not rows_are_known:
        remarks.append(
            "It is unknown which rows the imported direction was first fitted on. The result holds only if the "
            "held-out prompts were not among them."
        )
    return Reuse(prompts_kept_out=prompts_kept_out, rows_are_known=rows_are_known, remarks=remarks)
