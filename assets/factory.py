"""Turn a study's steps into Dagster assets and asset checks."""

import inspect
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import dagster as dg

from trimtab import __version__
from trimtab.assets import metadata
from trimtab.assets.graph import Run, Step, broken, parameters, steps_of
from trimtab.core.errors import BadInput, Problem
from trimtab.core.hashing import digest
from trimtab.core.system_errors import explained
from trimtab.data_contracts.validation import Validation
from trimtab.resources.naming import read_study
from trimtab.resources.run_resources import RunResources
from trimtab.study.loading import StudyFile

RESOURCE_KEY, RUN = "trimtab", "run"

_LOG_EVERY_SECONDS = 5


def _current(file: StudyFile, resources: RunResources) -> Run:
    """The study file is read again for each run, so that the UI never runs yesterday's settings."""
    now = read_study(file.name, str(file.path))
    if (steps_of(now.study), now.study.export) != (steps_of(file.study), file.study.export):
        raise BadInput(f"{file.path.name} now has other assets. Reload the definitions in Dagster.")
    return Run(now, resources)


def placement(*, gpu: bool) -> dict[str, Any]:
    """What every step is declared with: its Dagster pool, its queue in a cluster, and its config.

    A step takes no config. Without a schema that says so, the Launchpad would accept any, and the step would ignore it.
    """
    return {
        "pool": "gpu" if gpu else None,
        "op_tags": {"dagster-celery/queue": "gpu" if gpu else "cpu"},
        "config_schema": dg.Shape({}),
    }


@contextmanager
def working(name: str, context: Any) -> Iterator[RunResources]:
    """Report a step's progress, and turn a problem into a failure with no traceback."""
    resources: RunResources = getattr(context.resources, RESOURCE_KEY)
    logged = time.monotonic()

    def listen(doing: str, finished: int, total: int) -> None:
        nonlocal logged
        if resources.watcher:
            resources.watcher(f"{name}: {doing.lower()}", finished, total)
        if time.monotonic() - logged > _LOG_EVERY_SECONDS:
            logged = time.monotonic()
            context.log.info(f"{doing}: {finished} of {total}")

    resources.ctx.progress.listener = listen
    if resources.watcher:
        resources.watcher(name, 0, 0)
    try:
        with explained(resources.home.root):
            yield resources
    except Problem as problem:
        raise dg.Failure(
            f"{name} could not be made.", metadata.problem(str(problem), problem.exit_code), False
        ) from None


@contextmanager
def _running(file: StudyFile, name: str, context: Any) -> Iterator[Run]:
    with working(name, context) as resources:
        yield resources.kept(file.name, lambda: _current(file, resources))


def _shard(file: StudyFile, one: Step, upstream: list[dg.AssetKey], part: slice) -> dg.AssetsDefinition:
    @dg.asset(
        key=[file.name, f"{one.name}_shard_{part.start + 1}"],
        deps=upstream,
        group_name=file.name,
        description=f"One worker's part of `{one.name}`.",
        required_resource_keys={RESOURCE_KEY},
        **placement(gpu=one.gpu),
    )
    def materialize(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
        with _running(file, one.name, context) as run:
            for work in one.shards:
                work(run, *run.inputs(one.name), part)
            return dg.MaterializeResult(metadata={"forward_tokens": run.ctx.progress.forward_tokens})

    return materialize


def _asset(file: StudyFile, one: Step, upstream: list[dg.AssetKey]) -> dg.AssetsDefinition:
    @dg.asset(
        key=[file.name, one.name],
        deps=upstream,
        group_name=file.name,
        description=inspect.getdoc(one.make),
        # Dagster sees staleness one hop away only, so every asset's version covers the whole study.
        code_version=digest([__version__, file.study])[:12],
        required_resource_keys={RESOURCE_KEY},
        **placement(gpu=one.gpu),
    )
    def materialize(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
        with _running(file, one.name, context) as run:
            before = run.ctx.progress.forward_tokens
            artifact = run.build(one.name)
            return dg.MaterializeResult(
                data_version=dg.DataVersion(artifact.key),
                metadata={
                    **run.metadata(one.name),
                    "artifact": dg.MetadataValue.path(artifact.folder),
                    "forward_tokens": run.ctx.progress.forward_tokens - before,
                },
            )

    return materialize


def _check(
    file: StudyFile, one: Step, contract: Callable[..., Validation], others: list[dg.AssetKey]
) -> dg.AssetChecksDefinition:
    @dg.asset_check(
        asset=dg.AssetKey([file.name, one.name]),
        name=contract.__name__,
        description=inspect.getdoc(contract),
        blocking=True,
        additional_deps=others,
        required_resource_keys={RESOURCE_KEY},
        **placement(gpu=False),
    )
    def check(context: dg.AssetCheckExecutionContext) -> dg.AssetCheckResult:
        with _running(file, one.name, context) as run:
            validation = run.validate(one.name, contract)
        failures = validation.failures
        told = metadata.problem(broken(one.name, failures), BadInput.exit_code) if failures else {}
        return dg.AssetCheckResult(
            passed=not failures, metadata={"expectations": metadata.table(validation.findings, 100), **told}
        )

    return check


def study_definitions(
    file: StudyFile, shards: int = 0, after: Sequence[dg.AssetsDefinition] = (), executor: Any = None
) -> dg.Definitions:
    """A study's assets, checks and job. A cluster divides work into `shards`."""
    steps = steps_of(file.study)

    def keys(function: Callable[..., Any], own: str) -> list[dg.AssetKey]:
        return [dg.AssetKey([file.name, name]) for name in parameters(function) if name in steps and name != own]

    assets = []
    for name, one in steps.items():
        upstream = keys(one.make, name)
        parts = [_shard(file, one, upstream, slice(i, None, shards)) for i in range(shards if one.shards else 0)]
        assets += [*parts, _asset(file, one, upstream + [part.key for part in parts])]
    assets += after
    checks = [_check(file, one, check, keys(check, name)) for name, one in steps.items() for check in one.contracts]
    job = dg.define_asset_job(
        f"{RUN}_{file.name}", dg.AssetSelection.assets(*assets), description="Run the study.", executor_def=executor
    )
    return dg.Definitions(assets=assets, asset_checks=checks, jobs=[job])
