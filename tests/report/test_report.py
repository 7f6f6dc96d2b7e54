import csv

import planted
import pytest

from trimtab.display.spreadsheet import spreadsheet_text
from trimtab.pipelines.instance import open_instance
from trimtab.pipelines.running import run_study

HOSTILE = "=1+1 <script>document.title='ran'</script> <img src=x> {{ 7*191 }} {% raw %} [a](b) **c**"


@pytest.fixture(scope="module")
def result(tmp_path_factory, weights):
    lines = [line | {"prompt": f"{HOSTILE} {line['prompt']}"} for line in planted.rows(120)]
    steer = {"behaviour": {"phrases": [HOSTILE, *planted.SAD]}}
    folder = tmp_path_factory.mktemp("hostile")
    return run_study(planted.write_study(folder, weights, lines, name="hostile", steer=steer, description=HOSTILE))


def test_text_stays_text_in_a_page_that_needs_no_network(result, browser):
    page, fetched, errors = browser.new_page(), [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.goto(f"file://{result['report']}")
    assert page.locator("#all-replies td .text").first.inner_text().startswith(HOSTILE)
    assert HOSTILE in page.locator("header").inner_text()
    assert "1337" not in page.inner_text("body")
    assert (page.title()[:7], page.locator("script").count(), errors) == ("hostile", 1, [])
    assert [url for url in fetched if not url.startswith("data:")] == [page.url]


def test_replies_can_be_searched(result, browser):
    page = browser.new_page()
    page.goto(f"file://{result['report']}")
    rows = page.locator("#all-replies tbody tr:visible")
    before = rows.count()
    page.fill("#search", rows.first.locator(".text").first.inner_text().upper())
    assert rows.count() == 1 < before


def test_no_cell_of_the_csv_is_a_formula(result):
    with open(result["report"].replace("report.html", "replies.csv"), encoding="utf-8-sig", newline="") as file:  # noqa: PTH123
        assert all(row["prompt"].startswith(f"'{HOSTILE}") for row in csv.DictReader(file))
    assert [spreadsheet_text(cell) for cell in (" =A1", "@x", "\tx", -1.5, "a=b")] == [
        "' =A1",
        "'@x",
        "'\tx",
        -1.5,
        "a=b",
    ]


def test_no_text_reaches_dagster_as_markdown(result, shared_home):
    with open_instance(shared_home) as instance:
        keys = instance.get_asset_keys([result["study"]])
        events = instance.get_latest_materialization_events(keys).values()
    values = [value for event in events for value in event.asset_materialization.metadata.values()]
    kinds = {type(value).__name__ for value in values if "<script>" in str(value)}
    assert kinds == {"TableMetadataValue", "TextMetadataValue"}
