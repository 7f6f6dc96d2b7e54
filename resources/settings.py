"""The keys of `trimtab.yaml`, the optional settings of a home."""

import re
from typing import Annotated
from zoneinfo import available_timezones

from pydantic import Field, field_validator

from trimtab.core.spec import Name, OneOrMany, PlainUrl, Spec, StudyPath


class Nightly(Spec):
    at: str = "02:00"
    timezone: str = "UTC"
    webhook: Annotated[str, Field(pattern=r"^https?://\S+$")] | None = None

    @field_validator("at", mode="before")
    @classmethod
    def _is_a_time(cls, at: object) -> str:
        if not re.fullmatch(r"([01]?[0-9]|2[0-3]):[0-5][0-9]", str(at)):
            raise ValueError("give a time of day such as 02:30")
        return str(at)

    @field_validator("timezone")
    @classmethod
    def _is_a_zone(cls, zone: str) -> str:
        if zone not in available_timezones():
            raise ValueError(f"{zone!r} is not a time zone such as Europe/Paris")
        return zone

    @property
    def cron(self) -> str:
        hour, minute = map(int, self.at.split(":"))
        return f"{minute} {hour} * * *"


class Celery(Spec):
    broker: str
    backend: str | None = None
    """By default, the broker."""
    shards: int = Field(2, ge=1, le=256)
    """The parts that activations and sweeps are divided into."""
    redeliver_after: int = Field(3600, ge=1)
    """Seconds after which a step that a worker took and never finished is given to another."""


class CheckpointFolder(Spec):
    shorthand = "folder"

    folder: StudyPath
    """The folder in which a trainer makes a folder for each checkpoint."""
    studies: OneOrMany[Name] | None = None
    """The studies whose approved results are retested. By default, all."""
    quiet_seconds: float = Field(60, ge=0)
    """How long a checkpoint's files must have stayed unchanged."""


class Settings(Spec):
    nightly: Nightly = Nightly()
    watch: bool = False
    """Whether the sensor that reruns changed studies starts switched on."""
    checkpoints: OneOrMany[CheckpointFolder] | None = None
    """The folders that a sensor watches, to retest approved results on each new checkpoint."""
    store: Annotated[str, Field(pattern=r"^[\w+-]+://")] | None = None
    mlflow: PlainUrl | None = None
    dagster_ui: PlainUrl | None = None
    overview_ui: PlainUrl | None = None
    """The address at which other machines reach the overview, through a proxy."""
    celery: Celery | None = None
