"""Load a study's evaluated edit."""

from pathlib import Path

from trimtab.core.errors import BadInput
from trimtab.export.native import Steering
from trimtab.kinds.steer.exporting import steering_of
from trimtab.kinds.steer.selection import Choice
from trimtab.report.writing import Report
from trimtab.resources.home import Home
from trimtab.resources.results import report_of


def edit_report(home: Home, target: str) -> Report:
    """A study's latest report, or the latest that evaluated an MLflow version as an edit."""
    return report_of(home, target, "steer")


def has_edit(report: Report) -> bool:
    """Whether the report has a `steer` section in which an edit was chosen."""
    return "steer" in report.sections and report.sections["steer"].watched is not None


def choice_of(home: Home, report: Report) -> Choice:
    """The report's frozen edit. A report that has none is refused."""
    if not has_edit(report):
        raise BadInput(f"{report.result.study} has no edit. Its verdict is {report.result.outcome}.")
    return report.asset(home.store, Choice, "choice")


def load(target: str | Path) -> Steering:
    """An evaluated edit, from `models:/STUDY@ALIAS`, `models:/STUDY/VERSION`, a study or an exported file."""
    path = Path(target).expanduser()
    if path.suffix == ".safetensors":
        if not path.is_file():
            raise BadInput(f"There is no file {path}.")
        return Steering.read(path)
    home = Home.from_environment()
    report = edit_report(home, str(target))
    return steering_of(report, choice_of(home, report))
