import csv
import json
from pathlib import Path

import planted
import pytest
import reports

from trimtab.display.spreadsheet import spreadsheet_text
from trimtab.pipelines.instance import open_instance
from trimtab.pipelines.running import run_study
from trimtab.report.glossary import glossary_page, terms
from trimtab.report.rendering import render

HOSTILE = "=1+1 <script>document.title='ran'</script> <img src=x> {{ 7*191 }} {% raw %} [a](b) **c**"


@pytest.fixture(scope="module")
def result(tmp_path_factory, weights):
    lines = [line | {"prompt": f"{HOSTILE} {line['prompt']}"} for line in planted.rows(120)]
    steer = {"behaviour": {"phrases": [HOSTILE, *planted.SAD]}}
    folder = tmp_path_factory.mktemp("hostile")
    keys = {"description": HOSTILE, "credits": {"pairs.csv": {"source": HOSTILE}}}
    return run_study(planted.write_study(folder, weights, lines, name="hostile", steer=steer, **keys))


def test_text_stays_text_in_a_page_that_needs_no_network(result, browser):
    page, fetched, errors = browser.new_page(), [], []
    page.on("request", lambda request: fetched.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.goto(f"file://{result['report']}")
    assert page.locator("#all-replies td .text").first.inner_text().startswith(HOSTILE)
    assert HOSTILE in page.locator("header").inner_text()
    assert HOSTILE in page.inner_text("#origin")
    assert page.locator("#first-page .text").first.inner_text().startswith(HOSTILE)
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
    page.set_viewport_size(reports.PHONE)
    assert rows.count() == 1


def test_a_printout_has_the_limits_before_the_replies_and_is_not_filtered(result, browser):
    page = browser.new_page()
    page.goto(f"file://{result['report']}")
    page.fill("#search", "in no reply")
    page.emulate_media(media="print")
    assert page.locator("#all-replies tbody tr:visible").count() == 20
    assert "This printout has the first 20 of the" in page.inner_text("main")
    assert page.locator("#limits").bounding_box()["y"] < page.locator("#replies").bounding_box()["y"]


def test_a_term_has_its_definition_on_hover_and_leads_to_the_glossary(result, browser):
    page = browser.new_page()
    page.goto(f"file://{result['report']}")
    (budget,) = (term for term in terms() if term.name == "KL budget")
    link = page.locator("#broke a.term", has_text="KL budget")
    assert link.get_attribute("title") == budget.meaning
    link.click()
    assert budget.meaning in page.inner_text(".glossary div:target")
    assert "Circuit breaker" not in page.inner_text(".glossary")
    assert page.locator(".text a, .user a").count() == 0


def test_every_link_within_the_report_has_a_target(result, browser):
    page = browser.new_page()
    page.goto(f"file://{result['report']}")
    targets = page.eval_on_selector_all("a[href^='#']", "links => links.map((link) => link.hash.slice(1))")
    assert len(targets) > 30
    assert set(targets) <= set(page.eval_on_selector_all("[id]", "all => all.map((one) => one.id)"))


@pytest.mark.parametrize("word", ["wordy ", "字", "W"])
def test_a_crowded_first_page_still_fits_a_phone_and_one_sheet(result, browser, tmp_path, word):
    content = json.loads(Path(result["report"]).with_suffix(".json").read_text())
    long_text = word * 300
    (file, *_) = content["about"]["data_files"]
    content["about"]["description"] = long_text
    content["about"]["data_files"] = [file | {"name": f"part_{n}.csv", "source": f"Set {n}"} for n in range(20)]
    content["replies"] = [
        row | dict.fromkeys(("prompt", "reply", "reply_after"), long_text) for row in content["replies"]
    ]
    (tmp_path / "report.html").write_text(render(content))
    assert "part_19.csv" in reports.first_page(browser, tmp_path / "report.html")["origin"]


def test_the_manual_has_the_same_glossary():
    assert (Path(__file__).parents[2] / "docs/glossary.md").read_text() == glossary_page(), "Run `make docs`."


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
