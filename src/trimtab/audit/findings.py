"""What an audit tells its reader."""

from collections.abc import Iterable, Sequence

from trimtab.audit.lineage import Lineage, is_fit
from trimtab.core.artifact import Reference
from trimtab.core.files import Record
from trimtab.core.hashing import digest

_NO_WEIGHTS = digest({})


def _data(lineage: Lineage, reference: Reference) -> Record:
    facts = lineage.facts(reference)
    files = lineage.rows(reference)["source"].unique().sort().to_list()
    return {"artifact": reference.place, "files": files, "fingerprint": facts["fingerprint"], "rows": facts["rows"]}


def _verdict(lineage: Lineage, report: Reference) -> Record:
    """A report that records no rules was judged under those of the release that wrote it."""
    facts = lineage.facts(report)
    rules = facts.get("rules") or lineage.records[report]["origin"]["trimtab"]
    return {"artifact": report.place, "verdict": facts["verdict"], "rules": rules}


def _models(records: Iterable[Record]) -> list[Record]:
    """Each model once. `trimtab check` reads a model without its weights, and a run reuses that work."""
    models = {record["model"]["fingerprint"]: record["model"] for record in records if record["model"]}
    with_weights = {model["id"] for model in models.values() if model["weights"] != _NO_WEIGHTS}
    return [model for model in models.values() if model["weights"] != _NO_WEIGHTS or model["id"] not in with_weights]


def findings(study: str, lineage: Lineage, roots: Sequence[Reference], approval: Record | None = None) -> Record:
    """Rows are read only where every hash holds, so after a fault nothing is stated about them."""
    sound, records = not lineage.faults, lineage.records
    results = [one for one, record in records.items() if one.stage == "report" or is_fit(record)]
    leaks = sorted({leak for result in results for leak in lineage.leaks(result)}) if sound else []
    unknown = sorted(one.place for one in results if sound and not lineage.imported_rows(one).is_complete)
    is_settled = sound and (leaks or not unknown)
    present = {one: record for one, record in records.items() if one.place not in lineage.withheld}
    return {
        "study": study,
        "passed": sound and not leaks,
        "faults": sorted(set(lineage.faults)) + leaks,
        "heldout_reached_a_fit_or_choice": bool(leaks) if is_settled else None,
        "imports_of_unknown_origin": unknown,
        "results": [root.model_dump() for root in roots],
        "verdicts": [_verdict(lineage, one) for one in present if one.stage == "report" and sound],
        "approval": approval,
        "signature": None,  # Only a bundle has one of its own.
        "files_hashed": len(records) + sum(len(record["files"]) for record in present.values()),
        "caches_freed": len(lineage.freed),
        "models": _models(records.values()),
        "data": [_data(lineage, one) for one in present if one.stage == "row_set" and sound],
        "artifacts": [
            {"artifact": one.place, "content": one.content}
            | {name: record[name] for name in ("created", "version", "inputs", "origin")}
            for one, record in sorted(records.items(), key=lambda item: item[1]["created"])
            if not one.cache
        ],
    }
