"""How a study's files differ from those that one of its reports was made from, wherever the files lie now."""

from pathlib import Path

from trimtab.audit.history import History
from trimtab.report.writing import Report
from trimtab.study.loading import StudyFile
from trimtab.study.sources import data_names

STUDY_FILE = "the study file"


def changed_settings(report: Report, file: StudyFile) -> list[str]:
    """Words for the study file if its settings differ. Comments and layout do not count."""
    return [STUDY_FILE] if file.settings != report.content["about"]["file"] else []


def changed_data(history: History, report: Report, file: StudyFile) -> list[str]:
    """Words for each data file that is missing or has other bytes, and for each hub data set with another name."""
    recorded = history.sources_of(report)
    changed = []
    for key, names in data_names(file).items():
        hashes_or_hub_id = {name for name in names if not Path(name).is_absolute()}
        if not hashes_or_hub_id or not hashes_or_hub_id.issubset(recorded.get(key, ())):
            is_file = Path(names[0]).is_absolute()
            changed.append(f"the file {Path(names[0]).name}" if is_file else f"the data set {names[0]}")
    return list(dict.fromkeys(changed))


def changes_since(history: History, report: Report, file: StudyFile) -> list[str]:
    return changed_settings(report, file) + changed_data(history, report, file)
