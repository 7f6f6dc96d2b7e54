"""The study file's JSON Schema, and the page of the manual that is made from it."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from trimtab.core.bundled import BUNDLED_DATA
from trimtab.core.spec import Spec
from trimtab.methods.scorers import SCORERS
from trimtab.model.families import Family
from trimtab.study.plugins import load_plugins
from trimtab.study.schema import study_class

Schema = dict[str, Any]

_TEXT = {"type": "string"}
_WORDS = {"string": "text", "boolean": "true or false", "object": "mapping"}


def _specs(base: type[Spec] = Spec) -> dict[str, type[Spec]]:
    return {base.__name__: base} | {name: one for child in base.__subclasses__() for name, one in _specs(child).items()}


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> Schema:
        """A default that is a section has defaults of its own, and a bundled file's path differs between machines."""
        found, default = super().default_schema(schema), schema.get("default")
        if isinstance(default, Spec) or str(BUNDLED_DATA) in str(default):
            found.pop("default", None)
        return found


def _loosened(node: Any, specs: dict[str, type[Spec]]) -> Any:
    """With the short forms that a study file may use."""
    if not isinstance(node, dict):
        return [_loosened(item, specs) for item in node] if isinstance(node, list) else node
    node = {key: _loosened(value, specs) for key, value in node.items()}
    if node.get("title") == "Scorer":
        bare = [name for name, kind in SCORERS.items() if not kind.model_fields[name].is_required()]
        return {
            "title": "Scorer",
            "anyOf": [{"enum": bare}, *({"$ref": f"#/$defs/{one.__name__}"} for one in SCORERS.values())],
        }
    if (spec := specs.get(str(node.get("$ref")).rpartition("/")[2])) and (spec.shorthand or spec is Family):
        return {"anyOf": [{"$ref": node.pop("$ref")}, _TEXT], **node}
    if node.pop("one_or_many", False):
        return {"anyOf": [{"type": "array", "items": node["items"]}, node["items"]]} | {
            key: node[key] for key in ("description", "default") if key in node
        }
    return node


def json_schema() -> Schema:
    """It knows the plug-ins that are loaded. Rules between keys are left to `trimtab check`."""
    load_plugins()
    models: Any = [(one, "validation") for one in (study_class(), *SCORERS.values())]
    parts = _loosened(models_json_schema(models, schema_generator=_Generator)[1]["$defs"], _specs())
    for part in parts.values():  # YAML reads an unquoted label or sheet as a number or a Boolean.
        for key in {"positive_label", "sheet"}.intersection(part.get("properties", ())):
            part["properties"][key] = {"description": part["properties"][key]["description"]}
    return {"$schema": GenerateJsonSchema.schema_dialect, **parts.pop("Study"), "$defs": parts}


def _links(node: Any) -> Iterator[str]:
    if isinstance(node, dict | list):
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield from [value.rpartition("/")[2]] if key == "$ref" else _links(value)


def _kind(node: Schema) -> str:
    if node.get("title") == "Scorer":
        return "[scorer](#scorers)"
    if "$ref" in node:
        return f"[{(name := next(_links(node)))}](#{name.lower()})"
    if "enum" in node or "const" in node:
        return ", ".join(f"`{value}`" for value in node.get("enum") or [node["const"]])
    if "anyOf" in node:
        kinds = [kind for one in node["anyOf"] if (kind := _kind(one))]
        return kinds[0] if kinds[0].startswith(("[", "list of")) else " or ".join(kinds)
    if node.get("type") == "array":
        return f"list of {_kind(node['items'])}" if "items" in node else "pair of texts"
    if isinstance(values := next(iter(node.get("patternProperties", {}).values()), None), dict):
        return f"names for {_kind(values)}"
    return _WORDS.get(node.get("type", "string")) or node["type"].removeprefix("null")


def _section(name: str, parts: Schema, order: list[str]) -> str:
    part, spec = parts[name], _specs()[name]
    base = next((one for one in spec.__mro__ if one.__name__ in order and one.__name__ != name), None)
    inherited = getattr(base, "model_fields", {})
    lines = [f"## {name}", "", " ".join(part.get("description", "").partition("\n\n")[0].split())]
    lines[-1] += f" It also takes the keys of [{base.__name__}](#{base.__name__.lower()})." if base else ""
    lines[-1] += f" A bare text stands for `{spec.shorthand}`." * bool(spec.shorthand)
    rows = []
    for key, node in part["properties"].items():
        if key not in inherited and (linked := next(_links(node), "")) != "Spec":
            meaning = node.get("description") or parts[linked]["description"]
            default = (
                ""
                if node.get("default") in (None, [])
                else "`{}`".format(json.dumps(node["default"], ensure_ascii=False).strip('"'))
            )
            default = "required" if key in part.get("required", ()) else default
            rows.append(f"| `{key}` | {_kind(node)} | {default} | {' '.join(meaning.split())} |")
    return "\n".join(lines + (["", "| Key | Takes | Default | Meaning |", "|---|---|---|---|", *rows] if rows else []))


def reference_page() -> str:
    schema = json_schema()
    parts, scorers = schema["$defs"] | {"Study": schema}, [one.__name__ for one in SCORERS.values()]
    order = ["Study"]
    for name in order:
        order += [
            one for one in dict.fromkeys(_links(parts[name]["properties"])) if one not in (*order, "Spec", "Scorer")
        ]
    keyed = ", ".join(f"[`{name}`](#{one.__name__.lower()})" for name, one in SCORERS.items())
    sections = [
        "# Study file reference",
        "`make docs` writes this page from [the JSON Schema](study.schema.json). See also [your data](data.md).",
        *(_section(name, parts, order) for name in order if name not in scorers),
        f"## Scorers\n\nOne key picks the scorer: {keyed}. Those with no settings are given by name, and need pairs of "
        "replies. The others never see text inside `<think>`.",
        *("#" + _section(name, parts, order) for name in scorers),
    ]
    return "\n\n".join(sections) + "\n"
