"""What every kind's report must meet in a browser."""

import re
from pathlib import Path

QUESTIONS = ("changed", "worked", "broke", "asking", "untested", "origin")
PHONE = {"width": 390, "height": 800}
JARGON = re.compile(r"residual|log-probab|\bnats?\b|AUROC|\bp =|\bNone\b|not measured%")
LABEL_PIXELS = 10 * 96 / 72
"""The height of a chart's labels at its natural size."""


def sheets_of(page):
    return len(re.findall(rb"/Type /Page\b", page.pdf(format="Letter")))


def first_page(browser, report):
    """The first page's answers, once the report is seen to fit a phone and that page to be plain and to fit a sheet."""
    page, errors = browser.new_page(viewport=PHONE), []
    page.on("pageerror", errors.append)
    page.goto(Path(report).as_uri())
    page.evaluate("document.querySelectorAll('details').forEach((part) => (part.open = true))")
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    scales = page.evaluate("[...document.images].map((image) => image.width / image.naturalWidth)")
    assert all(scale * LABEL_PIXELS >= 9 for scale in scales)

    answers = {name: page.inner_text(f"#{name}") for name in QUESTIONS}
    assert all(answer.strip() for answer in answers.values()), answers
    assert not JARGON.search(" ".join(answers.values())), answers
    answers["examples"] = [row.all_inner_texts() for row in examples_of(page)]

    page.add_style_tag(content="#first-page ~ *, main ~ * { display: none !important; }")
    assert (sheets_of(page), errors) == (1, [])
    page.close()
    return answers


def examples_of(page):
    return [row.locator(".text") for row in page.locator("#first-page tbody tr").all()]
