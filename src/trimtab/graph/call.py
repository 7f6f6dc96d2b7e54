"""Calls that are declared when a study's graph is built, and made when the study runs."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, TypeVar, get_args, get_origin, get_type_hints

from trimtab.core.artifact import Artifact
from trimtab.stages.stage import Stage
from trimtab.stages.stage_context import StageContext

T_co = TypeVar("T_co", covariant=True)
T = TypeVar("T")


class Node(Generic[T_co]):
    """Stands for a value that exists only once the study runs. Assets and calls are nodes."""

    @property
    def gives(self) -> Any:
        """The type of the value, as far as it is declared."""
        return Any


def nodes_in(value: Any) -> Iterator[Node]:
    """The nodes in an argument, which may be a node itself, or a list, tuple or dict that holds some."""
    if isinstance(value, Node):
        yield value
    elif type(value) in (dict, list, tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from nodes_in(part)


@cache
def _hints_of(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return get_type_hints(function.__init__ if isinstance(function, type) else function)  # type: ignore[misc]
    except NameError:  # It names a class that is imported only for type checkers.
        return {}


@dataclass(frozen=True, eq=False)
class Call(Node[T_co]):
    """A function or a stage, with its arguments. The runner puts each node's value in its place, and calls it once."""

    function: Callable[..., Any]
    arguments: Mapping[str, Any]
    context_parameter: str | None
    """The name under which a plain function takes the stage context, if it does."""

    @property
    def stage(self) -> Stage | None:
        return self.function if isinstance(self.function, Stage) else None

    @property
    def hints(self) -> dict[str, Any]:
        return self.stage.hints if self.stage else _hints_of(self.function)

    @property
    def gives(self) -> Any:
        return self.stage.artifact if self.stage else self.hints.get("return", Any)

    def is_optional(self, parameter: str) -> bool:
        """Whether the function accepts None there, and so can do without an asset that is not to be had."""
        return type(None) in get_args(self.hints.get(parameter))

    def make(self, ctx: StageContext, values: Mapping[str, Any]) -> T_co:
        if self.stage:
            return self.stage(ctx, **values)
        context = {self.context_parameter: ctx} if self.context_parameter else {}
        return self.function(**context, **values)


def artifact_class(annotation: Any) -> type[Artifact] | None:
    """The artifact class that an annotation such as `TrainSplit` or `Artifact[SomeResult]` stands for, if any."""
    if get_origin(annotation) is Artifact:
        (result_type,) = get_args(annotation)
        return Artifact.holding(result_type) if isinstance(result_type, type) else Artifact
    return annotation if isinstance(annotation, type) and issubclass(annotation, Artifact) else None


def _suits(given: type[Artifact], annotation: Any) -> bool:
    if get_origin(annotation) is Artifact:
        return issubclass(given.result_type(), get_args(annotation)[0])
    if wanted := artifact_class(annotation):
        return issubclass(given, wanted)
    alternatives = [one for one in get_args(annotation) if artifact_class(one)]
    return not alternatives or any(_suits(given, one) for one in alternatives)


def call(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Call[T]:
    """Declare a call of a stage or of any function. Wherever an argument is an asset or a call, its value is passed.

    Leave the context out: a stage gets it, and so does a function that has a parameter annotated as StageContext.
    A wrong argument's name, or an asset of the wrong type, is a TypeError here, before anything runs.
    """
    name = getattr(function, "__name__", repr(function))
    context_parameter = None
    if isinstance(function, Stage):
        signature = function.signature
    else:
        context_parameter = next((key for key, hint in _hints_of(function).items() if hint is StageContext), None)
        parameters = inspect.signature(function).parameters
        signature = inspect.Signature([one for key, one in parameters.items() if key != context_parameter])
    try:
        declared: Call[T] = Call(function, signature.bind(*args, **kwargs).arguments, context_parameter)
    except TypeError as error:
        raise TypeError(f"The call of {name} is wrong: {error}.") from None
    for parameter, value in declared.arguments.items():
        given = artifact_class(value.gives) if isinstance(value, Node) else None
        if given and not _suits(given, declared.hints.get(parameter)):
            raise TypeError(f"The argument `{parameter}` of {name} cannot be a {given.__name__}.")
    return declared
