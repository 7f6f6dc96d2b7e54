"""How a study's files differ from those that one of its reports was made from, wherever the files lie now."""

from pathlib import Path

from trimtab.audit.history import History
from trimtab.report.writing import Report
from trimtab.study.loading import StudyFile
from trimtab.study.overrides import overridden_as_before
from trimtab.study.sources import data_names

STUDY_FILE = "the study file"


def as_run_for(report: Report, file: StudyFile) -> StudyFile:
    """Today's study, with the settings that the report's run gave in place of the file's."""
    return overridden_as_before(file, report.content["about"].get("set", []))


def changed_settings(report: Report, file: StudyFile) -> list[str]:
    """Words for the study file if its settings differ. `file` is as `as_run_for` gives it. Comments do not count."""
    return [STUDY_FILE] if file.settings != report.content["about"]["file"] else []


def changed_data(history: History, report: Report, file: StudyFile) -> list[str]:
    """Words for each data file that is missing or has other bytes, and for each hub data set with another name."""
    recorded = history.sources_of(report.key)
    changed = []
    for key, names in data_names(file).items():
        hashes_or_hub_id = {name for name in names if not Path(name).is_absolute()}
        if not hashes_or_hub_id or not hashes_or_hub_id.issubset(recorded.get(key, ())):
            is_file = Path(names[0]).is_absolute()
            changed.append(f"the file {Path(names[0]).name}" if is_file else f"the data set {names[0]}")
    return list(dict.fromkeys(changed))


def changes_since(history: History, report: Report, file: StudyFile) -> list[str]:
    """Words for all that differs between a report's study and a file as it is written today."""
    file = as_run_for(report, file)
    return changed_settings(report, file) + changed_data(history, report, file)
