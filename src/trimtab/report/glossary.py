"""The glossary that the report and the manual share."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import yaml

_FILE = Path(__file__).parent / "templates" / "glossary.yaml"

_TAG = re.compile(r"<[^>]*>")


@dataclass(frozen=True)
class Term:
    name: str
    meaning: str
    words: tuple[str, ...]
    """The ways in which the term is written. They hold only letters, spaces and hyphens."""

    @property
    def anchor(self) -> str:
        return "term-" + self.name.lower().replace(" ", "-")

    @property
    def pattern(self) -> str:
        """A regular expression, for Python and JavaScript alike, that finds the term in either case."""
        return rf"\b(?:{'|'.join(self.words)})s?\b"


@cache
def terms() -> list[Term]:
    entries = yaml.safe_load(_FILE.read_text(encoding="utf-8"))
    return [Term(name, entry["meaning"], tuple(entry.get("words", [name]))) for name, entry in entries.items()]


def terms_in(html: str) -> list[Term]:
    """The terms that a page uses."""
    text = _TAG.sub(" ", html).lower()
    return [term for term in terms() if re.search(term.pattern.lower(), text)]


def glossary_page() -> str:
    """The manual's page."""
    opening = "These are the terms that the manual and the reports use. A report shows the same definitions on hover."
    sections = [f"## {term.name}\n\n{term.meaning}" for term in terms()]
    return "\n\n".join(["# Glossary", opening, *sections]) + "\n"
