"""Great Expectations as its users know it: stored suites, their own suites, and their own context."""

import json

import great_expectations as gx
import great_expectations.expectations as gxe
import planted
import polars as pl
import pytest
from great_expectations.data_context.data_context.context_factory import project_manager
from great_expectations.expectations.row_conditions import Column

from trimtab.core.errors import BadInput
from trimtab.data_contracts import suites, tables
from trimtab.data_contracts.running import run_suite
from trimtab.pipelines.checking import check_study

LINES = pl.DataFrame({"source": "a.csv", "row": [2, 3, 4], "group": list("ggh"), "split": ["train", "select", "train"]})


def test_a_suite_and_its_result_are_stored_as_great_expectations_reads_them(tmp_path):
    stored = []
    for _ in range(2):
        run_suite(tmp_path, suites.groups(), LINES)
        stored.append({path.name: path.read_text() for path in tmp_path.iterdir()})
    assert stored[0] == stored[1]
    suite = gx.ExpectationSuite(**json.loads(stored[0]["groups.suite.json"]))
    assert suite.expectations[-1].meta == {"remedy": "That is a leak. Give each group one split."}
    results = json.loads(stored[0]["groups.result.json"])["results"]
    assert [result["success"] for result in results] == [True, True, False]
    assert results[-1]["result"]["partial_unexpected_list"] == ["g", "g"]


def test_the_host_programs_context_stays_as_it_was(tmp_path):
    own = gx.get_context(mode="ephemeral")
    try:
        run_suite(tmp_path, suites.groups(), LINES)
        assert project_manager.get_current_project() is own
        assert not own.data_sources.all()
    finally:
        project_manager.set_project(None)
    run_suite(tmp_path, suites.groups(), LINES)
    with pytest.raises(gx.exceptions.DataContextRequiredError):
        project_manager.get_current_project()


def test_an_empty_text_is_found_in_a_table_that_is_reduced_first(tmp_path):
    texts = [f" text {number}" for number in range(60_000)] + [" \n"]
    rows = pl.DataFrame({"source": "a.csv", "row": range(len(texts)), "prompt": texts})
    (finding,) = run_suite(tmp_path, suites.texts(["prompt"]), tables.stripped_texts(rows))
    assert "not so: a.csv row 60000. Fill in" in finding.message


@pytest.fixture
def checked(tmp_path, home):
    def check(document, asset="contrast_set"):
        (tmp_path / "suite.json").write_text(document if isinstance(document, str) else json.dumps(document))
        lines = planted.rows(60)
        lines[3]["positive"] = "Call 555"
        path = planted.write_study(tmp_path, "no model is needed", lines, contracts={asset: "suite.json"})
        return check_study(path, home)

    return check


def suite_of(*expectations):
    return gx.ExpectationSuite("mine", expectations).to_json_dict()


def test_a_users_suite_names_the_rows_that_break_it(checked):
    def no_numbers(label):
        about = {"description": "no reply has a phone number", "meta": {"remedy": "Mask it."}}
        condition = Column("label") == label
        return gxe.ExpectColumnValuesToNotMatchRegex(column="reply", regex=r"\d{3}", row_condition=condition, **about)

    assert checked(suite_of(no_numbers(False), gxe.ExpectTableRowCountToEqual(value=120)))["data"]
    with pytest.raises(BadInput, match=r"no reply has a phone number, but it is not so: pairs.csv row 5\. Mask it\."):
        checked(suite_of(no_numbers(True)))
    with pytest.raises(BadInput, match=r"row_count_to_equal\(value=7\) holds, but it is not so: it found 120"):
        checked(suite_of(gxe.ExpectTableRowCountToEqual(value=7)))
    with pytest.raises(
        BadInput, match=r"names sweep, which is not a data set of this study\. Choose from contrast_set"
    ):
        checked(suite_of(no_numbers(False)), "sweep")


def one(name, **arguments):
    return {"expectations": [{"type": name, "kwargs": arguments}]}


NOT_NULL = "expect_column_values_to_not_be_null"
ODD_CONDITION = {"type": "comparison", "column": {"name": "split"}, "operator": "==", "parameter": "`a`"}


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ("{", "suite.json could not be read as JSON"),
        ([], "needs a list of `expectations`"),
        ({"expectations": [3]}, "expectation 1: it needs a `type`"),
        (one("unexpected_rows_expectation", unexpected_rows_query="SELECT 1"), "no SQL, code or download"),
        (one("expect_column_values_to_match_json_schema", column="reply", json_schema={}), "no SQL, code or download"),
        (one(NOT_NULL, column="reply", row_condition="row > 1", condition_parser="pandas"), "could run code"),
        (one(NOT_NULL, column="reply", row_condition={"type": "pass_through"}), "could run code"),
        (one(NOT_NULL, column="reply", row_condition=ODD_CONDITION), "not plain"),
        (one(NOT_NULL, column="reply", mostly={"$PARAMETER": "share"}), "Write the value itself"),
        (one(NOT_NULL, column="positive"), "no column 'positive'. A suite sees the columns source, row, prompt"),
        (one(NOT_NULL, column="reply", mostly=7), "expectation 1: .*mostly"),
        (one("expect_column_values_to_match_regex", column="reply", regex="("), "cannot be computed"),
    ],
)
def test_a_suite_that_is_malformed_or_could_run_something_is_refused(checked, document, cause):
    with pytest.raises(BadInput, match=cause):
        checked(document)
