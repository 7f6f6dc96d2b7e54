"""Turn a study's graph into Dagster assets and asset checks."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dagster as dg

from trimtab import __version__
from trimtab.assets import metadata
from trimtab.assets.failure import ExplainedFailure
from trimtab.assets.outline import differing_assets, with_settings
from trimtab.assets.prospects import Prospects, shortfalls
from trimtab.assets.publishing import publish_result
from trimtab.assets.registering import publish_adapter, publish_directions
from trimtab.assets.reporting import REPORT, graph_of, run_of
from trimtab.assets.study_run import StudyRun
from trimtab.core.errors import BadInput, Problem
from trimtab.core.hashing import digest
from trimtab.core.system_errors import explained
from trimtab.data_contracts.validation import broken
from trimtab.graph.asset import Asset, Contract, assets_behind
from trimtab.graph.step_names import CHECKING
from trimtab.graph.study_graph import StudyGraph
from trimtab.resources.run_resources import RunResources
from trimtab.study.loading import StudyFile, load_study

RESOURCE_KEY = "trimtab"
RUN = "run"

_LOG_EVERY_SECONDS = 5


def _current(declared: StudyFile, resources: RunResources) -> StudyRun:
    """Register the study, and start its run. Its file is read again, so the UI never runs yesterday's settings."""
    file = resources.home.names.read(declared.name, str(declared.path))
    if differing_assets(file.study, declared.study):
        raise BadInput(f"{file.path.name} now has other assets. Reload the definitions in Dagster.")
    file = with_settings(file, resources.overrides)
    resources.home.claim(declared.name, load_study(declared.path))
    return run_of(file, resources)


def placement(*, gpu: bool) -> dict[str, Any]:
    """What every step is declared with: its Dagster pool, its queue in a cluster, and its config.

    Settings go to the resource, and a step takes none. Without a schema that says so, the Launchpad would accept any
    config for a step, and the step would ignore it.
    """
    return {
        "pool": "gpu" if gpu else None,
        "op_tags": {"dagster-celery/queue": "gpu" if gpu else "cpu"},
        "config_schema": dg.Shape({}),
    }


def _refuse_settings(name: str, context: Any) -> None:
    """A nightly run or an export works from a stored result. Settings matter only if this run also makes that."""
    report = dg.AssetKey([context.asset_key.path[0], REPORT])
    if report not in context.job_def.asset_layer.selected_asset_keys:
        raise BadInput(
            f"`{name}` works from a stored result, so it would ignore this run's settings. Leave them out, or give "
            "them to a run of the study."
        )


@contextmanager
def working(name: str, context: Any, *, takes_settings: bool = False) -> Iterator[RunResources]:
    """Give a step its resources, report its progress, and turn a problem into a failure with no traceback."""
    resources: RunResources = getattr(context.resources, RESOURCE_KEY)
    logged = time.monotonic()

    def listen(doing: str, finished: int, total: int) -> None:
        nonlocal logged
        if resources.watcher:
            resources.watcher(doing, finished, total)
        if time.monotonic() - logged > _LOG_EVERY_SECONDS:
            logged = time.monotonic()
            context.log.info(f"{doing}: {finished} of {total}")

    resources.ctx.progress.listener = listen
    try:
        if resources.overrides and not takes_settings:
            _refuse_settings(name, context)
        with explained(resources.home.root):
            yield resources
    except Problem as problem:
        raise ExplainedFailure(problem) from None


def _warn_of_too_few_groups(run: StudyRun, context: Any) -> None:
    """Say once that the study cannot be supported. One that writes its own rows is told when it has them."""
    if run.was_warned:
        return
    needs = Prospects(run).needs()
    if any(need.has is None for need in needs):
        return
    run.was_warned = True
    for sentence in shortfalls(needs):
        context.log.warning(sentence)
        if run.resources.warn:
            run.resources.warn(sentence)


