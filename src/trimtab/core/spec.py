"""The base of everything that a study file can say."""

import hashlib
import inspect
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

from trimtab.core.errors import BadInput

T = TypeVar("T")
S = TypeVar("S", bound="Spec")


class Spec(BaseModel):
    """Frozen settings that reject unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    shorthand: ClassVar[str | None] = None
    """The key that a bare string stands for, as in `model: gpt2`."""

    def __hash__(self) -> int:
        """pydantic's own fails on a field that is a mapping."""
        return hash(self.model_dump_json())

    def part(self, base: type[S]) -> S:
        """Only the keys of a base class, so that a stage's key holds nothing that it does not use."""
        return base.model_validate({name: getattr(self, name) for name in base.model_fields})

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {cls.shorthand: value} if cls.shorthand and isinstance(value, str) else value


def _beside_study(path: Path, info: ValidationInfo) -> Path:
    return (info.context or {}).get("folder", Path.cwd()) / path.expanduser()


def _folder_or_hub_id(name: str, info: ValidationInfo) -> str:
    folder = _beside_study(Path(name), info)
    return str(folder.resolve()) if folder.is_dir() else name


def _holds_no_secret(url: str) -> str:
    if not re.fullmatch(r"https?://[^\s@?#]+", url):
        raise ValueError("give a plain http(s) URL such as http://127.0.0.1:8000/v1, with no key or password in it")
    return url.rstrip("/")


Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_]{1,64}$")]

Layers = Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(min_length=1, max_length=1024)]
Words = Annotated[str, Field(pattern=r"\S")]

PlainUrl = Annotated[str, AfterValidator(_holds_no_secret)]

StudyPath = Annotated[Path, AfterValidator(_beside_study)]
"""A path that a study file gives relative to itself."""

FolderOrHubId = Annotated[str, AfterValidator(_folder_or_hub_id)]
OneOrMany = Annotated[
    tuple[T, ...],
    Field(min_length=1, json_schema_extra={"one_or_many": True}),
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
]


def _is_foreign(method: Any) -> bool:
    return getattr(method, "__module__", "trimtab").partition(".")[0] != "trimtab"


def _code_of(method: Any) -> str:
    """Of its whole file. Code that has none, as in a notebook, is new each time that it is registered."""
    try:
        return hashlib.sha256(Path(inspect.getfile(inspect.unwrap(method))).read_bytes()).hexdigest()
    except (OSError, TypeError):
        return uuid.uuid4().hex


def holding(blank: str) -> Callable[[str], str]:
    """A validator for a template."""

    def check(template: str) -> str:
        if blank not in template:
            raise ValueError(f"it must hold {blank}")
        return template

    return check


class Registry(Mapping[str, T]):
    """The methods of one kind, by the name that a study file uses."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._methods: dict[str, T] = {}
        self._code: dict[str, str] = {}

    def register(self, name: str) -> Callable[[T], T]:
        def add(method: T) -> T:
            if name in self and name not in self._code and _is_foreign(method):
                raise BadInput(f"trimtab has its own {self._kind} called {name!r}. Choose another name.")
            self._methods[name] = method
            self._code |= {name: _code_of(method)} if _is_foreign(method) else {}
            return method

        return add

    def code(self, name: str) -> dict[str, str]:
        """For a key in the cache: the hash of a user's own method, which has no version to raise when it changes."""
        return {"code": self._code[name]} if name in self._code else {}

    def known(self, name: str) -> str:
        if name not in self:
            raise ValueError(f"there is no {self._kind} called {name[:64]!r}; choose from {', '.join(self)}")
        return name

    def __getitem__(self, name: str) -> T:
        return self._methods[name]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._methods))

    def __len__(self) -> int:
        return len(self._methods)


@dataclass(frozen=True, eq=False)
class named:
    """Annotates a key whose value names a method of a registry."""

    registry: Registry[Any]

    def __get_pydantic_core_schema__(self, kind: Any, handler: Any) -> Any:
        return AfterValidator(self.registry.known).__get_pydantic_core_schema__(kind, handler)

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        return handler(schema) | {"enum": list(self.registry)}
