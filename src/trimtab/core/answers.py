"""What judges and classifiers have answered, so that no question is paid for twice."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimtab.core.errors import Problem
from trimtab.core.files import FORMAT
from trimtab.core.hashing import digest

Ask = Callable[[list[str]], Iterable[tuple[str, str]]]


@dataclass(frozen=True)
class Answers:
    path: Path

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with closing(sqlite3.connect(self.path, timeout=120, isolation_level=None)) as database:
                database.execute(
                    "CREATE TABLE IF NOT EXISTS answers (key TEXT PRIMARY KEY, format INTEGER, answer TEXT)"
                )
                yield database
        except sqlite3.DatabaseError as error:
            remedy = "If it is damaged, delete it, and judges will be asked again."
            raise Problem(f"The cache of judges' answers, {self.path}, cannot be used: {error}. {remedy}") from error

    def recall(self, answerer: Any, questions: Sequence[str], ask: Ask) -> list[str | None]:
        """The answer to each question. `ask` gets the new ones, and each answer it yields is kept at once.

        They are asked in the order of their hashes, which tells the answerer nothing about where each came from.
        """
        who = digest(answerer)
        keys = {question: digest([who, question]) for question in questions}
        with self._opened() as database:

            def known(question: str) -> str | None:
                row = database.execute("SELECT answer FROM answers WHERE key = ?", [keys[question]]).fetchone()
                return row and row[0]

            if new := sorted((question for question in keys if known(question) is None), key=keys.__getitem__):
                for question, answer in ask(new):
                    database.execute("INSERT OR IGNORE INTO answers VALUES (?, ?, ?)", [keys[question], FORMAT, answer])
            return [known(question) for question in questions]
