"""Contracts on data: fit to split, free of leaks, and short enough for the model."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path

import polars as pl

from trimtab.core.files import Record
from trimtab.data.rows import earlier_subjects
from trimtab.data.splitting import SPLITS
from trimtab.data_contracts.validation import ROW, Findings, Rule, Validation, between, not_empty, validate
from trimtab.stages.sets import RowSet, SideSets, Tabular
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.verdict import FEWEST_GROUPS as _FOR_AN_INTERVAL

FEWEST_GROUPS = 2

_NOT_BLANK = between("no text is empty", "blank", 0, 0, "Fill in or remove these rows.")
_WHERE = ("source", "row")
_TEXT_COLUMNS = ("prompt", "reply", "text", "target", "topic", "stance")


def _blank(frame: pl.DataFrame) -> pl.Expr:
    """Null is for a role that the layout lacks, so it is not blank."""
    columns = [pl.col(name).str.strip_chars() == "" for name in _TEXT_COLUMNS if name in frame.columns]
    return pl.any_horizontal(pl.lit(False), *columns).fill_null(False).cast(pl.Int8)


def _places(rows: pl.DataFrame) -> pl.DataFrame:
    """Where each line is, and what tells whether another line has the same prompt.

    Unrelated conversations often end alike, as with "Thanks". So two lines have the same prompt when they have the
    same `subject`, and either the user's `earlier` turns are the same too or one of the lines has none.
    """
    return rows.select(*_WHERE, "subject", "split", earlier=earlier_subjects(rows))


def _splits_of_prompt(rows: pl.DataFrame) -> pl.Series:
    keys = _places(rows).select("split", "earlier", pl.col("subject").hash())
    splits, stands_alone = pl.col("split").n_unique(), pl.col("earlier").is_null().any().over("subject")
    counts = pl.when(stands_alone).then(splits.over("subject")).otherwise(splits.over("subject", "earlier"))
    return keys.select(counts).to_series()


def _row_findings(rows: pl.DataFrame) -> list[Record]:
    def count(column: str, *keys: pl.Expr | str) -> pl.Series:
        """One at a time and by the keys' hashes, since a table of the texts would double the memory."""
        hashes = [rows.select(key).to_series().hash().alias(str(number)) for number, key in enumerate(keys)]
        return (
            pl.DataFrame([rows[column], *hashes])
            .select(pl.col(column).drop_nulls().n_unique().over(*(one.name for one in hashes)))
            .to_series()
        )

    context = ["start", *{"history"}.intersection(rows.columns)]
    frame = rows.select(
        *_WHERE,
        "split",
        blank=_blank(rows),
        group_length=pl.col("group").str.len_chars(),
        splits_of_group=count("split", "group"),
        splits_of_subject=_splits_of_prompt(rows),
        labels=count("label", pl.col("prompt").str.strip_chars(), pl.col("reply").str.strip_chars(), *context),
    )
    schema = {"column_set": ["split", "blank", "splits_of_group", "splits_of_subject", "labels"], "exact_match": False}
    rules = [
        Rule("every role has its column", "ExpectTableColumnsToMatchSet", schema, "Name the columns in the study."),
        not_empty("there are rows", "Add some."),
        _NOT_BLANK,
        between("every row has a group", "group_length", 1, None, "Fill in the group column."),
        Rule(
            "every split is train, select or heldout",
            "ExpectColumnValuesToBeInSet",
            {"column": "split", "value_set": list(SPLITS)},
            "Use those three words, or say `split: null` to have the rows split for you.",
        ),
        between("no group is in two splits", "splits_of_group", 1, 1, "That is a leak. Give each group one split."),
        between(
            "no prompt or statement is in two splits",
            "splits_of_subject",
            1,
            1,
            "That is a leak. Put rows that share a prompt or statement in one group and one split.",
        ),
        between(
            "no example is labelled both ways", "labels", 0, 1, "Keep one label, or name the rows under `skip_rows`."
        ),
    ]
    return validate(frame, rules)


def _split_findings(rows: pl.DataFrame, splits: Sequence[str], labelled: bool) -> list[Record]:
    lines = []
    for split in splits:
        own = rows.select("group", "label", "split").filter(split=split)
        groups, classes = own["group"].n_unique(), own["label"].n_unique()
        lines.append(
            {
                "place": f"the {split} split of {rows['source'][0]} (groups: {groups})",
                "groups": groups,
                "classes": classes,
            }
        )
    rules = [
        between(
            f"each split has at least {FEWEST_GROUPS} groups",
            "groups",
            FEWEST_GROUPS,
            None,
            "Add rows, or use finer groups.",
        )
    ]
    if labelled:
        rules.append(between("each split has both classes", "classes", 2, 2, "Add rows of the missing class."))
    return validate(pl.DataFrame(lines), rules, pl.col("place"))


