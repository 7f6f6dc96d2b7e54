"""The study that a nightly run evaluates: the accepted one, on today's inputs.

An edit was accepted for a goal, a measure and limits, and a nightly run holds it to those, whatever the study's file
says now. Today's file says only where the model, the data and the judges are, and how to read or load them.
"""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from trimtab.data.spec import Source
from trimtab.methods.scorers.answerer import GeneratorModel
from trimtab.methods.scorers.classifier import Classifier
from trimtab.model.source import LOCATION_KEYS
from trimtab.model.spec import ModelSpec
from trimtab.study.contracts import SuiteFile
from trimtab.study.schema import Study

_HOW_A_MODEL_IS_LOADED = (*LOCATION_KEYS, "dtype", "device", "device_map", "quantise", "layout", "trust_remote_code")
_HOW_A_SET_IS_JUDGED = ("scorer", "tolerance", "worse", "limit")


def _updated(spec: BaseModel, values: dict[str, Any]) -> Any:
    """Only keys that differ are set, because a spec may treat a key that was given unlike one that was left out."""
    return spec.model_copy(update={key: value for key, value in values.items() if value != getattr(spec, key)})


def _merged(accepted: Any, today: Any) -> Any:
    if type(accepted) is not type(today):
        return accepted
    if isinstance(accepted, SuiteFile):
        return today
    if isinstance(accepted, ModelSpec):
        return _updated(accepted, {key: getattr(today, key) for key in _HOW_A_MODEL_IS_LOADED})
    if isinstance(accepted, Source):
        kept = [key for key in _HOW_A_SET_IS_JUDGED if key in type(accepted).model_fields]
        return _updated(today, {key: _merged(getattr(accepted, key), getattr(today, key)) for key in kept})
    if isinstance(accepted, GeneratorModel):
        return _updated(accepted, {"model": today.model, "endpoint": today.endpoint})
    if isinstance(accepted, Classifier) and Path(today.classifier).is_dir() and not Path(accepted.classifier).is_dir():
        return _updated(accepted, {"classifier": today.classifier, "revision": today.revision})  # Its folder has moved.
    if isinstance(accepted, BaseModel):
        return _updated(accepted, {key: _merged(value, getattr(today, key)) for key, value in accepted})
    if isinstance(accepted, dict):
        return {name: _merged(value, today.get(name)) for name, value in accepted.items()}
    is_list_of_sources = isinstance(accepted, tuple) and any(isinstance(one, Source) for one in accepted)
    return today if is_list_of_sources else accepted


def on_todays_inputs(accepted: Study, today: Study) -> Study:
    """The accepted study, with its model, data, suites and judges taken from where today's study has them."""
    return _merged(accepted, today)
