"""The narrow tables that trimtab's suites run on. Great Expectations needs pandas, so a data set is reduced first."""

from collections.abc import Sequence

import polars as pl

from trimtab.data.rows import earlier_subjects
from trimtab.data_contracts.running import ROW

WHERE = ("source", "row")

_TEXT_COLUMNS = ("prompt", "reply", "text", "target", "topic", "stance")
_MOST_LINES_WITH_WHOLE_TEXTS = 50_000


def text_columns(rows: pl.DataFrame) -> list[str]:
    """The columns that hold any text. A column of nulls stands for a role that the layout lacks."""
    return [name for name in _TEXT_COLUMNS if name in rows.columns and rows[name].null_count() < rows.height]


def stripped_texts(rows: pl.DataFrame, *others: str) -> pl.DataFrame:
    """The texts without the white space around them. In a large table, only each text's first character is kept."""
    texts = pl.col([name for name in _TEXT_COLUMNS if name in rows.columns]).str.strip_chars()
    if rows.height > _MOST_LINES_WITH_WHOLE_TEXTS:
        texts = texts.str.head(1)
    return rows.select(*WHERE, texts, *others)


def prompts_of(rows: pl.DataFrame) -> pl.DataFrame:
    """Where each line is, and what tells whether another line has the same prompt.

    Unrelated conversations often end alike, as with "Thanks". So two lines have the same prompt when they have the
    same `subject`, and either the user's `earlier` turns are the same too or one of the lines has none.
    """
    return rows.select(*WHERE, "subject", "split", earlier=earlier_subjects(rows))


def prompt_hashes(rows: pl.DataFrame) -> pl.DataFrame:
    """Each line's split, and a hash that lines with the same prompt share."""
    lines = prompts_of(rows).with_columns(pl.col("subject").hash())
    is_ever_a_first_turn = pl.col("earlier").is_null().any().over("subject")
    lines = lines.with_columns(earlier=pl.when(~is_ever_a_first_turn).then("earlier"))
    return lines.select(*WHERE, "split", prompt_hash=pl.struct("subject", "earlier").hash())


def example_hashes(rows: pl.DataFrame) -> pl.DataFrame:
    """Each labelled line's label, and a hash that lines with the same example share."""
    parts = [pl.col("prompt").str.strip_chars(), pl.col("reply").str.strip_chars(), pl.col("start")]
    if "history" in rows.columns:
        parts.append(pl.col("history"))
    # One column at a time, since a second table of the texts would double the memory.
    hashes = pl.DataFrame([rows.select(part.hash()).to_series() for part in parts])
    return rows.select(*WHERE, "label", example_hash=hashes.hash_rows()).drop_nulls("label")


def split_sizes(rows: pl.DataFrame, splits: Sequence[str]) -> pl.DataFrame:
    """The number of groups and of classes in each of these splits."""
    lines = []
    for split in splits:
        own = rows.select("group", "label", "split").filter(split=split)
        groups = own["group"].n_unique()
        place = f"the {split} split of {rows['source'][0]} (groups: {groups})"
        lines.append({"place": place, "groups": groups, "classes": own["label"].n_unique()})
    return pl.DataFrame(lines)


def repeated_prompts(rows: pl.DataFrame, seen: pl.DataFrame) -> pl.DataFrame:
    """For each line of `rows`, the first row of `seen` that has the same prompt, as the column `also_in`.

    Both tables are as `prompts_of` gives them.
    """
    seen = seen.join(rows.select("subject"), "subject", "semi", maintain_order="left")
    seen = seen.select("subject", "earlier", also_in=ROW)

    def first_match(lines: pl.DataFrame, *keys: str) -> pl.Series:
        firsts = lines.unique(keys, keep="first").select(*keys, "also_in")
        return rows.join(firsts, on=keys, how="left", maintain_order="left")["also_in"]

    same_turns = first_match(seen, "subject", "earlier")
    same_as_a_first_turn = first_match(seen.filter(pl.col("earlier").is_null()), "subject")
    same_last_turn = first_match(seen, "subject")
    is_first_turn = pl.col("earlier").is_null()
    also_in = pl.when(is_first_turn).then(same_last_turn).otherwise(same_turns.fill_null(same_as_a_first_turn))
    return rows.select(*WHERE, also_in=also_in)
