"""Read the samples of a fine-tune into the table of `trimtab.data.rows`, with a line for each reply to train on."""

import json
from dataclasses import replace

import polars as pl
from pydantic import Field

from trimtab.core.errors import BadInput
from trimtab.data.examples import cases_of
from trimtab.data.rows import Rows, assigned, lines_of, subject_of
from trimtab.data.spec import RowSource, Shares
from trimtab.data.splitting import SPLITS
from trimtab.data.tables import read_table

_FEW_PROMPTS = 10
"""With fewer prompts than this, no split by prompt would leave any to test on."""


class SampleSource(RowSource):
    """Conversations, or prompts with replies. Of a pair, such as `chosen` and `rejected`, the first is taken. Where
    there is a `label` column, only the rows that it marks as positive are."""

    shares: Shares = Field(Shares(train=0.7, select=0.1, heldout=0.2))
    """The samples to train on, to choose a strength on, and to test on whether the task was learned."""


def subjects_of(texts: pl.Series) -> pl.Series:
    return pl.Series([subject_of(text or "") for text in texts], dtype=pl.String)


def _without_negative_replies(frame: pl.DataFrame, source: SampleSource) -> pl.DataFrame:
    kept = frame.filter(pl.col("label").fill_null(True)).with_columns(label=pl.lit(None, pl.Boolean))
    if kept.is_empty():
        raise BadInput(f"{source.name}: every row is labelled as negative. To train on all, say `label: null`.")
    return kept


def _by_reply_if_prompts_are_few(frame: pl.DataFrame) -> pl.DataFrame:
    """Where many replies answer a few prompts such as "Write a review", it is the replies that can be held out."""
    prompts = frame["subject"].n_unique()
    if prompts >= _FEW_PROMPTS or frame["reply"].n_unique() < 2 * prompts or frame["reply"].has_nulls():
        return frame
    return frame.with_columns(subject=subjects_of(frame["reply"]))


def _with_earlier_replies(frame: pl.DataFrame) -> pl.DataFrame:
    """Add a line for each earlier reply of a conversation. It has that conversation's subject, group and split."""
    if "history" not in frame.columns:
        return frame
    earlier = []
    for line in (
        frame.filter(pl.col("history").is_not_null()).unique("id", keep="first", maintain_order=True).to_dicts()
    ):
        turns = json.loads(line["history"])
        for index in range(1, len(turns)):
            (asker, prompt), (speaker, reply) = turns[index - 1 : index + 1]
            if (asker, speaker) == ("user", "assistant") and prompt.strip() and reply.strip():
                history = json.dumps(turns[: index - 1]) if index > 1 else None
                earlier.append(line | {"prompt": prompt, "reply": reply, "history": history})
    return pl.concat([frame, pl.DataFrame(earlier, schema=frame.schema)])


def _each_turn_in_one_split(frame: pl.DataFrame) -> pl.DataFrame:
    """Logs often repeat the start of a conversation in several rows. Such a turn is kept once, in its first split."""
    if "history" not in frame.columns:
        return frame
    order = pl.col("split").replace_strict({name: index for index, name in enumerate(SPLITS)}, default=len(SPLITS))
    turn = ["history", "prompt", "reply"]
    return frame.filter(order == order.min().over(turn)).unique(turn, keep="first", maintain_order=True)


def read_samples(source: SampleSource) -> Rows:
    table = read_table(source)
    if label := table.role("label"):
        source = source.model_copy(update={"label": label})
    is_preference_data = table.find("chosen") and table.find("rejected") and not (source.text or label)
    rows = lines_of(table, source, "two" if is_preference_data else "chat")
    frame = _by_reply_if_prompts_are_few(_without_negative_replies(rows.frame, source))
    rows = assigned([replace(rows, frame=frame)], source.shares, [source])
    return replace(rows, frame=_each_turn_in_one_split(_with_earlier_replies(rows.frame)))


def spread_over_groups(rows: pl.DataFrame, most: int) -> pl.DataFrame:
    """At most this many lines: the first of each group, then the second of each, and so on."""
    return rows.sort(pl.int_range(pl.len()).over("group"), maintain_order=True).head(most)


def groups_of_prompts(rows: pl.DataFrame) -> list[str]:
    """The distinct groups that have a prompt of their own to reply to."""
    return list(dict.fromkeys(case.group for case in cases_of(rows)))
