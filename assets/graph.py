"""A study's graph of steps, and how one step gets the artifacts of those before it.

Nothing is handed from step to step. A step's inputs are looked up in the store by what the study and its files say
*now*, and their contracts are verified. So a run of a few assets can never mix old and new data, or build on data that
failed a check in some earlier run.

Whatever can be refused without a model's weights is a source's own error, a contract or a precondition.
`Run.check_without_weights` applies them all. It is what `trimtab check` does, and a run does it before its first step
that loads weights.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, TypeVar, get_args

from trimtab.core.artifact import Artifact, Reference
from trimtab.core.errors import BadInput
from trimtab.core.store import Store
from trimtab.data_contracts.validation import Validation
from trimtab.resources.run_resources import RunResources
from trimtab.stages.sets import HeldoutSplit, subjects
from trimtab.stages.stage_context import NotBuilt, StageContext
from trimtab.study.loading import StudyFile
from trimtab.study.schema import Study
from trimtab.study.sources import data_names
from trimtab.study.thinking import with_replies_that_fit

F = TypeVar("F", bound=Callable[..., Any])


def parameters(function: Callable[..., Any]) -> list[str]:
    """After the run itself, a function's parameters name the assets that it takes."""
    return list(inspect.signature(function).parameters)[1:]


def _required(function: Callable[..., Any]) -> set[str]:
    """The assets that a function cannot do without, which are those not annotated as `X | None`."""
    declared = inspect.signature(function).parameters
    return {name for name in parameters(function) if type(None) not in get_args(declared[name].annotation)}


@dataclass(frozen=True)
class Step:
    name: str
    make: Callable[..., Artifact]
    wanted: Callable[[Study], bool]
    source: bool
    """It only reads the user's files, so it is brought up to date whenever it is needed."""
    gpu: bool
    """It may load a model's weights."""
    frozen: bool
    """Nights and replays take it as it was accepted, and never make it anew."""
    show: Callable[[Any], dict[str, Any]]
    """The metadata that comes from the artifact alone."""
    contracts: list[Callable[..., Validation]] = field(default_factory=list)
    preconditions: list[Callable[..., None]] = field(default_factory=list)
    publishers: list[Callable[..., dict[str, Any]]] = field(default_factory=list)
    shards: list[Callable[..., Any]] = field(default_factory=list)

    @property
    def loads_weights(self) -> bool:
        return self.gpu and not self.source

    def variant(self, **changes: Any) -> Callable[[Callable[..., Artifact]], "Step"]:
        """Add another way to make this asset, for other studies. It has the same checks and publishers."""

        def add(make: Callable[..., Artifact]) -> Step:
            STEPS.append(replace(self, make=make, shards=[], **changes))
            return STEPS[-1]

        return add

    def contract(self, check: F) -> F:
        """Add a blocking check."""
        self.contracts.append(check)
        return check

    def precondition(self, require: F) -> F:
        """Add a rule that raises BadInput where this step could not succeed. It must need no weights.

        It takes the model, the sources and the splits by name, as a step does. It is applied before this step is built,
        so a night does not apply the rules of a step that it takes frozen.
        """
        self.preconditions.append(require)
        return require

    def shard(self, work: F) -> F:
        """Add work that a cluster divides among its workers first. It takes the inputs, then `part`, a slice.

        Its results reach the step through the cache, so the step is the same with or without a cluster.
        """
        self.shards.append(work)
        return work

    def publish(self, publisher: F) -> F:
        """Add what happens on each materialization, cached or not. It returns more metadata."""
        self.publishers.append(publisher)
        return publisher


STEPS: list[Step] = []


def step(
    *,
    source: bool = False,
    gpu: bool = False,
    frozen: bool = False,
    show: Callable[[Any], dict[str, Any]] = lambda _: {},
    wanted: Callable[[Study], bool] = lambda _: True,
) -> Callable[[Callable[..., Artifact]], Step]:
    def add(make: Callable[..., Artifact]) -> Step:
        STEPS.append(Step(make.__name__, make, wanted, source, gpu, frozen, show))
        return STEPS[-1]

    return add


def steered(study: Study) -> bool:
    return study.steer is not None


