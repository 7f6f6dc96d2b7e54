"""The report that compares one study's results on several models."""

import base64
from collections.abc import Iterator, Sequence
from pathlib import Path

from trimtab.core.artifact import Artifact
from trimtab.core.files import write_whole
from trimtab.core.result import Result
from trimtab.display.model_tables import labels_of
from trimtab.display.spreadsheet import write_csv
from trimtab.evaluate.model_results import ResultOnModel
from trimtab.report.rendering import render_page
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

COMPARISON_PAGE, _TABLE, _CHART = "comparison.html", "comparison.csv", "comparison.svg"
_COLUMNS = ("model", "study", "verdict", "section", "figure", "value", "low", "high", "error")


class ModelComparison(Result):
    study: str
    models: list[ResultOnModel]


def _lines(result: ResultOnModel) -> Iterator[tuple[object, ...]]:
    """A line of the CSV file for each figure. A model with no figure gets one line all the same."""
    figures: list[tuple[object, ...]] = [
        (section.key, figure.name, figure.interval.value, figure.interval.low, figure.interval.high)
        for section in result.sections
        for figure in section.figures
    ]
    for figure in figures or [(None,) * 5]:
        yield result.model, result.study, result.outcome, *figure, result.error


@stage(role="report")
def comparison(
    ctx: StageContext,
    folder: Path,
    study: str,
    models: Sequence[ResultOnModel],
    reports: Sequence[str],
    is_of_retests: bool,
    verdicts: list[Artifact],
    presentation: str,
) -> ModelComparison:
    """Write the page, its table and its chart. `reports` gives the address of each model's report, if it has one.

    Two arguments are here only to be in the record. `verdicts` are those that the figures come from, so that audits
    cover them, and `presentation` hashes the templates.
    """
    from trimtab.display.model_chart import figures_by_model

    results = [model.to_json() for model in models]
    chart = figures_by_model(results)
    if chart:
        write_whole(folder / _CHART, base64.b64decode(chart.partition(",")[2]))
    write_csv(folder / _TABLE, _COLUMNS, (line for model in models for line in _lines(model)))
    each = list(zip(labels_of(results), results, reports, strict=True))
    content = {"study": study, "results": results, "each": each, "chart": chart, "is_of_retests": is_of_retests}
    write_whole(folder / COMPARISON_PAGE, render_page(COMPARISON_PAGE, content).encode())
    return ModelComparison(study=study, models=list(models))
