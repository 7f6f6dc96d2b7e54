"""Multiple-choice questions, in the layouts of the usual benchmarks."""

from collections.abc import Iterator
from typing import Any

from trimtab.core.errors import BadInput
from trimtab.data.tables import Table


def is_multiple_choice(table: Table) -> bool:
    return bool(table.find("choices", "choices.text", "sol1"))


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


def read_questions(table: Table) -> Iterator[tuple[str, list[str], int]]:
    for index, number in enumerate(table.numbers):
        row = {name: cells[index] for name, cells in table.columns.items() if cells[index] is not None}
        try:
            context, choices, answer = _question(row)
            if not isinstance(choices, list) or len(choices) < 2 or int(answer) not in range(len(choices)):
                raise ValueError("it needs a list of two or more choices, and the right one's index from 0")
        except (KeyError, ValueError, TypeError, AttributeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise BadInput(
                f"{table.source.name}, row {number} is not a multiple-choice question: {cause}. "
                "Use the columns query, choices and gold, or the layout of ARC, MMLU or PIQA."
            ) from error
        yield context, [table.text(choice, number, "choices") for choice in choices], int(answer)
