"""What a report's MLflow run gets so that runs can be compared: the study's settings, and its data sets."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimtab.audit.lineage import Lineage
from trimtab.core.artifact import Reference
from trimtab.core.errors import BadInput, Damaged
from trimtab.core.hashing import digest
from trimtab.core.storage import Storage
from trimtab.report.writing import Report

_KEYS_THAT_CHANGE_NO_FIGURE = {"name", "description", "credits"}
_KEYS_THAT_REACH_A_SERVER = {"url", "url_env", "key_env"}
_URL = re.compile(r"[A-Za-z][\w+.-]*://\S*")
_LONGEST_NAME = 250
_LONGEST_VALUE = 500
_LONGEST_DIGEST = 32


def _shortened(text: str, limit: int) -> str:
    """A long text ends in a hash, so that two texts which differ still differ."""
    return text if len(text) <= limit else f"{text[: limit - 9]} {digest(text)[:8]}"


def _flattened(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Each plain value within the settings, by its dotted key. Files are left out, since their content is an input."""
    if isinstance(value, list | tuple) and any(isinstance(part, dict | Path) for part in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, part in value.items():
            if name not in _KEYS_THAT_REACH_A_SERVER:
                plain_name = re.sub(r"[^\w -]", "_", str(name))
                yield from _flattened(part, f"{key}.{plain_name}" if key else plain_name)
    elif not isinstance(value, Path | None):
        yield key, value


def parameters_of(report: Report) -> dict[str, str]:
    """The settings that a report was made with, defaults included. No URL is among them."""
    try:
        study = report.study_file.study
    except BadInput:  # It needs a plug-in that is not loaded. Its run in MLflow exists already.
        return {}
    settings = study.model_dump(exclude=_KEYS_THAT_CHANGE_NO_FIGURE, serialize_as_any=True)
    parameters = {}
    for key, value in _flattened(settings, ""):
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        parameters[_shortened(key, _LONGEST_NAME)] = _shortened(_URL.sub("(a URL)", text), _LONGEST_VALUE)
    return parameters


@dataclass(frozen=True)
class DataSet:
    """One of a study's data sets, as an input of an MLflow run."""

    asset: str
    fingerprint: str
    place: str
    """Where its rows are in the store."""
    rows: dict[str, int]

    def as_input(self) -> Any:
        """What MLflow's `log_inputs` takes. It holds no row and no path of the user's."""
        from mlflow.entities import Dataset, DatasetInput

        source = json.dumps({"artifact": self.place})
        profile = json.dumps({"num_rows": sum(self.rows.values()), "rows": self.rows})
        return DatasetInput(Dataset(self.asset, self.fingerprint[:_LONGEST_DIGEST], "trimtab", source, None, profile))


def data_sets_of(report: Report, storage: Storage) -> list[DataSet]:
    """The data sets and side sets that a report was made from, and any of the user's own suites."""
    found = []
    for name, stored in report.record["inputs"].items():
        reference = Reference(**stored)
        if name.startswith("assets.") and reference.stage in ("row_set", "side_sets", "expectation_suite"):
            try:
                facts = Lineage(storage).facts(reference)
            except (
                Damaged,
                FileNotFoundError,
            ):  # An audit tells of that, and a failed nightly run must still be logged.
                continue
            fingerprint = facts.get("fingerprint", reference.content)
            found.append(DataSet(name.removeprefix("assets."), fingerprint, reference.place, facts.get("rows", {})))
    return found