def fitted(study: Study) -> bool:
    """It steers with a direction that is fitted to its own data."""
    return steered(study) and study.has_contrast and not study.features


def steps_of(study: Study) -> dict[str, Step]:
    return {one.name: one for one in STEPS if one.wanted(study)}


def needing_weights(study: Study) -> set[str]:
    return {name for name, one in steps_of(study).items() if one.loads_weights}


def _with_dependents(steps: Mapping[str, Step], names: Collection[str]) -> set[str]:
    """These assets and all that are made from them. A source stays if it can be read without them."""
    found = set(names)
    while True:
        dependents = {
            name
            for name, one in steps.items()
            if found.intersection(_required(one.make) if one.source else parameters(one.make))
        }
        if dependents <= found:
            return found
        found |= dependents


def assets_of(store: Store, report: Artifact) -> dict[str, Any]:
    """The artifacts that a report was made from, by asset."""
    kinds = {one.name: inspect.signature(one.make).return_annotation for one in STEPS}
    held = {name: report.record["inputs"].get(f"assets.{name}") for name in kinds}
    return {name: store.open(kinds[name], Reference(**found)) for name, found in held.items() if found}


def frozen_of(assets: Mapping[str, Artifact]) -> dict[str, Artifact]:
    return {one.name: assets[one.name] for one in STEPS if one.frozen and one.name in assets}


