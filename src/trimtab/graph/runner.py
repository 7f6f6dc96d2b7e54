"""The runner, which gives each asset of a study the artifacts of those before it.

Nothing is handed from one Dagster step to the next. An asset's inputs are looked up in the store by what the study and
its files say *now*, and their contracts are verified. So a run of a few assets can never mix old and new data, or build
on data that failed a check in some earlier run.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar, overload

from trimtab.core.artifact import Artifact, Exposure
from trimtab.core.errors import BadInput
from trimtab.data_contracts.validation import Validation, broken
from trimtab.graph.asset import PART, Asset, Contract, assets_behind, with_upstream
from trimtab.graph.call import Call, Node
from trimtab.graph.study_graph import StudyGraph
from trimtab.stages.stage import evaluations_in, exposures_in
from trimtab.stages.stage_context import NotBuilt, StageContext
from trimtab.stats.rules import RULES

A = TypeVar("A", bound=Artifact)
T = TypeVar("T")

THE_RUN: Node[Any] = Node()
"""As an argument of a call, this stands for the Run itself."""


class Unavailable(Exception):
    """An asset that this run does without was asked for."""


class _Value(NamedTuple):
    value: Any
    exposures: list[Exposure]
    """The held-out rows that it descends from. Plain values that were computed from such rows descend from them too."""
    artifacts: list[Artifact]
    """What the stages that were called for it gave."""


class Run:
    """One study, as it stands during one run."""

    def __init__(
        self,
        graph: StudyGraph,
        ctx: StageContext,
        *,
        frozen: Mapping[str, Artifact] | None = None,
        without: Collection[Asset] = (),
    ) -> None:
        """`frozen` artifacts are taken as given, by the name of their asset. The run does `without` some assets."""
        self.graph, self.ctx = graph, ctx
        self.frozen = {graph.assets[name]: artifact for name, artifact in (frozen or {}).items()}
        self._without = set(without)
        self._values: dict[Node, _Value] = {THE_RUN: _Value(self, [], [])}
        self._values |= {asset: _Value(one, list(one.exposures), []) for asset, one in self.frozen.items()}
        self._unverified: set[Asset] = set()
        self._builds_inputs = False
        self._was_checked = False

    def _asset(self, asset: Asset | str) -> Asset:
        return self.graph.assets[asset] if isinstance(asset, str) else asset

    def _resolved(self, argument: Any) -> _Value:
        """An argument with each node's value in its place."""
        if isinstance(argument, Asset):
            self.verified(argument)
        elif isinstance(argument, Call) and argument not in self._values:
            self._values[argument] = self._called(argument)
        if isinstance(argument, Node):
            return self._values[argument]
        if type(argument) not in (dict, list, tuple):
            return _Value(argument, [], [])
        parts = [self._resolved(part) for part in (argument.values() if isinstance(argument, dict) else argument)]
        values = [part.value for part in parts]
        return _Value(
            dict(zip(argument, values, strict=True)) if isinstance(argument, dict) else type(argument)(values),
            [exposure for part in parts for exposure in part.exposures],
            [artifact for part in parts for artifact in part.artifacts],
        )

    def _called(self, call: Call) -> _Value:
        arguments: dict[str, _Value] = {}
        for name, argument in call.arguments.items():
            try:
                arguments[name] = self._resolved(argument)
            except Unavailable:
                if not call.is_optional(name):
                    raise
                arguments[name] = _Value(None, [], [])
        exposures = [exposure for argument in arguments.values() for exposure in argument.exposures]
        earlier = [artifact for argument in arguments.values() for artifact in argument.artifacts]
        with self.ctx.exposed_to(exposures), self.ctx.tracing() as given:
            value = call.make(self.ctx, {name: argument.value for name, argument in arguments.items()})
        own_exposures = exposures_in(value) if isinstance(value, Artifact) else exposures
        return _Value(value, own_exposures, [*earlier, *given.values()])

    def _made(self, asset: Asset[A], *, build: bool) -> A:
        if asset in self._without:
            raise Unavailable(asset.name)
        if asset not in self._values:
            # In a cluster, only a GPU worker can say which device and precision the model gets.
            is_made_anywhere = asset.source and not (asset.gpu and self.ctx.in_cluster)
            is_cheap_input = self._builds_inputs and not asset.gpu
            try:
                with self.ctx.building(build or is_made_anywhere or is_cheap_input):
                    self._values[asset] = self._called(asset.make)._replace(artifacts=[])
            except NotBuilt:
                raise BadInput(
                    f"The asset {asset.name} of {self.ctx.study} is missing or out of date. "
                    "Materialize it first, or the whole study."
                ) from None
        return self._values[asset].value

    @contextmanager
    def _before_verifying(self, asset: Asset) -> Iterator[None]:
        """Let an asset's own contracts and metadata have its artifact, though it is not yet known to be sound."""
        is_outermost = asset not in self._unverified
        self._unverified.add(asset)
        try:
            yield
        finally:
            if is_outermost:
                self._unverified.remove(asset)

    def value(self, argument: Any) -> Any:
        """The value of a call, or of any argument. The assets that it takes must have been built."""
        with self.ctx.building(True):
            return self._resolved(argument).value

    def validate(self, asset: Asset, contract: Contract) -> Validation:
        with self._before_verifying(asset):
            return self.value(contract.check)

    def failures(self, asset: Asset) -> list[str]:
        """The failures of the first of an asset's contracts that has any."""
        for contract in [] if asset in self.frozen or asset in self._unverified else asset.contracts:
            try:
                if failures := self.validate(asset, contract).failures:
                    return failures
            except Unavailable:
                continue
        return []

    @overload
    def verified(self, asset: Asset[A]) -> A: ...
    @overload
    def verified(self, asset: str) -> Any: ...
    def verified(self, asset: Asset | str) -> Any:
        """The artifact of an asset that has been built, if it meets its contracts."""
        asset = self._asset(asset)
        artifact = self._made(asset, build=False)
        if failures := self.failures(asset):
            raise BadInput(broken(asset.name, failures))
        return artifact

    def available(self, asset: Asset[A] | None) -> A | None:
        """As `verified`, but None for an asset that the study lacks or that this run does without."""
        try:
            return self.verified(asset) if asset else None
        except Unavailable:
            return None

    def upstream(self, *assets: Asset | str) -> list[Asset]:
        """These assets, each after all that this run makes it from."""
        return with_upstream(map(self._asset, assets), stop_at=self.frozen.__contains__)

    def _meet(self, precondition: Call) -> _Value:
        """Apply a precondition. It may need a split that has not had its turn yet, so such inputs are built for it."""
        before, self._builds_inputs = self._builds_inputs, True
        try:
            with self.ctx.building(True):
                return self._resolved(precondition)
        finally:
            self._builds_inputs = before

    def early_value(self, asked: Call[T]) -> T:
        """The value of a call before the study has run. The inputs that need no weights are built for it."""
        return self._meet(asked).value

    def consulted(self) -> list[Artifact]:
        """The artifacts that the study's preconditions rest on. A report names them, so that audits cover them."""
        met = [self._meet(rule) for asset in self.graph.assets.values() for rule in asset.preconditions]
        found = {artifact.reference.place: artifact for value in met for artifact in value.artifacts}
        return [found[place] for place in sorted(found)]

    def check_without_weights(self, excused: tuple[type[Exception], ...] = ()) -> list[Exception]:
        """Raise BadInput for whatever any asset of the study would refuse that can be known without weights.

        A precondition that raises one of the `excused` errors is passed over, and those errors are returned.
        """
        heavy = {asset for asset in self.graph.assets.values() if asset.loads_weights}
        checker = Run(self.graph, self.ctx, without=heavy | self._without)

        def is_light(node: Node) -> bool:
            return node is not THE_RUN and heavy.isdisjoint(with_upstream(assets_behind(node)))

        checker._values |= {node: value for node, value in self._values.items() if is_light(node)}
        passed_over = checker._apply_every_rule(excused)
        self._values |= {node: value for node, value in checker._values.items() if is_light(node)}
        return passed_over

    def _apply_every_rule(self, excused: tuple[type[Exception], ...]) -> list[Exception]:
        assets = self.graph.assets.values()
        sources = [asset for asset in assets if asset.source]
        # The files are read before the model, so that their errors need not wait for its libraries to load.
        for source in sorted(sources, key=lambda asset: asset.gpu):
            try:
                self._made(source, build=True)
            except Unavailable:
                continue
        for source in sources:
            self.available(source)
        passed_over = []
        for precondition in (rule for asset in assets for rule in asset.preconditions):
            try:
                self._meet(precondition)
            except Unavailable:
                continue
            except excused as error:
                passed_over.append(error)
        return passed_over

    def _before_work_on(self, asset: Asset) -> None:
        if asset in self.frozen:
            return
        # A night or a replay makes only some of the assets, and is not held to the rules of the others.
        if asset.loads_weights and not (self.frozen or self._was_checked):
            self.check_without_weights()
            self._was_checked = True
        for precondition in asset.preconditions:
            self._meet(precondition)

    def build(self, asset: Asset | str) -> Any:
        """Make one asset, or find it in the cache. Those that it is made from must have been built."""
        asset = self._asset(asset)
        if asset.source:  # Its preconditions are about what it has read.
            self._made(asset, build=True)
        self._before_work_on(asset)
        artifact = self._made(asset, build=True)
        # A night or a replay is no try, so its verdict is not one of a try's.
        if not self.frozen and any(asset is section.verdict for section in self.graph.sections.values()):
            self._log_verdict(asset)
        return artifact

    def _log_verdict(self, verdict: Asset) -> None:
        """Log a section's verdict for the tries that led to it. A section that it builds on keeps its own."""
        others = {section.verdict for section in self.graph.sections.values()} - {verdict}
        built_on = [self._resolved(asset) for asset in self.upstream(verdict) if asset in others]
        of_others = evaluations_in(exposure for value in built_on for exposure in value.exposures)
        own = self._values[verdict]
        for evaluation in evaluations_in(own.exposures):
            if evaluation not in of_others:
                self.ctx.heldout_log.record_verdict(evaluation, own.value.result.outcome, RULES)

    def build_all(self, *assets: Asset | str) -> dict[str, Any]:
        """Build these assets and all that they are made from, and give each artifact by its asset's name."""
        return {asset.name: self.build(asset) for asset in self.upstream(*assets)}

    def do_part(self, asset: Asset, part: slice) -> None:
        """Do one worker's part of the work for an asset."""
        self._before_work_on(asset)
        self._values[PART] = _Value(part, [], [])
        with self.ctx.building(True):
            for work in asset.shards:
                self._called(work)

    def metadata(self, asset: Asset) -> dict[str, Any]:
        """What is shown of an asset that has just been built."""
        shown = dict(asset.show(self._made(asset, build=False))) if asset.show else {}
        with self._before_verifying(asset):
            for more in asset.more_metadata:
                shown |= self.value(more)
        return shown
