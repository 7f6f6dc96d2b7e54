"""Run steps on Celery workers."""

import logging
from importlib.util import find_spec
from typing import Any

import dagster as dg

from trimtab.core.errors import BadInput
from trimtab.resources.home import Home
from trimtab.resources.settings import Celery


def _options(celery: Celery) -> dict[str, Any]:
    if find_spec("dagster_celery") is None:
        raise BadInput("A cluster needs the `cluster` extra. In trimtab's folder: pip install '.[cluster]'")
    return {
        "broker": celery.broker,
        "backend": celery.backend or celery.broker,
        "config_source": {
            # A step stays with the broker until it is done, so that a dead worker's step goes to another.
            "task_acks_late": True,
            "task_reject_on_worker_lost": True,
            "worker_prefetch_multiplier": 1,
            "broker_transport_options": {"visibility_timeout": celery.redeliver_after},
        },
    }


def executor(home: Home) -> dg.ExecutorDefinition:
    """In process, a run loads its model once, and does not pay for a new interpreter at each step."""
    if home.settings.celery is None:
        return dg.in_process_executor
    options = _options(home.settings.celery)
    from trimtab.pipelines.celery_executor import leasing_executor

    return leasing_executor.configured(options)


def work(home: Home, queues: list[str], name: str) -> None:
    """Take steps from the queues, one at a time, until stopped."""
    if home.settings.celery is None:
        raise BadInput(f"A worker needs the key `celery` in {home.root / 'trimtab.yaml'}.")
    options = _options(home.settings.celery)
    from dagster_celery.make_app import make_app
    from dagster_celery.tasks import create_task

    create_task(app := make_app(options))
    # A process keeps the definitions that it first loaded, and the GPU memory that it once took.
    settings = {"concurrency": 1, "max_tasks_per_child": 1, "loglevel": logging.WARNING}
    app.Worker(queues=queues, hostname=name, **settings).start()
