"""From the table of rows to what is fitted on (examples) and what is judged on (cases)."""

import json
from itertools import groupby, product

import polars as pl

from trimtab.core.example import Case, Example, Pair, Prompt
from trimtab.core.hashing import digest
from trimtab.data.choices import SECOND_OPTION, mirrored_answer, mirrored_prompt
from trimtab.data.conversations import prompt_of

_CONTENT = ["id", "group", "prompt", "reply", "label", "start", "end"]
_FIRST_LINES = 1024


def _opening(text: str) -> str:
    words = text.split()
    return " ".join(words[: (len(words) + 1) // 2])


def _openings(frame: pl.DataFrame) -> pl.Series:
    """The first half of each plain text. It is null for a line that has a prompt."""
    if not frame["prompt"].has_nulls():
        return pl.repeat(None, frame.height, dtype=pl.String, eager=True)
    plain = frame.select(pl.when(pl.col("prompt").is_null()).then("reply")).to_series()
    return pl.Series([text and _opening(text) for text in plain], dtype=pl.String)


def _mirrored_references(answers: str) -> str:
    return json.dumps([mirrored_answer(answer) or answer for answer in json.loads(answers)])


def _mirrored(frame: pl.DataFrame) -> pl.DataFrame:
    prompts = [prompt and mirrored_prompt(prompt) for prompt in frame["prompt"]]
    replies = [reply and mirrored_answer(reply) for reply in frame["reply"]]
    other = frame.with_columns(
        id=pl.col("id") + "~", prompt=pl.Series(prompts, dtype=pl.String), reply=pl.Series(replies, dtype=pl.String)
    )
    if "references" in frame.columns:
        references = [answers and _mirrored_references(answers) for answers in frame["references"]]
        other = other.with_columns(references=pl.Series(references, dtype=pl.String))
    whole = (pl.col("prompt").fill_null("") != "") & (pl.col("reply").fill_null("") != "")
    return other.filter(whole.all().over("id"))


def take(rows: pl.DataFrame, split: str | None, *, balance: bool) -> pl.DataFrame:
    """One split's content, or with None all of it, in an order that the file's own does not affect.

    A plain text has no prompt, so the model is judged on continuing its first half, its `opening`. A held-out text
    whose opening also stands in another split gets none.
    """
    frame = rows.filter(split=split) if split else rows
    frame = frame.with_columns(opening=_openings(frame))
    if split == "heldout":
        seen = _openings(rows.select("prompt", "reply", "split").filter(pl.col("split") != "heldout"))
        is_seen = pl.col("opening").str.to_lowercase().is_in(seen.drop_nulls().str.to_lowercase().implode())
        frame = frame.with_columns(opening=pl.when(~is_seen).then("opening"))
    optional = pl.col("^(history|references|task|second_start|second_end)$")
    frame = frame.select(*_CONTENT, "target", "head", "opening", optional)
    if balance and frame["prompt"].str.contains(SECOND_OPTION, literal=True).any():
        frame = pl.concat([frame, _mirrored(frame)])
    if frame["start"].is_not_null().any():  # A text's spans stay together, to share its pass through the model.
        return frame.sort("group", "reply", "start", "id")
    return frame.sort("id", "label", "reply", descending=[False, True, False])


def with_history(frame: pl.DataFrame) -> pl.DataFrame:
    return frame if "history" in frame.columns else frame.with_columns(history=pl.lit(None, pl.String))


def examples_of(frame: pl.DataFrame) -> list[Example]:
    lines = with_history(frame).select(*_CONTENT, "history").iter_rows()
    return [
        Example(row_id, group, prompt_of(prompt, history), reply or "", bool(label), end and (start, end))
        for row_id, group, prompt, reply, label, start, end, history in lines
    ]


def _case_id(prompt: Prompt) -> str:
    return digest(prompt if prompt.history or prompt.system else prompt.text)[:16]


def cases_of(frame: pl.DataFrame, *, label: bool | None = None) -> list[Case]:
    """The distinct prompts. Of rows with no pair of replies, only those of class `label` are taken, if it is given.

    To raise a behaviour, one starts from the prompts that lack it, and the other way round.
    """
    found: dict[Prompt, tuple[str, dict[Pair, None]]] = {}
    references: dict[Prompt, dict[str, None]] = {}
    for _, grouped in groupby(frame.iter_rows(named=True), key=lambda line: line["id"]):
        lines = list(grouped)
        sides = [
            [x["reply"] for x in lines if x["label"] is side and x["prompt"] is not None] for side in (True, False)
        ]
        pairs = [Pair(*replies) for replies in product(*sides)]
        for line in lines:
            text = line["opening"] if line["prompt"] is None else line["prompt"]
            if text is not None and (pairs or label is None or line["label"] in (None, label)):
                prompt = Prompt(text, chat=False) if line["prompt"] is None else prompt_of(text, line.get("history"))
                found.setdefault(prompt, (line["group"], {}))[1].update(dict.fromkeys(pairs))
                if answers := line.get("references"):
                    references.setdefault(prompt, {}).update(dict.fromkeys(json.loads(answers)))
    return [
        Case(_case_id(prompt), group, prompt, tuple(pairs), tuple(references.get(prompt, ())))
        for prompt, (group, pairs) in found.items()
    ]


def first_cases(frame: pl.DataFrame, *, label: bool) -> list[Case]:
    """Some of a table's cases, and none only if it has none. A large table is not read to its end."""
    return cases_of(frame.head(_FIRST_LINES), label=label) or cases_of(frame, label=label)
