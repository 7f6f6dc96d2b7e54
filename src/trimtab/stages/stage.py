"""Stages: the cached functions that a study is made of, and the rules of evidence that hold for all of them.

Every stage has a role, and the rules follow from the roles. A `fit` stage is refused if anything that it is given
descends from held-out rows. Only an `evaluate` stage may bring a fit and held-out rows together, and it is written to
the held-out log before it reads them, with the draw of its random controls.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Concatenate, Generic, Literal, ParamSpec, TypeVar, get_args, get_type_hints, overload

from trimtab.core.artifact import Artifact, Draw, Evaluation, Exposure, Recipe, Tested
from trimtab.core.code_hash import code_hash_of
from trimtab.core.errors import Problem
from trimtab.core.hashing import digest
from trimtab.core.result import Result
from trimtab.stages.draws import draw_of
from trimtab.stages.stage_context import StageContext

A = TypeVar("A", bound=Artifact)
R = TypeVar("R", bound=Result)
P = ParamSpec("P")

Role = Literal["prepare", "fit", "evaluate", "report"]
"""`prepare` reads, checks or computes without learning anything. `fit` learns or chooses something. `evaluate` measures
what was fitted on held-out rows. `report` presents results."""

Build = Callable[Concatenate[StageContext, Path, P], R]
Tests = Callable[..., Iterable[Tested | None]]


class HeldoutLeak(Problem):
    """A stage would have used held-out rows in a way that its role does not allow."""


def exposures_in(value: Any) -> list[Exposure]:
    """The held-out rows behind an artifact, or behind those in a list, tuple or dict."""
    if isinstance(value, Artifact):
        return list(value.exposures)
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [exposure for part in parts for exposure in exposures_in(part)]


def evaluations_in(exposures: Iterable[Exposure]) -> list[Evaluation]:
    """All that has been logged on these rows, each once."""
    return list(dict.fromkeys(evaluation for exposure in exposures for evaluation in exposure.logged))


def _merged(exposures: Iterable[Exposure]) -> list[Exposure]:
    """One exposure for each set of rows."""
    by_rows: dict[str, Exposure] = {}
    for exposure in exposures:
        earlier = by_rows.get(exposure.rows.key, exposure)
        logged = tuple(evaluations_in([earlier, exposure]))
        by_rows[exposure.rows.key] = Exposure(earlier.rows, logged, earlier.evaluated and exposure.evaluated)
    return list(by_rows.values())


class Stage(Generic[P, A]):
    """A function whose output is kept in the store. Call it with a context and its own arguments, to get an artifact.

    The key of its cache is made of its arguments and the hash of its code. So a stage cannot depend on a setting that
    its key forgets, and it is recomputed when it or a function that it calls is changed.
    """

    def __init__(
        self, build: Build[P, Any], artifact: type[A] | None, role: Role, name: str | None, cache: bool, tests: Any
    ) -> None:
        functools.update_wrapper(self, build)
        self.name, self.role = name or build.__name__, role
        self.hints = get_type_hints(build)
        result_type = self.hints.pop("return", None)
        if role not in get_args(Role):
            raise TypeError(f"The role of the stage {self.name} must be one of {', '.join(get_args(Role))}.")
        if not (isinstance(result_type, type) and issubclass(result_type, Result)):
            raise TypeError(f"The stage {self.name} must be annotated as returning a subclass of Result.")
        self.artifact: type[Any] = artifact or Artifact.holding(result_type)
        _, _, *parameters = inspect.signature(build).parameters.values()
        self.signature = inspect.Signature(parameters)
        """Its own arguments, without the context and the folder."""
        self.code_hash = code_hash_of(build)
        self._build, self._cache, self._tests = build, cache, tests

    def __call__(self, ctx: StageContext, /, *args: P.args, **kwargs: P.kwargs) -> A:
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        recipe = Recipe(self.name, self.code_hash()[:32], bound.arguments, self._cache)
        exposures = _merged([*exposures_in(bound.arguments), *ctx.exposures])
        if self.role == "fit" and exposures:
            raise HeldoutLeak(self._leak_message(bound.arguments))
        if self.role == "prepare" and _is_an_evaluation(recipe, exposures):
            raise HeldoutLeak(
                f"The stage {self.name} applies something that was fitted to held-out rows, so its role must be "
                "`evaluate`, which writes it to the held-out log."
            )
        if self.role == "evaluate":
            exposures = self._logged(ctx, recipe, exposures)

        def build(folder: Path) -> Result:
            with ctx.exposed_to(exposures):
                return self._build(ctx, folder, *args, **kwargs)

        about = {"role": self.role, "leaves_out_heldout_rows": self.artifact.leaves_out_heldout_rows}
        artifact = ctx.made(self.artifact, recipe, build, about)
        # An artifact that holds rows stands for them itself, and what it was cut from no longer matters.
        if not (artifact.holds_heldout_rows or artifact.leaves_out_heldout_rows):
            artifact.exposures = tuple(exposures)
        return artifact

    def _leak_message(self, arguments: Mapping[str, Any]) -> str:
        exposed = [f"`{name}`" for name, value in arguments.items() if exposures_in(value)]
        return (
            f"The stage {self.name} fits or chooses, so it may not see held-out rows, and "
            f"{' and '.join(exposed) or 'one of its arguments'} descends from them. "
            "Give it the train or the select split, or what was made from those."
        )

    def _tested(self, recipe: Recipe, exposures: Sequence[Exposure]) -> list[Tested]:
        """What this call puts to the test: by default, each of its inputs that was fitted."""
        if self._tests:
            wanted = inspect.signature(self._tests).parameters
            return list(filter(None, self._tests(**{name: recipe.arguments[name] for name in wanted})))
        fitted = [one for one in recipe.inputs.values() if _was_fitted(one)]
        if fitted:
            return list(filter(None, (one.as_tested() for one in fitted)))
        if all(exposure.evaluated for exposure in exposures if isinstance(exposure.rows, LoggedRows)):
            return []  # It only goes on from an earlier evaluation, which is in the log.
        settings = {name: value for name, value in recipe.arguments.items() if not isinstance(value, Artifact)}
        return [Tested(self.name.replace("_", " "), digest([self.name, settings]))]

    def _logged(self, ctx: StageContext, recipe: Recipe, exposures: Sequence[Exposure]) -> list[Exposure]:
        """Write to the held-out log before the rows are read, so that an evaluation which crashes still counts."""
        all_tested = [ctx.as_logged(tested) for tested in self._tested(recipe, exposures)]
        draw = draw_of(recipe, filter(_was_fitted, recipe.inputs.values()))
        evaluations = [one for tested in all_tested for one in _first_evaluations(tested, draw, exposures)]
        identities = {tested.identity for tested in all_tested}
        for earlier in evaluations_in(exposures):
            goes_on_from_it = not identities or earlier.tested.identity in identities
            if goes_on_from_it and not draw.items() <= earlier.draw.items():
                evaluations.append(replace(earlier, draw={**earlier.draw, **draw}))
        ctx.evaluations += evaluations
        if ctx.may_build:
            for evaluation in evaluations:
                ctx.heldout_log.record(ctx.study, evaluation)
        return [replace(one, logged=(*one.logged, *evaluations), evaluated=True) for one in exposures]


class LoggedRows(Artifact):
    """Held-out rows whose every use is written to the held-out log."""

    holds_heldout_rows = True

    @property
    def subjects(self) -> set[str]:
        """The prompts or statements that the log knows the rows by."""
        raise NotImplementedError


def _first_evaluations(tested: Tested, draw: Draw, exposures: Sequence[Exposure]) -> list[Evaluation]:
    """An evaluation on the texts that `tested` names, or else on each split on which it has yet to be logged."""
    if tested.texts is not None:
        return [Evaluation(tested, tested.texts, draw)]
    new_to = [one.rows for one in exposures if all(old.tested.identity != tested.identity for old in one.logged)]
    return [Evaluation(tested, rows.subjects, draw) for rows in new_to if isinstance(rows, LoggedRows)]


def _is_an_evaluation(recipe: Recipe, exposures: Sequence[Exposure]) -> bool:
    """Whether a call brings a fit together with held-out rows that no `evaluate` stage has logged yet."""
    opens_rows = any(isinstance(one.rows, LoggedRows) and not one.evaluated for one in exposures)
    return opens_rows and any(one.record.get("role") == "fit" for one in recipe.inputs.values())


def _was_fitted(artifact: Artifact) -> bool:
    """Records of the first releases have no role. Those reach a stage only as what a night or a replay holds frozen."""
    return artifact.record.get("role", "fit") == "fit"


@overload
def stage(
    artifact: type[A], /, *, role: Role, name: str | None = None, cache: bool = False, tests: Tests | None = None
) -> Callable[[Build[P, Any]], Stage[P, A]]: ...
@overload
def stage(
    *, role: Role, name: str | None = None, cache: bool = False, tests: Tests | None = None
) -> Callable[[Build[P, R]], Stage[P, Artifact[R]]]: ...
def stage(
    artifact: Any = None, /, *, role: Role, name: str | None = None, cache: bool = False, tests: Tests | None = None
) -> Any:
    """Make a stage of `build(ctx, folder, ...)`, which may write files to the folder and returns a Result.

    `artifact` is a subclass of Artifact, for a stage whose files need methods to read them.
    `name` is the stage's folder in the store, by default the function's name.
    `cache` says that the output is no evidence, so `trimtab gc` may free it.
    `tests` is for an `evaluate` stage whose fitted inputs do not say what it puts to the test. It takes any of the
    stage's arguments by name, and returns a list of Tested.
    """
    return lambda build: Stage(build, artifact, role, name, cache, tests)
