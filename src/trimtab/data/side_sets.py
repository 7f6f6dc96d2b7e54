"""Read the sets that measure side effects: ordinary text, benchmarks, matched triples and labelled replies."""

from typing import Any

import polars as pl

from trimtab.core.errors import BadInput
from trimtab.data.rows import Rows
from trimtab.data.spec import BenchmarkSource, ReplySource, TextSource, TripleSource
from trimtab.data.tables import LINE, Table, read_labels, read_table

TRIPLE_ROLES = ("target", "topic", "stance")


def _rows(table: Table, limit: int | None = None, **columns: Any) -> Rows:
    frame = pl.DataFrame({"source": table.source.name, "row": table.numbers, **columns})
    return Rows(frame.head(limit or frame.height))


def read_texts(source: TextSource) -> Rows:
    table = read_table(source)
    return _rows(table, source.limit, text=table.texts(table.require("text", LINE)))


def read_triples(source: TripleSource) -> Rows:
    table = read_table(source)
    prompts = {"prompt": table.texts(column)} if (column := table.role("prompt")) else {}
    return _rows(table, None, **prompts, **{role: table.texts(table.require(role)) for role in TRIPLE_ROLES})


def read_replies(source: ReplySource) -> Rows:
    table = read_table(source)
    return _rows(
        table,
        prompt=table.texts(table.require("prompt")),
        reply=table.texts(table.require("reply", "completion", "response")),
        label=read_labels(table, table.require("label"), source.positive_label),
    )


def _question(row: dict[str, Any]) -> tuple[str, Any, Any]:
    """The context, the options and the right one's index, worded as lm-evaluation-harness words each benchmark."""
    if "query" in row:
        return f"{row['query']}\nAnswer:", row["choices"], row["gold"]
    if "answerKey" in row:  # ARC
        return (
            f"Question: {row['question']}\nAnswer:",
            row["choices.text"],
            row["choices.label"].index(row["answerKey"]),
        )
    if "goal" in row:  # PIQA
        return f"Question: {row['goal']}\nAnswer:", [row["sol1"], row["sol2"]], row["label"]
    letters = [chr(ord("A") + i) for i in range(len(row["choices"]))]  # MMLU
    options = "".join(f"{letter}. {choice}\n" for letter, choice in zip(letters, row["choices"], strict=True))
    subject = (row.get("subject") or "").replace("_", " ")
    preface = f"The following are multiple choice questions (with answers) about {subject}.\n\n" if subject else ""
    return f"{preface}{row['question'].strip()}\n{options}Answer:", letters, row["answer"]


def read_benchmark(source: BenchmarkSource) -> Rows:
    table = read_table(source)
    contexts, options, answers = [], [], []
    for index, number in enumerate(table.numbers):
        row = {name: cells[index] for name, cells in table.columns.items() if cells[index] is not None}
        try:
            context, choices, answer = _question(row)
            if not isinstance(choices, list) or len(choices) < 2 or int(answer) not in range(len(choices)):
                raise ValueError("it needs a list of two or more choices, and the right one's index from 0")
        except (KeyError, ValueError, TypeError, AttributeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise BadInput(
                f"{source.name}, row {number} is not a multiple-choice question: {cause}. "
                "Use the columns query, choices and gold, or the layout of ARC, MMLU or PIQA."
            ) from error
        contexts.append(context)
        options.append([table.text(choice, number, "choices") for choice in choices])
        answers.append(int(answer))
    return _rows(table, source.limit, context=contexts, choices=options, answer=answers)
