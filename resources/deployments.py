"""Find what a server is to serve, and refuse what has not been tested or is not supported."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

from trimtab.backends.exact.decoding.rows import TokenReader
from trimtab.backends.exact.engine import Engine
from trimtab.core.edit import Edit
from trimtab.core.errors import BadInput
from trimtab.core.location import home_folder
from trimtab.kinds.monitor.scanning import Scanner
from trimtab.report.writing import Report
from trimtab.resources.edits import EditedModel, edited_model
from trimtab.resources.home import Home
from trimtab.resources.monitors import edit_tested_under, is_exported, monitor_of, scanner_of, scanner_of_file
from trimtab.resources.registry import APPROVED, parts_of
from trimtab.resources.results import refuse_an_adapter, report_of, retests_of
from trimtab.serve.deployment import Deployment, ServedMonitor
from trimtab.stages.model import Model
from trimtab.stages.stage_context import StageContext
from trimtab.stats.rules import with_its_rules
from trimtab.stats.verdict import Outcome


def _is_the_same(model: Model, edit: Edit, served: EditedModel) -> bool:
    same_model = model.fingerprint == served.model.fingerprint and model.behaviour == served.model.behaviour
    return same_model and edit.identity == served.edit.identity


def _up_to(edit: Edit, layer: int) -> Edit:
    """The part of an edit that can change the activations at a layer."""
    return replace(edit, steps=tuple(step for step in edit.steps if step.layer <= layer))


@dataclass
class Deployments:
    """Loads the deployment that a server's arguments stand for, as often as it is asked to."""

    home: Home
    target: str | None
    monitor: str | None
    allow_unsupported: bool = False
    generates: bool = True
    """Whether the server writes replies itself. If it does not, only the blocks that the monitor needs are loaded."""
    model: str | None = None
    """Where the model of an exported monitor is, if it is not where the file says."""
    _last: Deployment | None = field(default=None, init=False)
    _last_weights: tuple[str, int | None] | None = field(default=None, init=False)

    @classmethod
    def from_environment(
        cls, target: str | None, monitor: str | None, allow_unsupported: bool, generates: bool, model: str | None = None
    ) -> Self:
        """An exported monitor alone needs no home, so none is created for it."""
        is_a_file = monitor is not None and is_exported(monitor)
        if model and not is_a_file:
            raise BadInput(
                "`--model` says where the model of an exported monitor is. To serve a study's result on another "
                "model, run `trimtab retest` on that model, and name the retest."
            )
        home = Home(home_folder()) if is_a_file and not target else Home.from_environment()
        return cls(home, target, monitor, allow_unsupported, generates, model)

    def approvals(self) -> object:
        """The latest approval of each study whose alias `approved` is named."""
        aliases = [name for name in (self.target, self.monitor) if name and name.endswith(f"@{APPROVED}")]
        studies = [parts_of(alias.removesuffix(f"@{APPROVED}"))[0] for alias in aliases]
        return [self.home.history(study).approved for study in studies]

    def _require_supported(self, study: str, outcome: Outcome, rules: str) -> None:
        if outcome != "supported" and not self.allow_unsupported:
            raise BadInput(
                f"The verdict of {study} is {with_its_rules(outcome, rules)}, and only supported results are served. "
                "To serve it all the same, add `--allow-unsupported`."
            )

    def _tests_of(self, report: Report) -> Iterator[Report]:
        """A monitor's result, and all its retests. Testing an edit's successor leaves the edit's own test valid."""
        yield report
        original = self.home.names.original_of(report)
        yield original
        yield from retests_of(self.home, original, only_latest=False)

    def _tested_with(self, ctx: StageContext, report: Report, served: EditedModel) -> Scanner:
        """A monitor as it was tested on the served model, with the served edit."""
        for test in self._tests_of(report):
            if _is_the_same(test.asset(ctx.store, Model, "model"), edit_tested_under(ctx.store, test), served):
                return scanner_of(ctx, test)
        command = shlex.join(["trimtab", "retest", str(self.monitor), "--edit", str(self.target)])
        raise BadInput(
            f"The monitor of {report.result.study} has not been tested under the edit of {served.report.result.study}. "
            f"An edit changes what a monitor reads, so test it first:\n  {command}"
        )

    def _scanner(self, ctx: StageContext, monitor: str, served: EditedModel | None) -> Scanner:
        """The monitor, with the evidence from its test as it will be used."""
        if is_exported(monitor):
            scanner = scanner_of_file(monitor, self.model)
            if served and not _is_the_same(scanner.model, scanner.edit, served):
                raise BadInput(
                    f"The monitor in {monitor} has not been tested under the edit of {served.report.result.study}. "
                    f"Run `trimtab retest MONITOR --edit {self.target}` and name its study, not the file."
                )
        else:
            refuse_an_adapter(self.home, monitor)
            report = report_of(self.home, monitor)
            monitor_of(ctx.store, report)
            scanner = self._tested_with(ctx, report, served) if served else scanner_of(ctx, report)
        if scanner.edit.steps and self.generates and not served:
            raise BadInput(f"{monitor} is a monitor's test under an edit. Name that edit too, before `--monitor`.")
        return scanner

    def _engine(self, ctx: StageContext, model: Model, last_layer: int | None) -> Engine:
        """A new edit of the same model needs no new weights."""
        weights = (model.identity, last_layer)
        if self._last and weights == self._last_weights:
            return self._last.engine
        source = model.source(ctx)
        return Engine.load(source) if last_layer is None else Engine.load_up_to(source, last_layer)

    def _supported_name(self, scanner: Scanner) -> str:
        """The result in which a monitor was tested, as `STUDY#KEY`, if its verdict lets it be served."""
        evidence = scanner.evidence
        assert evidence
        self._require_supported(evidence.study, evidence.verdict, evidence.rules)
        report_key = evidence.report["artifact"].removeprefix("report/")
        return f"{evidence.study}#{report_key[:8]}"

    def load(self) -> Deployment:
        ctx = StageContext(self.home.store)
        served = edited_model(ctx, self.home, self.target) if self.target else None
        if served:
            self._require_supported(served.report.result.study, served.report.result.outcome, served.report.rules)
        scanner = self._scanner(ctx, self.monitor, served) if self.monitor else None
        monitor_name = self._supported_name(scanner) if scanner else ""

        if served:
            model, edit = served.model, served.edit
            name, version = served.report.result.study, f"{served.version}#{served.report.key[:8]}"
        else:
            assert scanner and scanner.evidence
            ctx, model, edit = scanner.ctx, scanner.model, scanner.edit
            name, version = scanner.evidence.study, monitor_name
        last_layer = None
        if scanner and not self.generates:
            last_layer = max(scanner.monitor.rule.layer, edit.gate.layer if edit.gate else 0)
            edit = _up_to(edit, last_layer)
        elif not model.result.generates:
            raise BadInput("That model is an encoder and writes no replies. Put its monitor before `--upstream`.")

        engine = self._engine(ctx, model, last_layer)
        monitor = None
        if scanner:
            reader = TokenReader(scanner.monitor.rule.layer, scanner.monitor.token_heads(engine.device))
            monitor = ServedMonitor(monitor_name, scanner.monitor.rule, reader)
        self._last = Deployment(name, version, engine, edit, monitor)
        self._last_weights = (model.identity, last_layer)
        return self._last
