"""A user's own Expectation Suite, read from Great Expectations' JSON and run on one of a study's data sets.

A suite is data, and may come from someone else. Great Expectations can run SQL, evaluate a pandas expression and fetch
a JSON Schema, so only the expectations and arguments that do none of these are let through.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl

from trimtab.core.artifact import Artifact
from trimtab.core.errors import BadInput, listing
from trimtab.core.files import Record
from trimtab.core.result import Result
from trimtab.data_contracts.running import great_expectations_context, run_suite
from trimtab.data_contracts.validation import Findings, Validation
from trimtab.stages.sets import RowSet
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

COLUMNS = ("source", "row", "prompt", "reply", "history", "label", "target", "start", "end", "group", "split")
"""The columns of a data set that a user's suite sees."""

_SUITE = "suite.json"
_LARGEST_FILE = 2**20
_ALLOWED_TYPE = re.compile(
    r"""expect_(
        column_to_exist
      | column_(distinct_values_to_(be_in|contain|equal)_set | most_common_value_to_be_in_set)
      | column_(max|min|mean|median|stdev|sum|quantile_values|unique_value_count)_to_be_between
      | column_(proportion_of_(non_null|unique)_values_to_be_between | kl_divergence_to_be_less_than)
      | column_value_(lengths_to_(be_between|equal) | z_scores_to_be_less_than)
      | column_values_to_(not_)?(be_in_set|be_null|match_regex|match_regex_list)
      | column_values_to_be_(between|unique|increasing|decreasing|json_parseable|dateutil_parseable)
      | column_values_to_match_strftime_format
      | column_pair_values_(a_to_be_greater_than_b|to_be_equal|to_be_in_set)
      | compound_columns_to_be_unique | select_column_values_to_be_unique_within_record
      | table_row_count_to_(be_between|equal)
    )""",
    re.VERBOSE,
)
_COLUMN_ARGUMENTS = ("column", "column_A", "column_B")
_ARGUMENTS_OF_ANOTHER_RUN = ("batch_id", "result_format", "catch_exceptions")
_PLAIN_WORDS = re.compile(r"[\w .-]*")
_CONDITION_REMEDY = 'Build it from `Column`, as in `Column("split") == "train"`, with numbers or plain words'


def _columns_in_condition(condition: Any) -> Iterator[Any]:
    """The columns that a row condition reads. It becomes a pandas expression, so each part must be a plain value."""
    form = condition.get("type") if isinstance(condition, dict) else None
    if form in ("and", "or") and isinstance(condition.get("conditions"), list):
        for part in condition["conditions"]:
            yield from _columns_in_condition(part)
        return
    if form not in ("comparison", "nullity") or not isinstance(condition.get("column"), dict):
        raise ValueError(f"its `row_condition` could run code. {_CONDITION_REMEDY}")
    parameter = condition.get("parameter", 0)
    for value in parameter if isinstance(parameter, list) else [parameter]:
        is_plain = isinstance(value, int | float) or (isinstance(value, str) and _PLAIN_WORDS.fullmatch(value))
        if not is_plain:
            raise ValueError(f"its `row_condition` compares with a value that is not plain. {_CONDITION_REMEDY}")
    yield condition["column"].get("name")


def _columns_of(arguments: Record) -> list[Any]:
    """The columns that an expectation's arguments name."""
    columns = [arguments[name] for name in _COLUMN_ARGUMENTS if name in arguments]
    listed = arguments.get("column_list", [])
    columns += listed if isinstance(listed, list) else [listed]
    if arguments.get("row_condition") is not None:
        columns += _columns_in_condition(arguments["row_condition"])
    return columns