class Run:
    """One study, as it stands during one run."""

    def __init__(
        self,
        file: StudyFile,
        resources: RunResources,
        without: Collection[str] = (),
        frozen: Mapping[str, Artifact] | None = None,
    ) -> None:
        """`without` leaves some assets out, with all that needs them. `frozen` ones are taken as given."""
        without = _with_dependents(steps_of(file.study), without)
        self.frozen = frozen or {}
        self.data_names = data_names(file)  # Before the files are read, so that a change meanwhile is noticed.
        self.file, self.resources = file, resources
        self.study = file.study if "model" in without else with_replies_that_fit(file)
        self.ctx: StageContext = resources.ctx
        self.steps = {
            name: replace(one, contracts=[c for c in one.contracts if not set(parameters(c)).intersection(without)])
            for name, one in steps_of(file.study).items()
            if name not in without
        }
        self.roles: dict[str, dict[str, str]] = {}
        """By key in the study, the column that each role was read from."""
        self._artifacts: dict[str, Artifact] = dict(self.frozen)
        self._validations: dict[Callable[..., Validation], Validation] = {}
        self._met: dict[Callable[..., None], list[Artifact]] = {}
        self._checked = False

    def _inputs(self, name: str) -> list[Any]:
        return [self.verified(upstream) for upstream in parameters(self.steps[name].make)]

    def inputs(self, name: str) -> list[Any]:
        """What a step is made from, for work on it that does not go through `build`."""
        self._before_work_on(name)
        return self._inputs(name)

    def _made(self, name: str, *, build: bool) -> Artifact:
        if name not in self._artifacts:
            one, inputs = self.steps[name], self._inputs(name)
            # In a cluster, only a GPU worker can say which device and precision the model gets.
            anywhere = one.source and not (one.gpu and self.resources.home.settings.celery)
            try:
                with self.ctx.building(build or anywhere):
                    self._artifacts[name] = one.make(self, *inputs)
            except NotBuilt:
                raise BadInput(
                    f"The asset {name} of {self.file.name} is missing or out of date. "
                    "Materialize it first, or the whole study."
                ) from None
        return self._artifacts[name]

    def _call(self, function: Callable[..., Any], own: str) -> Any:
        """Call a contract or publisher, which may take its own asset before that has been verified."""
        arguments = [
            self._made(name, build=False) if name == own else self.verified(name) for name in parameters(function)
        ]
        with self.ctx.building(True):
            return function(self, *arguments)

    def upstream(self, name: str) -> list[str]:
        """An asset, last, after all that it is made from."""
        inputs = [] if name in self.frozen else parameters(self.steps[name].make)
        before = [self.upstream(other) for other in inputs if other in self.steps]
        return list(dict.fromkeys([*chain(*before), name]))

    def _meet(self, precondition: Callable[..., None]) -> None:
        if precondition in self._met:
            return
        names = parameters(precondition)
        for name in names:
            if name in self.steps and not self.steps[name].gpu:  # A split may not have had its turn yet.
                self._made(name, build=True)
        arguments = [self.verified(name) for name in names]
        with self.ctx.building(True), self.ctx.tracing() as consulted:
            precondition(self, *arguments)
        self._met[precondition] = list(consulted.values())

    def consulted(self) -> list[Artifact]:
        """The artifacts that the study's preconditions rest on. A report names them, so that audits cover them."""
        for one in self.steps.values():
            for precondition in one.preconditions:
                self._meet(precondition)
        found = {artifact.reference.place: artifact for artifact in chain.from_iterable(self._met.values())}
        return [found[place] for place in sorted(found)]

    def check_without_weights(self, excused: tuple[type[Exception], ...] = ()) -> list[Exception]:
        """Raise BadInput for whatever any step of the study would refuse that can be known without weights.

        A precondition that raises one of the `excused` errors is passed over, and those errors are returned.
        """
        steps = steps_of(self.study)
        later = _with_dependents(steps, needing_weights(self.study))
        if any(self.steps[name].source for name in later & self.steps.keys()):
            # The model writes this study's contrast set, so the rest is checked as a study that has none.
            return Run(self.file, self.resources, without=later).check_without_weights(excused)
        sources = [name for name, one in self.steps.items() if one.source]
        # The files are read before the model, so that their errors need not wait for its libraries to load.
        for name in sorted(sources, key=lambda name: self.steps[name].gpu):
            self._made(name, build=True)
        for name in sources:
            self.verified(name)
        passed_over = []
        for precondition in chain.from_iterable(one.preconditions for one in steps.values()):
            if _required(precondition) <= self.steps.keys():
                try:
                    self._meet(precondition)
                except excused as error:
                    passed_over.append(error)
        return passed_over

    def _before_work_on(self, name: str) -> None:
        if name in self.frozen:
            return
        # A night or a replay takes only some of the steps, and is not held to the rules of the others.
        if self.steps[name].loads_weights and not (self.frozen or self._checked):
            self.check_without_weights()
            self._checked = True
        for precondition in self.steps[name].preconditions:
            self._meet(precondition)

    def build(self, name: str) -> Artifact:
        if self.steps[name].source:  # Its preconditions are about what it has read.
            self._made(name, build=True)
        self._before_work_on(name)
        return self._made(name, build=True)

    def build_all(self, *names: str) -> dict[str, Any]:
        """These assets and all that they are made from."""
        return {name: self.build(name) for last in names for name in self.upstream(last)}

    def metadata(self, name: str) -> dict[str, Any]:
        shown = self.steps[name].show(self._made(name, build=False))
        for publisher in self.steps[name].publishers:
            shown |= self._call(publisher, name)
        return shown

    def log_look(self, choice: Artifact, layer: int, heldout: HeldoutSplit) -> None:
        """Before the held-out rows are opened, so that a look that crashes still counts."""
        if self.ctx.may_build:
            self.resources.home.heldout_log.record(self.file.name, choice.identity, layer, None, subjects(heldout.rows))

    def validate(self, name: str, contract: Callable[..., Validation]) -> Validation:
        if contract not in self._validations:
            self._validations[contract] = self._call(contract, name)
        return self._validations[contract]

    def validations(self) -> dict[str, Artifact]:
        checks = [(name, check) for name, one in self.steps.items() for check in one.contracts]
        return {f"{name}.{check.__name__}": self.validate(name, check) for name, check in checks}

    def verified(self, name: str) -> Any:
        """An asset's artifact, if it meets its contracts. None if this study does not have that asset."""
        if name not in self.steps:
            return None
        for contract in [] if name in self.frozen else self.steps[name].contracts:
            if failures := self.validate(name, contract).failures:
                raise BadInput(broken(name, failures))
        return self._made(name, build=False)


def broken(name: str, failures: list[str]) -> str:
    return f"{name} breaks its contract:" + "".join(f"\n  {failure}" for failure in failures)
