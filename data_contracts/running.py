"""Run a Great Expectations suite on a table, store the result, and turn each failure into a sentence."""

import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import polars as pl

from trimtab.core.errors import BadInput, listing
from trimtab.core.files import Record
from trimtab.data_contracts.validation import Finding

ROW = pl.format("{} row {}", "source", "row")
"""Says where a line of a data set is in the user's file."""

_SOURCE = "trimtab"
_POSITION = "trimtab_position"
_LISTS_OF_EVERY_FAILURE = ("unexpected_list", "unexpected_index_list", "unexpected_index_query")
_LONGEST_OBSERVED_VALUE = 200
_IN_USE = threading.RLock()


@cache
def _context() -> Any:
    """trimtab's one Data Context. `get_context` is avoided, since it would replace the host program's context."""
    from great_expectations.data_context import EphemeralDataContext
    from great_expectations.data_context.types import base

    class UnsavedContext(EphemeralDataContext):
        def _save_project_config(self) -> None:
            """Skip writing the configuration as YAML after every change. It is slow, and nothing reads it back."""

    config = base.DataContextConfig(
        store_backend_defaults=base.InMemoryStoreBackendDefaults(),
        progress_bars=base.ProgressBarsConfig(globally=False),
        analytics_enabled=False,
    )
    return UnsavedContext(config)


@contextmanager
def great_expectations_context() -> Iterator[Any]:
    """Give trimtab's Data Context. Suites must be run inside this block.

    Great Expectations needs the process to have a current context. If the host program has set one, it stays in place.
    Otherwise trimtab's own is the current one until the block ends.
    """
    from great_expectations.data_context.data_context.context_factory import project_manager
    from great_expectations.exceptions import DataContextRequiredError

    with _IN_USE:
        try:
            current = project_manager.get_current_project()
        except DataContextRequiredError:
            current = None
        if current is None:
            project_manager.set_project(_context())
        try:
            yield _context()
        finally:
            if current is None:
                project_manager.set_project(None)


def _validated(suite: Any, table: pl.DataFrame) -> Any:
    """The suite's result on a table, with one result for each expectation, in the suite's order."""
    for position, expectation in enumerate(suite.expectations):
        expectation.meta = (expectation.meta or {}) | {_POSITION: position}
    with great_expectations_context() as context:
        # A data source keeps its last table and that table's metrics, so each table gets a new one.
        source = context.data_sources.add_pandas(_SOURCE)
        try:
            whole = source.add_dataframe_asset("table").add_batch_definition_whole_dataframe("whole")
            batch = whole.get_batch({"dataframe": table.to_pandas()})
            # BOOLEAN_ONLY would be cheaper, but a failure must name its rows.
            outcome = batch.validate(suite, result_format="COMPLETE")
        finally:
            context.data_sources.delete(_SOURCE)
    outcome.results.sort(key=lambda result: result.expectation_config.meta[_POSITION])
    for configured in (*suite.expectations, *(result.expectation_config for result in outcome.results)):
        configured.meta.pop(_POSITION, None)
    return outcome


def _store(folder: Path, name: str, suite: Any, outcome: Any) -> None:
    """Write the suite and its result. Times are left out, so that the same table always gives the same files."""
    outcome.meta = {"great_expectations_version": outcome.meta["great_expectations_version"]}
    for result in outcome.results:
        for key in _LISTS_OF_EVERY_FAILURE:  # Their `partial_` forms stay.
            result.result.pop(key, None)
    documents: dict[str, Record] = {"suite": suite.to_json_dict(), "result": outcome.to_json_dict()}
    for ending, document in documents.items():
        (folder / f"{name}.{ending}.json").write_text(json.dumps(document, indent=1, sort_keys=True), encoding="utf-8")


def _refuse_errors(expectation: Any, result: Any) -> None:
    """Great Expectations reports an expectation that it could not compute as a mere failure."""
    details = result.exception_info or {}
    for detail in [details] if "raised_exception" in details else details.values():
        if detail["raised_exception"]:
            raise BadInput(
                f"The expectation that {expectation.description} cannot be computed: {detail['exception_message']}. "
                "Check that its arguments suit the column's type."
            )


def _finding(expectations: Sequence[Any], results: Sequence[Any], places: Sequence[str]) -> Finding:
    """The one finding of the expectations that share a description."""
    first = expectations[0]
    failed = [result for result in results if not result.success]
    message = None
    if failed:
        where = f": {listing(places)}" if len(places) else ""
        observed = failed[0].result.get("observed_value")
        if not where and observed:
            where = f": it found {str(observed)[:_LONGEST_OBSERVED_VALUE]}"
        remedy = first.meta.get("remedy", "Correct the data, or the suite.")
        message = f"Expected that {first.description}, but it is not so{where}. {remedy}"
    return Finding(rule=first.description, expectation=type(first).__name__, passed=not failed, message=message)


def run_suite(
    folder: Path,
    suite: Any,
    lines: pl.DataFrame,
    place: pl.Expr = ROW,
    *,
    columns: Sequence[str] | None = None,
    prefix: str = "",
) -> list[Finding]:
    """Run a suite on a table, write `NAME.suite.json` and `NAME.result.json` to the folder, and give the findings.

    `place` says where a line is, and is computed only for the lines that fail. The suite sees the distinct lines of the
    other columns, which keeps a large table small. If `columns` are given, it sees every line of those instead.
    `prefix` starts the names of the two files.
    """
    if columns is None:
        table = lines.drop(place.meta.root_names()).unique(maintain_order=True)
    else:
        table = lines.select(columns)

    def places_of(results: Sequence[Any]) -> Sequence[str]:
        indices = {index for result in results for index in result.result.get("unexpected_index_list") or ()}
        if not indices:
            return []
        if columns is None:
            failing = lines.join(table[sorted(indices)], table.columns, "semi", nulls_equal=True, maintain_order="left")
        else:
            failing = lines[sorted(indices)]
        return failing.select(place).to_series().unique(maintain_order=True).to_list()

    outcome = _validated(suite, table)
    by_description: dict[str, list[int]] = {}
    for position, expectation in enumerate(suite.expectations):
        _refuse_errors(expectation, outcome.results[position])
        by_description.setdefault(expectation.description, []).append(position)
    findings = []
    for positions in by_description.values():
        expectations = [suite.expectations[position] for position in positions]
        results = [outcome.results[position] for position in positions]
        failed = [result for result in results if not result.success]
        findings.append(_finding(expectations, results, places_of(failed)))
    _store(folder, f"{prefix}{suite.name}", suite, outcome)
    return findings
