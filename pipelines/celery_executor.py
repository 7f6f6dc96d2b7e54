"""Dagster's Celery executor, holding a lease for the whole run. Importing this needs the `cluster` extra."""

from collections.abc import Iterator
from typing import Any

import dagster as dg
from dagster_celery import celery_executor
from dagster_celery.executor import CeleryExecutor, RetryMode

from trimtab.resources.home import Home
from trimtab.resources.run_resources import running


class _LeasingExecutor(CeleryExecutor):
    """Between two steps no worker holds a lease, and `trimtab gc` would free what the next step is about to use."""

    def execute(self, plan_context: Any, execution_plan: Any) -> Iterator[Any]:
        with running(Home.from_environment()):
            yield from super().execute(plan_context, execution_plan)


@dg.executor(
    name="celery",
    config_schema=celery_executor.config_schema,
    requirements=dg.multiple_process_executor_requirements(),
)
def leasing_executor(context: dg.InitExecutorContext) -> CeleryExecutor:
    options: dict[str, Any] = {name: context.executor_config[name] for name in ("broker", "backend", "config_source")}
    return _LeasingExecutor(retries=RetryMode.from_config(context.executor_config["retries"]), **options)
