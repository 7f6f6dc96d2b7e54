"""Run a suite, and turn each failure into a sentence that names the rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from trimtab.core.artifact import Artifact
from trimtab.core.errors import listing
from trimtab.core.files import Record
from trimtab.core.result import Result

ROW = pl.format("{} row {}", "source", "row")


@dataclass(frozen=True)
class Rule:
    statement: str
    expectation: str
    """The name of a class in `great_expectations.expectations`."""
    options: dict[str, Any]
    remedy: str


def between(statement: str, column: str, low: float | None, high: float | None, remedy: str) -> Rule:
    return Rule(
        statement, "ExpectColumnValuesToBeBetween", {"column": column, "min_value": low, "max_value": high}, remedy
    )


def not_empty(statement: str, remedy: str) -> Rule:
    """Expectations about values all pass on a table with none."""
    return Rule(statement, "ExpectTableRowCountToBeBetween", {"min_value": 1}, remedy)


class Finding(Result):
    rule: str
    expectation: str
    passed: bool
    message: str | None


class Findings(Result):
    findings: list[Finding]


class Validation(Artifact):
    result: Findings

    @property
    def failures(self) -> list[str]:
        return [finding.message or finding.rule for finding in self.result.findings if not finding.passed]


def broken(asset: str, failures: Sequence[str]) -> str:
    return f"{asset} breaks its contract:" + "".join(f"\n  {failure}" for failure in failures)


def validate(frame: pl.DataFrame, rules: Sequence[Rule], place: pl.Expr = ROW) -> list[Record]:
    """`place` says where a line is. It is worked out for the lines that fail alone."""
    import great_expectations as gx
    from great_expectations.data_context.types.base import ProgressBarsConfig

    context = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = ProgressBarsConfig(globally=False)
    asset = context.data_sources.add_pandas("trimtab").add_dataframe_asset("rows")
    checked = frame.drop(place.meta.root_names())
    # Every rule is about single values, so lines that are alike stand or fall together.
    distinct = checked.unique(maintain_order=True)
    batch = asset.add_batch_definition_whole_dataframe("all").get_batch({"dataframe": distinct.to_pandas()})
    expectations = [
        getattr(gx.expectations, rule.expectation)(**rule.options, meta={"rule": i}) for i, rule in enumerate(rules)
    ]
    suite = gx.ExpectationSuite("contract", expectations=expectations)
    # BOOLEAN_ONLY would be cheaper, but a failure must name its rows.
    results = {r.expectation_config.meta["rule"]: r for r in batch.validate(suite, result_format="COMPLETE").results}
    findings = []
    for index, rule in enumerate(rules):
        result = results[index]
        failed = distinct[result.result.get("unexpected_index_list") or slice(0)]
        lines = frame.join(failed, failed.columns, "semi", nulls_equal=True, maintain_order="left")
        places = lines.select(place).to_series().unique(maintain_order=True)
        where = f": {listing(places)}" if len(places) else ""
        message = None if result.success else f"Expected that {rule.statement}, but it is not so{where}. {rule.remedy}"
        findings.append(
            {
                "rule": rule.statement,
                "expectation": rule.expectation,
                "passed": bool(result.success),
                "message": message,
            }
        )
    return findings
