"""The base of everything that a study file can say."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, model_validator

T = TypeVar("T")


class Spec(BaseModel):
    """Frozen settings that reject unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    shorthand: ClassVar[str | None] = None
    """The key that a bare string stands for, as in `model: gpt2`."""

    def __hash__(self) -> int:
        """pydantic's own fails on a field that is a mapping."""
        return hash(self.model_dump_json())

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

PlainUrl = Annotated[str, AfterValidator(_holds_no_secret)]

StudyPath = Annotated[Path, AfterValidator(_beside_study)]
"""A path that a study file gives relative to itself."""

FolderOrHubId = Annotated[str, AfterValidator(_folder_or_hub_id)]


class Registry(Mapping[str, T]):
    """The methods of one kind, by the name that a study file uses."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._methods: dict[str, T] = {}

    def register(self, name: str) -> Callable[[T], T]:
        def add(method: T) -> T:
            self._methods[name] = method
            return method

        return add

    def known(self, name: str) -> str:
        """A validator for the key that names a method."""
        if name not in self:
            raise ValueError(f"there is no {self._kind} called {name!r}; choose from {', '.join(self)}")
        return name

    def __getitem__(self, name: str) -> T:
        return self._methods[name]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._methods))

    def __len__(self) -> int:
        return len(self._methods)
