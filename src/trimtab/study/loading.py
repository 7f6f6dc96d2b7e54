"""Find and read a study file."""

import difflib
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from trimtab.core.bundled import BUNDLED
from trimtab.core.errors import BadInput
from trimtab.core.spec import Spec
from trimtab.methods.scorers import SCORERS, Scorer
from trimtab.study.plugins import load_plugins
from trimtab.study.schema import Study, study_class

S = TypeVar("S", bound=Spec)

_LARGEST_FILE = 2**20
_MOST_VALUES = 100_000
_DEEPEST = 32


def _folder_of(path: Path, relative_to: object) -> Path:
    return path.parent / Path(relative_to).expanduser() if isinstance(relative_to, str | Path) else path.parent


@dataclass(frozen=True)
class StudyFile:
    """A study, and the file that it was read from."""

    name: str
    path: Path
    study: Study
    settings: str
    """The study as YAML, overrides included. It has no comments, since those are not meant for a report's readers."""
    overrides: tuple[str, ...] = ()
    """The settings that this run gives in place of the file's, each as KEY=VALUE."""
    as_written: "StudyFile | None" = None
    """If there are overrides, the study without them."""

    @property
    def reference(self) -> str:
        """What to give `trimtab run`."""
        return self.path.stem if self.path.parent == BUNDLED.resolve() else str(self.path)

    @property
    def folder(self) -> Path:
        """Where its relative paths start."""
        return _folder_of(self.path, self.study.relative_to)

    @property
    def command(self) -> str:
        """The command that runs this study with these settings."""
        options = [word for override in self.overrides for word in ("--set", override)]
        return shlex.join(["trimtab", "run", self.reference, *options])


class _Loader(yaml.SafeLoader):
    """Reads YAML with a limit on its depth, and without the surprises of YAML 1.1."""

    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self._depth > _DEEPEST:
            raise yaml.YAMLError(f"it is nested more than {_DEEPEST} deep")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:  # PyYAML would keep the last of two equal keys without a word.
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value!r} stands twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_yaml_int(self, node: yaml.ScalarNode) -> Any:
        """YAML 1.1 would read an unquoted 23:30 as the number 1410."""
        return node.value if ":" in node.value else super().construct_yaml_int(node)

    def construct_yaml_bool(self, node: yaml.ScalarNode) -> Any:
        """YAML 1.1 would read the label or phrase `no` as false. A key that takes a truth value still accepts it."""
        return super().construct_yaml_bool(node) if node.value.lower() in ("true", "false") else node.value


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_yaml_int)
_Loader.add_constructor("tag:yaml.org,2002:bool", _Loader.construct_yaml_bool)


def _check_size(root: yaml.Node | None) -> None:
    """Aliases let a small file stand for a vast one, so count its values as they would be expanded."""
    pending = [root]
    for _ in range(_MOST_VALUES):
        if not pending:
            return
        node = pending.pop()
        if isinstance(node, yaml.MappingNode):
            pending += [part for item in node.value for part in item]
        elif isinstance(node, yaml.SequenceNode):
            pending += node.value
        if len(pending) > _MOST_VALUES:
            break
    raise yaml.YAMLError(f"it expands to more than {_MOST_VALUES:,} values")


def specs_in(annotation: Any) -> list[type[Spec]]:
    """The classes of settings that a key with this annotation can hold."""
    if isinstance(annotation, type) and issubclass(annotation, Spec):
        return list(SCORERS.values()) if annotation is Scorer else [annotation]
    return [spec for part in get_args(annotation) for spec in specs_in(part)]


def _keys_at(spec: type[Spec], place: Sequence[int | str]) -> set[str]:
    """The keys that are allowed at a place in the settings."""
    specs = [spec]
    for step in map(str, place):
        annotations = [own.model_fields[step].annotation for own in specs if step in own.model_fields]
        inner = [one for annotation in annotations for one in specs_in(annotation)]
        specs = inner or specs  # A step that is no key is an index, or a name that the user chose.
    return {key for own in specs for key in own.model_fields}


def _sentence(spec: type[Spec], error: ErrorDetails) -> str:
    where = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        key = str(error["loc"][-1])
        allowed = sorted(_keys_at(spec, error["loc"][:-1]))
        close = [one for one in difflib.get_close_matches(key, allowed, 2) if one != key]
        hint = f"; did you mean `{close[0]}`?" if close else ""
        return f"unknown key `{where}`{hint}"
    if error["type"] == "missing":
        return f"the key `{where}` is missing"
    message = error["msg"].removeprefix("Value error, ")
    return f"`{where}`: {message}" if where else message


def parse_yaml(content: bytes | str, name: str) -> Any:
    """The value of a YAML text. `name` says what the text is, for an error."""
    try:
        _check_size(yaml.compose(content, _Loader))
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:  # Its own message quotes the line, which may hold a password.
        where = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise BadInput(f"{name} could not be read as YAML{where}: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise BadInput(f"{name} could not be read as YAML: {error}") from error


def read_yaml(path: Path) -> Any:
    """The value of a YAML file of settings."""
    if path.stat().st_size > _LARGEST_FILE:
        raise BadInput(f"{path.name} is larger than 1 MiB, so it is not a file of settings.")
    try:
        content = path.read_bytes()
    except OSError as error:
        raise BadInput(f"{path.name} could not be read as YAML: {error}") from error
    return parse_yaml(content, path.name)


def validated(spec: type[S], settings: Any, path: Path, *, stored: bool = False, folder: Path | None = None) -> S:
    """Read the settings of the file at `path` as a spec, or raise BadInput with a line for each fault.

    `stored` settings come from a result. They were accepted once, so they open even if a new file would be refused.
    Relative paths start from `folder`, which by default is the file's own.
    """
    try:
        return spec.model_validate(settings, context={"folder": folder or path.parent, "stored": stored})
    except ValidationError as error:
        # Not chained: pydantic's own message quotes the input, where a key may have been pasted by mistake.
        raise BadInput(f"{path.name}:" + "".join(f"\n  {_sentence(spec, one)}" for one in error.errors())) from None


def bundled_studies() -> dict[str, Path]:
    """The studies that come with trimtab, by name."""
    return {path.stem: path for path in sorted(BUNDLED.glob("*.yaml"))}


def load_study(reference: str | Path) -> StudyFile:
    """Read a study from its path, or a bundled one from its name."""
    path = Path(reference).expanduser()
    if not path.is_file():
        bundled = bundled_studies()
        if str(reference) not in bundled:
            raise BadInput(f"There is no study file {reference}. The bundled studies are {', '.join(bundled)}.")
        path = bundled[str(reference)]
    path = path.parent.resolve() / path.name
    settings = read_yaml(path)
    if not isinstance(settings, dict):
        raise BadInput(f"{path.name} is not a study file: it needs the keys model, data, and a section such as steer.")
    return study_file(path, settings)


def study_file(path: Path, settings: dict[str, Any], *, stored: bool = False) -> StudyFile:
    """The study that these settings describe, as if the file at `path` held them."""
    load_plugins()
    folder = _folder_of(path, settings.get("relative_to"))
    study = validated(study_class(), settings, path, stored=stored, folder=folder)
    name = study.name or re.sub(r"[^A-Za-z0-9_]", "_", path.stem)[:64]
    return StudyFile(name, path, study, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
