"""Recompute a stored result from its stored rows and settings, with nothing cached, and compare."""

import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.assets.choosing import plan_of
from trimtab.assets.graph import STEPS, Run, assets_of, frozen_of
from trimtab.core.artifact import Reference
from trimtab.core.errors import BadInput
from trimtab.core.files import Record
from trimtab.core.progress import Listener
from trimtab.core.storage import Storage
from trimtab.core.store import Store
from trimtab.kinds.steer.trial import SelectTrial
from trimtab.report.writing import SECTIONS, Report
from trimtab.resources.home import Home
from trimtab.resources.run_resources import RunResources
from trimtab.stages.cached_model import CachedModel

_TOLERANCES = {
    True: {"cosine": 1e-4, "kl": 0.001, "behaviour": 0.02},
    False: {"cosine": 0.01, "kl": 0.05, "behaviour": 0.1},
}
"""By whether both runs were in float32. That of KL is a share of its value."""


def _compared(name: str, stored: float | None, again: float | None, tolerance: float) -> Record:
    passed = stored == again if stored is None or again is None else abs(again - stored) <= tolerance
    was, now = ("not measured" if value is None else f"{value:.4g}" for value in (stored, again))
    statement = f"{name} was {was} and is {now}, with a tolerance of {tolerance:.2g}."
    return {"name": name, "stored": stored, "replayed": again, "passed": bool(passed), "statement": statement}


def _steering(run: Run, stored: dict[str, Any], again: dict[str, Any], tolerance: dict[str, float]) -> Iterator[Record]:
    chosen, model, select = stored["choice"].chosen, again["model"], again["select_split"]
    trial = SelectTrial(CachedModel(run.ctx, model), select, again["neutral_select"], plan_of(run, model, select))
    kl = float(
        trial.kl(
            [(again["directions"].by_name.get(chosen["direction"], stored["choice"].direction), chosen["strength"])]
        )[0]
    )
    yield _compared("The choice's KL on the select split", chosen["kl"], kl, 1e-4 + tolerance["kl"] * chosen["kl"])
    before, after = stored["verdict"].facts, again["verdict"].facts
    was, now = ((one["damage"]["kl"] or {}).get("value") for one in (before, after))
    yield _compared("Held-out KL", was, now, 1e-4 + tolerance["kl"] * (was or 0))
    for key, name in (("before", "The original model's behaviour"), ("after", "The edited model's behaviour")):
        was, now = ((one["effect"] or {}).get(key) for one in (before, after))
        yield _compared(name, was, now, tolerance["behaviour"])


def _comparisons(run: Run, stored: dict[str, Any]) -> Iterator[Record]:
    model = run.build_all("model")["model"]
    if model.fingerprint != stored["model"].fingerprint:
        raise BadInput(f"The files of {run.study.model.id} are not those that the result was made with.")
    tolerance = _TOLERANCES[model.facts["dtype"] == stored["model"].facts["dtype"] == "float32"]
    again = run.build_all(
        *(name for name in ("directions", "select_split", "neutral_select", *SECTIONS.values()) if name in stored)
    )
    if "directions" in stored:
        refit = {name: one.unit for name, one in again["directions"].by_name.items()}
        least = min(
            np.vdot(one.unit, refit.get(name, 0 * one.unit)) for name, one in stored["directions"].by_name.items()
        )
        yield _compared("The least cosine of a direction with its refit", 1, float(least), tolerance["cosine"])
        yield from _steering(run, stored, again, tolerance) if stored["choice"].chosen else ()
    for section, name in ((section, name) for section, name in SECTIONS.items() if name in stored):
        before, after = stored[name].facts, again[name].facts
        if "figure" in before and "figure" in after:
            yield _compared(
                f"The headline figure of `{section}`", before["figure"], after["figure"], tolerance["behaviour"]
            )
        was, now = before["verdict"], after["verdict"]
        statement = f"The verdict of `{section}` was {was} and is {now}."
        yield {"name": section, "stored": was, "replayed": now, "passed": was == now, "statement": statement}


def replay(home: Home, storage: Storage, result: Reference, watcher: Listener | None) -> list[Record]:
    """The choice and its placebos stay frozen: at half precision a near tie can fall either way."""
    with tempfile.TemporaryDirectory(dir=home.root, prefix=".replay") as scratch:
        source = Store(Path(scratch, "stored"), storage)
        report = source.open(Report, result)
        stored = assets_of(source, report)
        file = home.names.as_evaluated(report) if storage == home.store.storage else report.study_file
        if storage != home.store.storage and any(word in file.settings for word in ("trust_remote_code", "endpoint")):
            raise BadInput(
                "This bundle's study runs a model's own code or calls a judge's endpoint, which a bundle may not ask "
                "of you. Read its study file in the report, and run that yourself."
            )
        frozen = {one.name: stored[one.name] for one in STEPS if one.source and one.name in stored.keys() - {"model"}}
        frozen |= frozen_of(stored)
        with RunResources.open(home, f"replay-{uuid.uuid4()}") as admitted:
            resources = RunResources.at(Home(Path(scratch)))
            resources.ctx.admit, resources.ctx.progress.listener = admitted.ctx.admit, watcher
            return list(_comparisons(Run(file, resources, frozen=frozen), stored))
