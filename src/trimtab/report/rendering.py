"""Write a report's page from its content. The frame is here, and each section comes from its kind's template."""

import base64
import hashlib
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trimtab.core.code_hash import module_hash
from trimtab.core.errors import BadInput
from trimtab.core.files import Record, write_record, write_whole
from trimtab.core.hashing import digest, file_digest
from trimtab.display import figures, model_tables, tries
from trimtab.evaluate.stored_report import CONTENT, PAGE
from trimtab.graph.kind import StudyKind
from trimtab.kinds.registry import KINDS
from trimtab.report import glossary, plain
from trimtab.stats.rules import RULES

if TYPE_CHECKING:
    from jinja2 import Environment, Template

_TEMPLATES = Path(__file__).parent / "templates"
_MOST_REPLIES_SHOWN = 2000
_DURABILITY_CHARTS = "trimtab.durability.charts"


def frame_hash() -> str:
    templates = {path.name: file_digest(path) for path in sorted(_TEMPLATES.iterdir())}
    return digest([templates, module_hash(_DURABILITY_CHARTS)])


@cache
def _environment(folder: Path | None = None) -> "Environment":
    """An environment that finds the frame's templates, and then those in a kind's folder."""
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    environment = Environment(
        loader=FileSystemLoader([_TEMPLATES, folder] if folder else _TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # The page's policy lets this one script run, and no other.
    script = environment.get_template("report.js").render()
    environment.globals |= {
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "most_replies": _MOST_REPLIES_SHOWN,
        "todays_rules": RULES,
        "remarks_on_tries": tries.remarks_on_tries,
        "verdicts_of": tries.verdicts_of,
        "labels_of": model_tables.labels_of,
        "table_of": model_tables.table_of,
        "durability_curves": import_module(_DURABILITY_CHARTS).curves,
        "rate": figures.rate,
        "metrics": figures.METRICS,
        "number": figures.number,
        "level": figures.level,
        "interval": figures.interval,
        "size_of_kl": plain.size_of_kl,
        "less_likely": plain.less_likely,
        "drawn_at_random": plain.drawn_at_random,
        "print_scale": plain.print_scale,
        "terms_in": glossary.terms_in,
    }
    environment.filters["shortened"] = plain.shortened
    return environment


@cache
def _compiled(text: str, folder: Path | None) -> "Template":
    return _environment(folder).from_string(text)


def render_with(kind: StudyKind, text: str, variables: Record) -> str:
    """Render a template that belongs to a kind of study, with the kind's other templates and charts at hand."""
    folder = kind.template.parent if isinstance(kind.template, Path) else None
    charts = import_module(kind.charts) if kind.charts else None
    return _compiled(text, folder).render(variables, charts=charts)


def render_page(template: str, variables: Record) -> str:
    """Render one of the frame's own templates."""
    return _environment().get_template(template).render(variables)


def _kind(key: str) -> StudyKind:
    if key not in KINDS:
        raise BadInput(f"This report has a section `{key}`, whose plug-in is not loaded. Name it in TRIMTAB_PLUGINS.")
    return KINDS[key]


def render(content: Record) -> str:
    from markupsafe import Markup

    kinds = {key: _kind(key) for key in content["sections"]}

    def block_of(key: str, block: str, **more: Any) -> Markup:
        own = {"block": block, "key": key, "title": kinds[key].title, "headline": content[key]}
        return Markup(render_with(kinds[key], kinds[key].template_text, content | own | more))

    headings = {key: kind.title for key, kind in kinds.items()}
    return render_page(PAGE, content | {"block_of": block_of, "headings": headings})


def write_pages(folder: Path, content: Record) -> list[str]:
    """Write the report as HTML and as JSON, and give the two files' names."""
    write_whole(folder / PAGE, render(content).encode())
    write_record(folder / CONTENT, content)
    return [PAGE, CONTENT]
