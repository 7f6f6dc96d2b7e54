"""Hashes of source code, so that a cache key changes whenever the code behind it does.

A module's hash covers its own syntax tree and those of the modules that it imports, directly or not, and also inside
functions. Docstrings, comments and layout are left out, so rewording them costs no recomputation. Other libraries are
not followed.
"""

import ast
import hashlib
import inspect
import uuid
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.core.hashing import digest

_PACKAGE = "trimtab"
_WITH_STAGES = (_PACKAGE, f"{_PACKAGE}.data_contracts")
"""The packages that hold stages. In a checkout, the second lies outside the first one's folder."""


class _Source(NamedTuple):
    text: bytes
    is_package: bool


class _Parsed(NamedTuple):
    hash: str
    imports: frozenset[str]
    """Each name that may be a module. For `from a import b`, these are `a` and `a.b`."""


def _statements(node: Any) -> Iterator[Any]:
    """A node and every statement below it. Expressions hold no imports or docstrings, so they are not entered."""
    yield node
    for part in ("body", "orelse", "finalbody", "handlers", "cases"):
        for child in getattr(node, part, ()):
            yield from _statements(child)


def _is_docstring(statement: ast.AST) -> bool:
    value = statement.value if isinstance(statement, ast.Expr) else None
    return isinstance(value, ast.Constant) and isinstance(value.value, str)


@cache
def _parsed(name: str, source: _Source) -> _Parsed:
    tree, imports = ast.parse(source.text), set[str]()
    package = name if source.is_package else name.rpartition(".")[0]
    for node in _statements(tree):
        if isinstance(node, ast.Import):
            imports |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            imports |= {module, *(f"{module}.{alias.name}" for alias in node.names)}
        elif hasattr(node, "body"):
            node.body = [statement for statement in node.body if not _is_docstring(statement)]
    return _Parsed(hashlib.sha256(ast.dump(tree).encode()).hexdigest(), frozenset(imports))


def _with_imports(names: Iterable[str], source_of: Callable[[str], _Source | None]) -> dict[str, _Parsed]:
    """These modules and all that they import, as far as `source_of` knows them."""
    found: dict[str, _Parsed] = {}
    waiting = list(names)
    while waiting:
        name = waiting.pop()
        if name not in found and (source := source_of(name)):
            found[name] = _parsed(name, source)
            waiting += found[name].imports
    return found


@cache
def own_sources() -> dict[str, _Source]:
    """trimtab's modules by name. They are read once, so an upgrade cannot give running code a newer hash."""
    sources = {}
    for package in _WITH_STAGES:
        spec = find_spec(package)
        assert spec and spec.origin
        folder = Path(spec.origin).parent
        for path in folder.rglob("*.py"):
            name = ".".join([package, *path.relative_to(folder).with_suffix("").parts])
            sources[name.removesuffix(".__init__")] = _Source(path.read_bytes(), path.stem == "__init__")
    return sources


@cache
def module_hash(name: str) -> str:
    """The hash of one of trimtab's modules, with what it imports."""
    return digest({module: parsed.hash for module, parsed in _with_imports([name], own_sources().get).items()})


@cache
def package_hash(package: str) -> str:
    """The hash of every module in one of trimtab's packages, with what they import."""
    inside = [name for name in own_sources() if f"{name}.".startswith(f"{package}.")]
    return digest({module: parsed.hash for module, parsed in _with_imports(inside, own_sources().get).items()})


def _plugin_hash(function: Callable[..., Any]) -> str:
    """The hash of a user's file, with what it imports from its own package, or with none from the files beside it."""
    name, file = function.__module__, Path(inspect.getfile(function))
    if not file.is_file():  # Code that has no file, as in a notebook, is new each time that it is defined.
        return uuid.uuid4().hex
    is_package, in_package = file.stem == "__init__", (file.parent / "__init__.py").is_file()
    root = file.parents[name.count(".") + is_package] if in_package else file.parent
    follows_neighbours = not in_package and root.name != "site-packages"

    def source_of(module: str) -> _Source | None:
        if module == name:
            return _Source(file.read_bytes(), is_package)
        is_own = follows_neighbours or (in_package and module.partition(".")[0] == name.partition(".")[0])
        path = root.joinpath(*module.split("."))
        for candidate in (path.with_suffix(".py"), path / "__init__.py") if is_own else ():
            if candidate.is_file():
                return _Source(candidate.read_bytes(), candidate.stem == "__init__")
        return None

    return digest(sorted(parsed.hash for parsed in _with_imports([name], source_of).values()))


def code_hash_of(function: Callable[..., Any]) -> Callable[[], str]:
    """Read the code behind a function now, and return a function that gives its hash. Parsing waits for that call.

    A user's function can reach any part of trimtab through its public names, so its hash covers them all.
    """
    function = inspect.unwrap(function)  # A decorator's wrapper lies in the decorator's file.
    if function.__module__ in own_sources():
        return lambda: module_hash(function.__module__)
    own = _plugin_hash(function)
    return lambda: digest([own, package_hash(_PACKAGE)])