@dataclass(frozen=True)
class _StudyDefinitions:
    """Makes the Dagster definitions of one study. Each step looks its asset up by name in the graph of its own run."""

    file: StudyFile
    graph: StudyGraph

    def _key(self, asset: Asset) -> dg.AssetKey:
        return dg.AssetKey([self.file.name, asset.name])

    @cached_property
    def _code_version(self) -> str:
        """Dagster sees staleness one hop away only, so every asset's version covers the whole study and its stages."""
        stages = [asset.make.stage for asset in self.graph.assets.values()]
        return digest([__version__, self.file.study, [stage.code_hash() for stage in stages if stage]])[:12]

    @contextmanager
    def _running(self, declared: Asset, context: Any, doing: str | None = None) -> Iterator[tuple[StudyRun, Asset]]:
        """`doing` names the step, if it does something other than make the asset."""
        name = declared.name
        with working(name, context, takes_settings=True) as resources:
            resources.begin_step(doing or declared.doing or declared.description)
            run = resources.kept(self.file.name, lambda: _current(self.file, resources))
            yield run, run.graph.assets[name]

    def shard(self, declared: Asset, part: slice) -> dg.AssetsDefinition:
        @dg.asset(
            key=[self.file.name, f"{declared.name}_shard_{part.start + 1}"],
            deps=list(map(self._key, declared.inputs)),
            group_name=self.file.name,
            description=f"One worker's part of `{declared.name}`.",
            required_resource_keys={RESOURCE_KEY},
            **placement(gpu=declared.gpu),
        )
        def materialize(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
            with self._running(declared, context) as (run, asset):
                run.do_part(asset, part)
                return dg.MaterializeResult(metadata={"forward_tokens": run.ctx.progress.forward_tokens})

        return materialize

    def asset(self, declared: Asset, shards: Sequence[dg.AssetsDefinition]) -> dg.AssetsDefinition:
        @dg.asset(
            key=self._key(declared),
            deps=[*map(self._key, declared.inputs), *(shard.key for shard in shards)],
            group_name=self.file.name,
            description=declared.description,
            code_version=self._code_version,
            required_resource_keys={RESOURCE_KEY},
            **placement(gpu=declared.gpu),
        )
        def materialize(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
            with self._running(declared, context) as (run, asset):
                if asset.loads_weights:
                    _warn_of_too_few_groups(run, context)
                progress = run.ctx.progress
                tokens_before = progress.forward_tokens
                progress.decoding = None
                artifact = run.build(asset)
                shown = metadata.for_dagster(run.metadata(asset)) | publish_directions(run, asset)
                shown |= publish_adapter(run, asset)
                if asset.name == REPORT:
                    shown |= publish_result(run, artifact)
                shown["artifact"] = dg.MetadataValue.path(artifact.folder)
                shown["forward_tokens"] = progress.forward_tokens - tokens_before
                if progress.decoding:
                    shown["decoding"] = progress.decoding
                return dg.MaterializeResult(data_version=dg.DataVersion(artifact.key), metadata=shown)

        return materialize

    def check(self, declared: Asset, contract: Contract) -> dg.AssetChecksDefinition:
        others = [asset for asset in assets_behind(contract.check) if asset is not declared]

        @dg.asset_check(
            asset=self._key(declared),
            name=contract.name,
            description=contract.description,
            blocking=True,
            additional_deps=list(map(self._key, others)),
            required_resource_keys={RESOURCE_KEY},
            **placement(gpu=False),
        )
        def check(context: dg.AssetCheckExecutionContext) -> Any:
            with self._running(declared, context, CHECKING) as (run, asset):
                (current,) = (one for one in asset.contracts if one.name == contract.name)
                validation = run.validate(asset, current)
            findings = [finding.to_json() for finding in validation.result.findings]
            shown: dict[str, Any] = {"expectations": metadata.table(findings)}
            if not validation.failures:
                yield dg.AssetCheckResult(passed=True, metadata=shown)
                return
            problem = BadInput(broken(asset.name, validation.failures))
            yield dg.AssetCheckResult(passed=False, metadata=shown | metadata.problem(str(problem), problem.exit_code))
            # Dagster would now fail the step itself, with an error that names the check and not what it found.
            raise ExplainedFailure(problem, "The data failed a check, so the run stopped.")

        return check


def study_definitions(
    file: StudyFile, shards: int = 0, after: Sequence[dg.AssetsDefinition] = (), executor: Any = None
) -> dg.Definitions:
    """A study's assets, checks and job. A cluster divides work into `shards`, and `after` are assets to run last."""
    graph = graph_of(file.study)
    study = _StudyDefinitions(file, graph)
    assets: list[dg.AssetsDefinition] = []
    for asset in graph.assets.values():
        count = shards if asset.shards else 0
        parts = [study.shard(asset, slice(index, None, count)) for index in range(count)]
        assets += [*parts, study.asset(asset, parts)]
    assets += after
    checks = [study.check(asset, contract) for asset in graph.assets.values() for contract in asset.contracts]
    job = dg.define_asset_job(
        f"{RUN}_{file.name}", dg.AssetSelection.assets(*assets), description="Run the study.", executor_def=executor
    )
    return dg.Definitions(assets=assets, asset_checks=checks, jobs=[job])
