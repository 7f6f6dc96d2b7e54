"""Contracts on the samples of a fine-tune, besides those that every data set has."""

from pathlib import Path

import polars as pl

from trimtab.data.near_copies import first_copies
from trimtab.data.samples import subjects_of
from trimtab.data_contracts import tables
from trimtab.data_contracts.running import ROW, run_suite
from trimtab.data_contracts.tables import WHERE, prompts_of
from trimtab.data_contracts.validation import Findings, Validation
from trimtab.stages.sets import RowSet
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext


@stage(Validation, role="prepare")
def replies_contract(ctx: StageContext, folder: Path, samples: RowSet) -> Findings:
    """Every sample has a prompt and a reply."""
    from trimtab.data_contracts import suites

    first_characters = samples.rows.select(*WHERE, pl.col("prompt", "reply").str.head(1))
    return Findings(findings=run_suite(folder, suites.samples(), first_characters))


@stage(Validation, role="prepare")
def samples_apart_contract(
    ctx: StageContext, folder: Path, samples: RowSet, judged: RowSet, near_copies: bool
) -> Findings:
    """No prompt in the samples is a held-out one of the study, or with `near_copies`, close to one."""
    from trimtab.data_contracts import suites

    own = prompts_of(samples.rows.with_columns(subject=subjects_of(samples.rows["prompt"])))
    theirs = prompts_of(judged.rows)
    if near_copies:  # All of the study's rows take part, since a template is told from copies by its many rows.
        subjects = pl.concat([own["subject"], theirs["subject"]])
        families = first_copies(subjects, subjects, "outside templates").fill_null(subjects)
        own = own.with_columns(subject=families.head(own.height))
        theirs = theirs.with_columns(subject=families.tail(theirs.height))
    repeated = tables.repeated_prompts(own, theirs.filter(split="heldout"))
    lines = repeated.select("also_in", place=pl.format("{} (like {})", ROW, "also_in"))
    return Findings(findings=run_suite(folder, suites.samples_unseen(), lines, pl.col("place")))
