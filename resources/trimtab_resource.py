"""The Dagster resource `trimtab`, whose config is what the Launchpad offers."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, Union, get_args, get_origin

import dagster as dg
from pydantic import Field

from trimtab.core.spec import Spec
from trimtab.kinds.registry import KINDS
from trimtab.resources.home import Home
from trimtab.resources.run_resources import RunResources
from trimtab.study.loading import specs_in
from trimtab.study.overrides import as_overrides
from trimtab.study.plugins import load_plugins


@dataclass(frozen=True)
class _Offer:
    """One of a kind's `main_settings`, as a field of the resource."""

    key: str
    type: type | None
    """None is for a value that Dagster has no scalar for, such as a list, which is then typed as YAML text."""
    description: str


def _scalar_type(annotation: Any) -> type | None:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _scalar_type(parts[0])
    if origin is Literal:
        return str if all(isinstance(part, str) for part in parts) else None
    if origin in (Union, UnionType):
        alternatives = {_scalar_type(part) for part in parts if part is not NoneType}
        return alternatives.pop() if len(alternatives) == 1 else None
    return annotation if annotation in (bool, int, float, str) else None


def _offer(section: str, spec: type[Spec], key: str) -> _Offer:
    *parents, last = key.split(".")
    for parent in parents:
        spec = specs_in(spec.model_fields[parent].annotation)[0]
    field = spec.model_fields[last]
    scalar = _scalar_type(field.annotation)
    sentences = [f"Sets `{section}.{key}`.", " ".join((field.description or "").split())]
    if get_origin(field.annotation) is Literal:
        sentences.append(f"One of {', '.join(map(str, get_args(field.annotation)))}.")
    if scalar is None:
        sentences.append("Give it as YAML in quotes.")
    return _Offer(f"{section}.{key}", scalar, " ".join(filter(None, sentences)))


class TrimtabResource(dg.ConfigurableResource):
    """The artifact store, the models and the MLflow registry of TRIMTAB_HOME.

    Each key below replaces a setting of the study's file for this run alone. Keys that are left out stay as the file
    has them. Nightly runs and exports take no settings.
    """

    model: str | None = Field(None, description="Sets `model.id`: a hub id, or a folder relative to the study's file.")
    seed: int | None = Field(None, description="Sets `seed`, which draws placebos, permutations and resampled groups.")
    settings: list[str] = Field(
        [], description="Any further keys of the study, each as KEY=VALUE with a YAML value: `model.dtype=float32`."
    )

    offers: ClassVar[dict[str, _Offer]] = {}
    """By the name of its field, each setting that a kind of study has added."""

    def overrides(self) -> list[str]:
        """This run's settings, each as KEY=VALUE."""
        values = {"model.id": self.model, "seed": self.seed}
        as_yaml = []
        for name, offer in self.offers.items():
            value = getattr(self, name)
            if offer.type:
                values[offer.key] = value
            elif value is not None:
                as_yaml.append(f"{offer.key}={value}")
        given = {key: value for key, value in values.items() if value is not None}
        return [*as_overrides(given), *as_yaml, *self.settings]

    def opened(self, run_id: str) -> AbstractContextManager[RunResources]:
        """The run's resources, whose locks are held until the block ends."""
        return RunResources.open(Home.from_environment(), run_id)

    @contextmanager
    def yield_for_execution(self, context: dg.InitResourceContext) -> Iterator[RunResources]:
        with self.opened(context.run.run_id if context.run else "none") as resources:
            resources.overrides = self.overrides()
            yield resources


def _offers() -> dict[str, _Offer]:
    """Every kind's main settings. A name that is already taken gets the kind's key in front."""
    load_plugins()
    offers: dict[str, _Offer] = {}
    for kind in KINDS.values():
        for name, key in kind.main_settings.items():
            is_taken = name in offers or name in TrimtabResource.model_fields or hasattr(TrimtabResource, name)
            offers[f"{kind.key}_{name}" if is_taken else name] = _offer(kind.key, kind.spec, key)
    return offers


def trimtab_resource(already_open: RunResources | None = None) -> TrimtabResource:
    """The resource, with a field for each kind's main settings. A run in this process gives its open resources."""
    offers = _offers()
    members: dict[str, Any] = {name: Field(None, description=offer.description) for name, offer in offers.items()}
    members["__annotations__"] = {name: (offer.type or str) | None for name, offer in offers.items()}
    members |= {"__doc__": TrimtabResource.__doc__, "__module__": __name__, "offers": offers}
    if already_open:
        members["opened"] = lambda self, run_id: nullcontext(already_open)
    return type(TrimtabResource.__name__, (TrimtabResource,), members)()
