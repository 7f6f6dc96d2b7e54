"""Contracts on data: fit to split, free of leaks, and short enough for the model.

Each stage imports `suites` itself, so that a run whose contracts are cached never imports Great Expectations.
"""

from collections.abc import Sequence
from itertools import product
from pathlib import Path

import polars as pl

from trimtab.data.near_copies import first_copies
from trimtab.data_contracts import tables
from trimtab.data_contracts.running import ROW, run_suite
from trimtab.data_contracts.tables import WHERE, prompts_of
from trimtab.data_contracts.validation import Finding, Findings, Validation
from trimtab.stages.sets import RowSet, SideSets, Tabular
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext


def _near_copies_apart(folder: Path, lines: pl.DataFrame, copy_of: pl.Series) -> list[Finding]:
    """Check that few held-out `lines`, as `prompts_of` gives them, have a near copy in another split."""
    from trimtab.data_contracts import suites

    lines = lines.with_columns(subject=copy_of)
    is_held_out = pl.col("split") == "heldout"
    copies = tables.repeated_prompts(lines.filter(is_held_out), lines.filter(~is_held_out))
    if copies["also_in"].is_null().all():
        return []
    copies = copies.sort(pl.col("also_in").is_null(), maintain_order=True).unique(
        WHERE, keep="first", maintain_order=True
    )
    place = pl.format("{} (like {})", ROW, "also_in")
    return run_suite(folder, suites.near_copies(), copies, place, columns=["also_in"])


@stage(Validation, role="prepare")
def rows_contract(ctx: StageContext, folder: Path, rows: RowSet, splits: Sequence[str]) -> Findings:
    """A data set has no empty text, leak or contradiction. `splits` are those that the study takes from it."""
    from trimtab.data_contracts import suites

    frame = rows.rows
    findings = run_suite(folder, suites.rows(tables.text_columns(frame)), tables.stripped_texts(frame, "label"))
    findings += run_suite(folder, suites.groups(), frame.select(*WHERE, "group", "split"))
    findings += run_suite(folder, suites.prompts(), tables.prompt_hashes(frame))
    findings += run_suite(folder, suites.labels(), tables.example_hashes(frame))
    if "copy_of" in frame.columns:
        findings += _near_copies_apart(folder, prompts_of(frame), frame["copy_of"])
    if splits:
        labelled = not frame["label"].has_nulls()  # Ordinary chat may join files with and without labels.
        sizes = tables.split_sizes(frame, splits)
        findings += run_suite(folder, suites.splits(labelled=labelled), sizes, pl.col("place"))
    return Findings(findings=findings)


def _unseen(folder: Path, rows: pl.DataFrame, seen: pl.DataFrame, statement: str, prefix: str = "") -> list[Finding]:
    """Check that no prompt of `rows` is among those `seen`. Both tables are as `prompts_of` gives them."""
    from trimtab.data_contracts import suites

    place = pl.format("{} (the same as {})", ROW, "also_in")
    lines = tables.repeated_prompts(rows, seen).select("also_in", place=place)
    return run_suite(folder, suites.unseen(statement), lines, pl.col("place"), prefix=prefix)


@stage(Validation, role="prepare")
def apart_contract(
    ctx: StageContext, folder: Path, prompts: RowSet, contrast: RowSet | None, near_copies: bool
) -> Findings:
    """No select or held-out prompt is a training row. With `near_copies`, few held-out ones are even close to one."""
    judged = prompts_of(prompts.rows.filter(pl.col("split") != "train"))
    fitted = prompts_of((contrast or prompts).rows.filter(split="train"))
    statement = "no prompt that an edit is judged on is also a training row"
    findings = _unseen(folder, judged, fitted, statement)
    if near_copies and contrast:
        both = pl.concat([judged.filter(split="heldout"), fitted])
        findings += _near_copies_apart(
            folder, both, first_copies(both["subject"], both["subject"], "outside templates")
        )
    return Findings(findings=findings)


@stage(Validation, role="prepare")
def neutral_contract(ctx: StageContext, folder: Path, neutral: RowSet, prompts: RowSet) -> Findings:
    """No neutral prompt of the select split is a held-out row."""
    chosen_on = prompts_of(neutral.rows.filter(split="select"))
    heldout = prompts_of(prompts.rows.filter(split="heldout"))
    statement = "no neutral prompt that an edit is chosen on is also a held-out row"
    return Findings(findings=_unseen(folder, chosen_on, heldout, statement))


@stage(Validation, role="prepare")
def gate_contract(ctx: StageContext, folder: Path, gate: RowSet, judged: list[RowSet]) -> Findings:
    """The rows of an edit's gate have no replies, and those that it is fitted on are not held-out rows."""
    from trimtab.data_contracts import suites

    # A plain text is stored as a reply with no prompt. It counts as a reply only if the study is about conversations.
    is_chat = judged[0].rows["prompt"].is_not_null().any()
    replies = gate.rows.select(*WHERE, reply=pl.when(pl.col("prompt").is_not_null() | is_chat).then("reply"))
    findings = run_suite(folder, suites.prompts_alone(), replies)

    fitted = prompts_of(gate.rows.filter(pl.col("split") != "heldout"))
    heldout = pl.concat([prompts_of(rows.rows.filter(split="heldout")) for rows in judged])
    findings += _unseen(folder, fitted, heldout, "no prompt that the gate is fitted on is also a held-out row")
    return Findings(findings=findings)


@stage(Validation, role="prepare")
def side_contract(
    ctx: StageContext,
    folder: Path,
    sets: SideSets,
    contrast: RowSet | None,
    prompts: RowSet,
    others: list[RowSet],
    unseen: Sequence[str],
    grouped: Sequence[str],
) -> Findings:
    """No side set has an empty text.

    The sets named in `unseen` must share no prompt with the train and select rows, of which `others` holds further
    data sets. The sets named in `grouped` must have enough groups for an interval.
    """
    from trimtab.data_contracts import suites

    used_splits = [(contrast or prompts, "train"), (prompts, "select"), *product(others, ("train", "select"))]
    used = pl.concat([prompts_of(whole.rows.filter(split=split)) for whole, split in used_splits])
    findings = []
    for name in sets.names:
        table, prefix = sets.table(name), f"{name}."
        own = run_suite(folder, suites.texts(tables.text_columns(table)), tables.stripped_texts(table), prefix=prefix)
        if name in unseen:
            purpose = name.partition(".")[0]
            own += _unseen(folder, prompts_of(table), used, f"no {purpose} prompt was fitted or chosen on", prefix)
        if name in grouped:
            counted = table.select(pl.col("source").first(), groups=pl.col("group").n_unique())
            own += run_suite(folder, suites.enough_groups(), counted, pl.col("source"), prefix=prefix)
        findings += [finding.model_copy(update={"rule": f"{name}: {finding.rule}"}) for finding in own]
    return Findings(findings=findings)


@stage(Validation, role="prepare")
def context_contract(ctx: StageContext, folder: Path, lengths: Tabular, context: int) -> Findings:
    """Every row fits the model's context, and the two sides of a pair differ in their tokens."""
    from trimtab.data_contracts import suites

    return Findings(findings=run_suite(folder, suites.lengths(context), lengths.rows))
