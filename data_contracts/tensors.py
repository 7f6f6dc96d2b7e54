"""Contracts on activations and directions."""

from pathlib import Path

import polars as pl

from trimtab.data_contracts.validation import Findings, Rule, Validation, between, not_empty, validate
from trimtab.stages.activations import Activations
from trimtab.stages.directions import Directions
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

PLACE = "place"


@stage(Validation, role="prepare")
def activations_contract(ctx: StageContext, folder: Path, activations: Activations) -> Findings:
    counts = activations.result.not_finite
    frame = pl.DataFrame(
        {PLACE: [f"layer {at} ({count} examples)" for at, count in enumerate(counts)], "not_finite": counts}
    )
    remedy = "The model overflows or its weights are broken. Try `dtype: bfloat16` or `float32`."
    return Findings(
        findings=validate(frame, [between("every activation is finite", "not_finite", 0, 0, remedy)], pl.col(PLACE))
    )


@stage(Validation, role="prepare")
def directions_contract(ctx: StageContext, folder: Path, directions: Directions, width: int) -> Findings:
    lines = [(f"direction {found.name}", found.width, found.length) for found in directions.result.directions]
    frame = pl.DataFrame(lines, schema={PLACE: pl.String, "width": pl.Int64, "norm": pl.Float64}, orient="row")
    remedy = "The extractor is at fault."
    rules = [
        not_empty("some direction is not zero", "The two classes have the same mean at every layer that was read."),
        between(f"every direction has the model's width of {width}", "width", width, width, remedy),
        Rule("every direction is finite", "ExpectColumnValuesToNotBeNull", {"column": "norm"}, remedy),
    ]
    return Findings(findings=validate(frame, rules, pl.col(PLACE)))
