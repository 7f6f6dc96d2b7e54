"""Contracts on activations and directions."""

from pathlib import Path

import polars as pl

from trimtab.data_contracts.running import run_suite
from trimtab.data_contracts.validation import Findings, Validation
from trimtab.stages.activations import Activations
from trimtab.stages.directions import Directions
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext


@stage(Validation, role="prepare")
def activations_contract(ctx: StageContext, folder: Path, activations: Activations) -> Findings:
    """No layer holds a NaN or an infinity."""
    from trimtab.data_contracts import suites

    counts = activations.result.not_finite
    places = [f"layer {layer} ({count} examples)" for layer, count in enumerate(counts)]
    layers = pl.DataFrame({"place": places, "not_finite": counts})
    return Findings(findings=run_suite(folder, suites.activations(), layers, pl.col("place")))


@stage(Validation, role="prepare")
def directions_contract(ctx: StageContext, folder: Path, directions: Directions, width: int) -> Findings:
    """There is a direction, and each is finite and has the model's width."""
    from trimtab.data_contracts import suites

    lines = [(f"direction {found.name}", found.width, found.length) for found in directions.result.directions]
    table = pl.DataFrame(lines, schema={"place": pl.String, "width": pl.Int64, "norm": pl.Float64}, orient="row")
    return Findings(findings=run_suite(folder, suites.directions(width), table, pl.col("place")))
