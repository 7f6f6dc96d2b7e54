"""Turn a study's steps into Dagster assets and asset checks."""

import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import dagster as dg

from trimtab import __version__
from trimtab.assets import metadata
from trimtab.assets.graph import Run, Step, broken, parameters, steps_of
from trimtab.core.errors import BadInput, Problem
from trimtab.core.hashing import digest
from trimtab.data_contracts.validation import Validation
from trimtab.resources.workshop import Workshop
from trimtab.study.loading import StudyFile, load_study

WORKSHOP = "workshop"

_LOG_EVERY_SECONDS = 5


def _current(file: StudyFile, workshop: Workshop) -> Run:
    """The study file is read again for each run, so that the UI never runs yesterday's settings."""
    now = replace(load_study(file.path), name=file.name)
    if steps_of(now.study).keys() != steps_of(file.study).keys():
        raise BadInput(f"{file.path.name} now has other assets. Reload the definitions in Dagster.")
    return Run(now, workshop)


@contextmanager
def _running(file: StudyFile, name: str, context: Any) -> Iterator[Run]:
    workshop: Workshop = getattr(context.resources, WORKSHOP)
    logged = time.monotonic()

    def listen(doing: str, finished: int, total: int) -> None:
        nonlocal logged
        if workshop.watcher:
            workshop.watcher(f"{name}: {doing.lower()}", finished, total)
        if time.monotonic() - logged > _LOG_EVERY_SECONDS:
            logged = time.monotonic()
            context.log.info(f"{doing}: {finished} of {total}")

    workshop.bench.meter.listener = listen
    if workshop.watcher:
        workshop.watcher(name, 0, 0)
    try:
        yield workshop.kept(file.name, lambda: _current(file, workshop))
    except Problem as problem:
        raise dg.Failure(
            f"{name} could not be made.", metadata.problem(str(problem), problem.exit_code), False
        ) from None


def _asset(file: StudyFile, one: Step, upstream: list[dg.AssetKey]) -> dg.AssetsDefinition:
    @dg.asset(
        key=[file.name, one.name],
        deps=upstream,
        group_name=file.name,
        description=inspect.getdoc(one.make),
        # Dagster sees staleness one hop away only, so every asset's version covers the whole study.
        code_version=digest([__version__, file.study])[:12],
        required_resource_keys={WORKSHOP},
    )
    def materialize(context: dg.AssetExecutionContext) -> dg.MaterializeResult:
        with _running(file, one.name, context) as run:
            before = run.bench.meter.forward_tokens
            artifact = run.build(one.name)
            return dg.MaterializeResult(
                data_version=dg.DataVersion(artifact.key),
                metadata={
                    **run.metadata(one.name),
                    "artifact": dg.MetadataValue.path(artifact.folder),
                    "forward_tokens": run.bench.meter.forward_tokens - before,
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
        required_resource_keys={WORKSHOP},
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


def study_definitions(file: StudyFile) -> dg.Definitions:
    """A study's assets, checks and job. They need the resource `workshop`."""
    steps = steps_of(file.study)

    def keys(function: Callable[..., Any], own: str) -> list[dg.AssetKey]:
        return [dg.AssetKey([file.name, name]) for name in parameters(function) if name in steps and name != own]

    return dg.Definitions(
        assets=[_asset(file, one, keys(one.make, name)) for name, one in steps.items()],
        asset_checks=[
            _check(file, one, check, keys(check, name)) for name, one in steps.items() for check in one.contracts
        ],
        jobs=[
            dg.define_asset_job(
                job_name(file.name), dg.AssetSelection.groups(file.name), description="Run the whole study."
            )
        ],
    )


def job_name(study: str) -> str:
    return f"run_{study}"