def _expectation(entry: Any) -> Any:
    """Build one expectation of a suite. A ValueError says why it is refused."""
    from great_expectations.exceptions import GreatExpectationsError
    from great_expectations.expectations.registry import get_expectation_impl

    if not (isinstance(entry, dict) and isinstance(entry.get("type"), str) and isinstance(entry.get("kwargs"), dict)):
        raise ValueError("it needs a `type` and its `kwargs`")
    if not _ALLOWED_TYPE.fullmatch(entry["type"]):
        raise ValueError(
            f"`{entry['type'][:80]}` is unknown, or is not one of the built-in expectations about values and row "
            "counts, which need no SQL, code or download. Use one of those"
        )
    arguments = {name: value for name, value in entry["kwargs"].items() if name not in _ARGUMENTS_OF_ANOTHER_RUN}
    if '"$PARAMETER"' in json.dumps(arguments):
        raise ValueError("it has a `$PARAMETER`, which a study cannot fill in. Write the value itself")
    for column in _columns_of(arguments):
        if column not in COLUMNS:
            raise ValueError(f"there is no column {column!r}. A suite sees the columns {listing(COLUMNS)}")

    given = ", ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in arguments.items())
    about = {name: entry[name] for name in ("description", "meta", "severity", "notes") if entry.get(name)}
    about.setdefault("description", f"{entry['type']}({given[:200]}) holds")
    try:
        return get_expectation_impl(entry["type"])(**arguments | about)
    except (GreatExpectationsError, ValueError, TypeError, KeyError) as error:
        raise ValueError(" ".join(str(error).split())) from None


def _built(document: Any, file_name: str) -> Any:
    """The ExpectationSuite that a JSON document describes."""
    from great_expectations import ExpectationSuite

    entries = document.get("expectations") if isinstance(document, dict) else None
    if not (isinstance(entries, list) and entries):
        raise BadInput(
            f"{file_name} is not an Expectation Suite: it needs a list of `expectations`. "
            "Write it with `json.dump(suite.to_json_dict(), file)`."
        )
    expectations = []
    with great_expectations_context():
        for number, entry in enumerate(entries, start=1):
            try:
                expectations.append(_expectation(entry))
            except ValueError as error:
                raise BadInput(f"{file_name}, expectation {number}: {error}.") from None
        return ExpectationSuite(str(document.get("name") or "suite"), expectations)


class SuiteSummary(Result):
    file: str
    suite: str
    expectations: int


class StoredSuite(Artifact):
    """A copy of a user's suite, so that audits and replays do not need the file."""

    result: SuiteSummary

    @property
    def document(self) -> Record:
        return json.loads((self.folder / _SUITE).read_text(encoding="utf-8"))


@stage(StoredSuite, role="prepare")
def expectation_suite(ctx: StageContext, folder: Path, document: Any, file_name: str) -> SuiteSummary:
    """Store a suite, once it is known to be well formed and harmless."""
    suite = _built(document, file_name)
    (folder / _SUITE).write_text(json.dumps(document, indent=1, sort_keys=True), encoding="utf-8")
    return SuiteSummary(file=file_name, suite=suite.name, expectations=len(suite.expectations))


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number that JSON has")


def read_suite(ctx: StageContext, path: Path) -> StoredSuite:
    """Read a suite's file as it stands now."""
    if not path.is_file():
        raise BadInput(f"There is no file {path}, which the study names under `contracts`. Correct the path.")
    if path.stat().st_size > _LARGEST_FILE:
        raise BadInput(f"{path.name} is larger than 1 MiB, which is the limit for an Expectation Suite.")
    try:
        document = json.loads(path.read_bytes(), parse_constant=_refuse_constant)
        return expectation_suite(ctx, document, path.name)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path.name} could not be read as JSON: {error}.") from None


@stage(Validation, role="prepare")
def suite_contract(ctx: StageContext, folder: Path, rows: RowSet, suite: StoredSuite) -> Findings:
    """Every line of a data set meets a user's suite."""
    document = suite.document
    built = _built(document | {"name": "own"}, suite.result.file)  # The name goes into the names of stored files.
    named = {column for entry in document["expectations"] for column in _columns_of(entry["kwargs"])}
    columns = [column for column in COLUMNS if column in named or column == "row"]
    lines = rows.rows
    if "history" not in lines.columns:
        lines = lines.with_columns(history=pl.lit(None, pl.String))
    return Findings(findings=run_suite(folder, built, lines, columns=columns))
