"""What judges and classifiers have answered, so that no question is paid for twice."""

import sqlite3
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimtab.core.files import FORMAT
from trimtab.core.hashing import digest

Ask = Callable[[list[str]], Iterable[tuple[str, str]]]


@dataclass(frozen=True)
class Answers:
    path: Path

    def recall(self, answerer: Any, questions: Sequence[str], ask: Ask) -> list[str | None]:
        """The answer to each question. `ask` gets the new ones, and each answer it yields is kept at once.

        They are asked in the order of their hashes, which tells the answerer nothing about where each came from.
        """
        who = digest(answerer)
        keys = {question: digest([who, question]) for question in questions}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(self.path, timeout=120, isolation_level=None)) as database:
            database.execute("CREATE TABLE IF NOT EXISTS answers (key TEXT PRIMARY KEY, format INTEGER, answer TEXT)")

            def known(question: str) -> str | None:
                row = database.execute("SELECT answer FROM answers WHERE key = ?", [keys[question]]).fetchone()
                return row and row[0]

            if new := sorted((question for question in keys if known(question) is None), key=keys.__getitem__):
                for question, answer in ask(new):
                    database.execute("INSERT OR IGNORE INTO answers VALUES (?, ?, ?)", [keys[question], FORMAT, answer])
            return [known(question) for question in questions]
