"""Read a column of labels, as classes or as true and false."""

import re
import unicodedata
from collections import Counter

from trimtab.core.errors import BadInput, listing
from trimtab.data.spec import Labelled
from trimtab.data.tables import Table

_TRUTH = {"1": True, "true": True, "yes": True, "positive": True}
_TRUTH |= {"0": False, "false": False, "no": False, "negative": False}
_YAML_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_MISSING = {"n/a", "#n/a", "n.a", "na", "<na>", "nan", "null", "\\n", "-", "--", "\u2013", "\u2014", "?"}
_MISSING |= {"#div/0!", "#name?", "#null!", "#num!", "#ref!", "#value!"}
"""What spreadsheets, pandas, R, databases and people write in place of a label, as `_normalised` gives it."""

_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_])[-_](?=[^\W\d_])")
_FULL_STOP = re.compile(r"(?<=[^\W\d_])\.$")
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+(?:e[+-]?0+)?")


def _normalised(label: str) -> str:
    """The same for `Very sad`, `very_sad` and `VERY-SAD.`, and for `2` and `2.0`."""
    words = unicodedata.normalize("NFKC", label).casefold().split()
    text = _BETWEEN_WORDS.sub(" ", _FULL_STOP.sub("", " ".join(words)))
    return number[1] if (number := _WHOLE_NUMBER.fullmatch(text)) else text


def _missing(source: Labelled, classes: set[str]) -> set[str]:
    """Those of the normalised classes that stand for no label. In a treebank, punctuation marks are tags."""
    if source.missing_labels is not None:
        return classes & set(map(_normalised, source.missing_labels))
    if source.suffix == ".conllu":
        return set()
    missing = classes & _MISSING
    others = classes - missing - {"none"}
    if len(others) > 1 and others <= {"1", "0", *_YAML_TRUTH}:  # Beside other classes, `none` is often one too.
        missing |= classes & {"none"}
    return missing - set(map(_normalised, source.positive_label or ()))


def read_classes(table: Table, source: Labelled, column: str) -> list[str]:
    """Each row's class. Of the spellings of one class, the most common is its name."""
    labels = [label.strip() for label in table.texts(column)]
    counts = Counter(labels)
    if "" in counts:
        blank = [number for number, label in zip(table.numbers, labels, strict=True) if not label]
        raise BadInput(f"{source.name}: {column!r} is empty in rows {listing(blank)}. Label or remove them.")
    classes = {label: _normalised(label) for label in counts}
    if missing := _missing(source, set(classes.values())):
        rows = [number for number, label in zip(table.numbers, labels, strict=True) if classes[label] in missing]
        marks = sorted(label for label in counts if classes[label] in missing)
        raise BadInput(
            f"{source.name}: {column!r} has no label in rows {listing(rows)}, but {listing(map(repr, marks))}. "
            "Label or remove them, or name them under `skip_rows`. If that is a class, say `missing_labels: []`."
        )
    rarest_first = sorted(counts, key=lambda label: (counts[label], label))
    names = {classes[label]: label for label in rarest_first}
    return [names[classes[label]] for label in labels]


def are_truth_values(labels: list[str]) -> bool:
    return all(_normalised(label) in _TRUTH for label in set(labels))


def _meant_by(wanted: str, classes: set[str]) -> set[str]:
    """The classes that a `positive_label` names. A truth value also names the other spellings of that value."""
    if classes <= _TRUTH.keys() and (truth := (_TRUTH | _YAML_TRUTH).get(wanted)) is not None:
        return {name for name in classes if _TRUTH[name] is truth}
    if wanted not in classes and wanted in _YAML_TRUTH:
        return {name for name in classes if _YAML_TRUTH.get(name) is _YAML_TRUTH[wanted]}
    return classes & {wanted}


def truths_of(table: Table, source: Labelled, column: str, labels: list[str]) -> list[bool]:
    """Whether each of a column's labels marks the concept."""
    classes = {label: _normalised(label) for label in set(labels)}
    if source.positive_label is not None:
        meant = {wanted: _meant_by(_normalised(wanted), set(classes.values())) for wanted in source.positive_label}
        if absent := sorted(wanted for wanted, found in meant.items() if not found):
            raise BadInput(
                f"{source.name}: no row has the `positive_label` {listing(map(repr, absent))}. "
                f"{column!r} holds {listing(map(repr, sorted(classes)))}."
            )
        positive = set().union(*meant.values())
        return [classes[label] in positive for label in labels]
    if unknown := sorted(label for label, name in classes.items() if name not in _TRUTH):
        first = next(number for number, label in zip(table.numbers, labels, strict=True) if label in unknown)
        raise BadInput(
            f"{source.name}: {column!r} holds {listing(map(repr, unknown))} (first in row {first}). "
            "Say which labels mark the concept with `positive_label`."
        )
    return [_TRUTH[classes[label]] for label in labels]
