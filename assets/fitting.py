"""Activations, and the directions that are fitted to them."""

from typing import Any

import dagster as dg

from trimtab.assets import metadata
from trimtab.assets.data import data_summary
from trimtab.assets.graph import Run, steered, step
from trimtab.data_contracts.tensors import activations_contract, directions_contract
from trimtab.data_contracts.validation import Validation
from trimtab.stages import directions as directions_stage
from trimtab.stages.activations import Activations, Capture, cache_activations, shards_of
from trimtab.stages.directions import Directions
from trimtab.stages.model import Model
from trimtab.stages.plan import reading_for
from trimtab.stages.sets import RowSet, Split, TrainSplit


def cached(run: Run, model: Model, split: Split) -> Activations:
    return cache_activations(run.bench, model, split, reading_for(run.study.read, split.facts))


@step(
    gpu=True,
    wanted=lambda study: steered(study) or study.probed,
    show=metadata.facts("examples", "layers", "pool", "tokens_read", "rendered"),
)
def activations(run: Run, model: Model, train_split: TrainSplit) -> Activations:
    """The train split's residual stream at every layer, pooled as the study asks."""
    return cached(run, model, train_split)


@activations.shard
def some_activations(run: Run, model: Model, train_split: TrainSplit, part: slice) -> None:
    shards_of(run.bench, model, train_split.examples, Capture(reading_for(run.study.read, train_split.facts)), part)


@activations.contract
def activations_are_finite(run: Run, activations: Activations) -> Validation:
    """No layer holds a NaN or an infinity."""
    return activations_contract(run.bench, activations)


@step(wanted=steered, show=metadata.facts("method", "dropped", tables=["directions"]))
def directions(run: Run, activations: Activations) -> Directions:
    """A direction for each layer and position, each registered in MLflow. Those that are zero are dropped."""
    return directions_stage.directions(run.bench, activations, run.study.extract)


@directions.contract
def directions_are_usable(run: Run, directions: Directions, model: Model) -> Validation:
    """They are finite, of the model's width, and not all zero."""
    return directions_contract(run.bench, directions, model.facts["width"])


def sources_of(run: Run) -> dict[str, list[str]]:
    """By key in the study, the names and hashes that each model and data set goes by."""
    model = run.bench.locate(run.study.model)
    names = run.data_names | {"model": [model.spec.id, model.fingerprint, *filter(None, [model.revision])]}
    names["data"] = [*names.get("data", ()), run.verified("contrast_set").facts["fingerprint"]]
    if prompts := run.verified("prompt_set"):
        both = data_summary(run.verified("contrast_set"), prompts)["fingerprint"]
        names["prompts"] = [*names["prompts"], prompts.facts["fingerprint"], both]
    names["scorers"] = [name for scorer in run.study.scorers for name in scorer.models]
    return {key: sorted(known) for key, known in names.items()}


def registered(run: Run, asset: str, fitted: Directions) -> dict[str, str]:
    """Each direction's MLflow URI, by its name."""

    def register() -> dict[str, str]:
        source = run.bench.locate(run.study.model)
        contrast_set: RowSet = run.verified("contrast_set")
        origin = {
            "model": run.study.model.id,
            "model_revision": source.revision or source.fingerprint,
            "model_fingerprint": source.fingerprint,
            "data_fingerprint": contrast_set.facts["fingerprint"],
        }
        history = run.workshop.home.history(run.file.name)
        sources = {key: names for key, names in sources_of(run).items() if key.partition(".")[0] in ("model", "data")}
        history.add_result(fitted, [], sources)  # First, so that whatever is registered is safe from `trimtab gc`.
        uris = run.workshop.registry.register(run.file.name, asset, fitted, origin)
        history.add_result(fitted, list(uris.values()), sources)
        return uris

    return run.workshop.kept(f"{run.file.name} {asset}", register)


@directions.publish
def register_directions(run: Run, directions: Directions) -> dict[str, Any]:
    if run.validate("directions", directions_are_usable).failures:
        return {}
    return {
        "registered": len(registered(run, "directions", directions)),
        "mlflow": dg.MetadataValue.url(f"{run.workshop.home.mlflow_ui}/#/models/{run.file.name}"),
    }