@stage(Validation, role="prepare")
def rows_contract(ctx: StageContext, folder: Path, rows: RowSet, splits: Sequence[str]) -> Findings:
    """`splits` are those that the study takes from this set."""
    labelled = not rows.rows["label"].has_nulls()  # Ordinary chat may join files with and without labels.
    return Findings(
        findings=_row_findings(rows.rows) + (_split_findings(rows.rows, splits, labelled) if splits else [])
    )


def _unseen(rows: pl.DataFrame, seen: pl.DataFrame, statement: str) -> list[Record]:
    """Both tables are as `_places` gives them."""
    seen = seen.join(rows.select("subject"), "subject", "semi", maintain_order="left")
    seen = seen.select("subject", "earlier", other=ROW)

    def first_match(lines: pl.DataFrame, *keys: str) -> pl.Series:
        firsts = lines.unique(keys, keep="first").select(*keys, "other")
        return rows.join(firsts, on=keys, how="left", maintain_order="left")["other"]

    same_turns = first_match(seen, "subject", "earlier")
    same_as_first_turn = first_match(seen.filter(pl.col("earlier").is_null()), "subject")
    same_last_turn = first_match(seen, "subject")
    other = (
        pl.when(pl.col("earlier").is_null()).then(same_last_turn).otherwise(same_turns.fill_null(same_as_first_turn))
    )
    frame = rows.select(*_WHERE, other=other)
    frame = frame.select(*_WHERE, "other", seen=pl.col("other").is_not_null().cast(pl.Int8))
    rule = between(statement, "seen", 0, 0, "That is a leak. Remove them from one of the files.")
    return validate(frame, [rule], pl.format("{} (the same as {})", ROW, "other"))


@stage(Validation, role="prepare")
def apart_contract(ctx: StageContext, folder: Path, prompts: RowSet, contrast: RowSet | None) -> Findings:
    train = pl.col("split") == "train"
    statement = "no prompt that an edit is judged on is also a training row"
    judged, fitted = prompts.rows.filter(~train), (contrast or prompts).rows.filter(train)
    return Findings(findings=_unseen(_places(judged), _places(fitted), statement))


@stage(Validation, role="prepare")
def neutral_contract(ctx: StageContext, folder: Path, neutral: RowSet, prompts: RowSet) -> Findings:
    statement = "no neutral prompt that an edit is chosen on is also a held-out row"
    chosen_on, hidden = neutral.rows.filter(split="select"), prompts.rows.filter(split="heldout")
    return Findings(findings=_unseen(_places(chosen_on), _places(hidden), statement))


@stage(Validation, role="prepare")
def gate_contract(ctx: StageContext, folder: Path, gate: RowSet, judged: list[RowSet]) -> Findings:
    chat = judged[0].rows["prompt"].is_not_null().any()
    hidden = pl.concat([_places(rows.rows.filter(split="heldout")) for rows in judged])
    replies = gate.rows.select(
        *_WHERE, both=(pl.col("reply").is_not_null() & (pl.col("prompt").is_not_null() | chat)).cast(pl.Int8)
    )
    remedy = "It decides before any reply exists. Name the column with `prompt: COLUMN`."
    alone = between("a gate's rows are prompts with no replies", "both", 0, 0, remedy)
    statement = "no prompt that the gate is fitted on is also a held-out row"
    return Findings(
        findings=validate(replies, [alone])
        + _unseen(_places(gate.rows.filter(pl.col("split") != "heldout")), hidden, statement)
    )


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
    """`others` are further sets whose train and select rows were used."""
    parts = [(contrast or prompts, "train"), (prompts, "select"), *product(others, ("train", "select"))]
    used = pl.concat([_places(whole.rows.filter(split=split)) for whole, split in parts])
    findings = []
    for name in sets.names:
        table = sets.table(name)
        own = validate(table.select(*_WHERE, blank=_blank(table)), [_NOT_BLANK])
        kind = name.partition(".")[0]
        if name in unseen:
            own += _unseen(_places(table), used, f"no {kind} prompt was fitted or chosen on")
        if name in grouped:
            counted = table.select(pl.col("source").first(), groups=pl.col("group").n_unique())
            remedy = "Its intervals resample groups, so add rows or name a finer `group`."
            own += validate(
                counted,
                [between(f"it has {_FOR_AN_INTERVAL} groups or more", "groups", _FOR_AN_INTERVAL, None, remedy)],
                pl.col("source"),
            )
        findings += [finding | {"rule": f"{name}: {finding['rule']}"} for finding in own]
    return Findings(findings=findings)


@stage(Validation, role="prepare")
def context_contract(ctx: StageContext, folder: Path, lengths: Tabular, context: int) -> Findings:
    rules = [
        between(
            f"every row and its reply fit the model's context of {context} tokens",
            "tokens",
            1,
            context,
            "Shorten or remove them.",
        ),
        between("the two sides of a pair differ in their tokens", "alike", 0, 0, "The model cannot tell them apart."),
    ]
    return Findings(findings=validate(lengths.rows, rules))
