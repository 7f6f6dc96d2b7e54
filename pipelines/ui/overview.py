"""The overview: one page that has each study with its verdict, its approval, its last night and its report."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from trimtab import report as report_package
from trimtab.core.errors import Problem
from trimtab.core.files import Record
from trimtab.pipelines.listing import Standing, known_studies, standing_of
from trimtab.resources.addresses import report_path
from trimtab.resources.home import Home
from trimtab.resources.naming import is_there
from trimtab.stats.rules import RULES


@dataclass(frozen=True)
class Row:
    """One study. It has a standing, or a problem that kept that from being read, or it has no result yet."""

    name: str
    file: str
    links: dict[str, str] = field(default_factory=dict)
    standing: Standing | None = None
    problem: str | None = None


def _row(home: Home, name: str, file: str) -> Row:
    standing, problem = None, None
    try:
        standing = standing_of(home, name)
    except (Problem, OSError) as error:
        problem = str(error)
    version = next(iter(standing.report.versions), None) if standing else None
    links = home.addresses.links_of_report(name, version)
    links.pop("Overview", None)
    if not is_there(file):  # Dagster shows the assets that a study's file describes.
        del links["Dagster"]
    return Row(name, file, links, standing, problem)


@cache
def _environment() -> Environment:
    """It finds the report's templates too, for their style sheet."""
    folders = [Path(__file__).parent, Path(report_package.__file__).parent / "templates"]
    return Environment(
        loader=FileSystemLoader(folders),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def _rendered(template: str, variables: Record) -> str:
    return _environment().get_template(template).render(variables)


def overview_page(home: Home) -> str:
    rows = [_row(home, name, file) for name, file in known_studies(home).items()]
    variables = {
        "home": home.root,
        "addresses": home.addresses,
        "with_results": [row for row in rows if row.standing or row.problem],
        "without_results": [row for row in rows if not (row.standing or row.problem)],
        "report_path": report_path,
        "todays_rules": RULES,
    }
    return _rendered("overview.html", variables)


def problem_page(message: str, overview: str) -> str:
    """A page that says why another could not be shown. `overview` is the address of the way back."""
    return _rendered("problem.html", {"message": message, "overview": overview})
