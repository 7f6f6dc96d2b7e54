"""Activations, and the directions that are fitted to them."""

from typing import Any

import dagster as dg

from trimtab.assets import metadata
from trimtab.assets.data import data_summary
from trimtab.assets.graph import Run, fitted, step
from trimtab.core.hashing import digest
from trimtab.data_contracts.tensors import activations_contract, directions_contract
from trimtab.data_contracts.validation import Validation
from trimtab.stages import directions as directions_stage
from trimtab.stages.activations import Activations, Capture, cache_activations, shards_of
from trimtab.stages.directions import Directions
from trimtab.stages.model import Model
from trimtab.stages.plan import reading_for
from trimtab.stages.sets import Split, TrainSplit


def _capture(run: Run, split: Split) -> Capture:
    return Capture(reading_for(run.study.read, split.facts), site=run.study.extract.site)


def cached(run: Run, model: Model, split: Split) -> Activations:
    return cache_activations(run.ctx, model, split, _capture(run, split))


@step(
    gpu=True,
    wanted=lambda study: study.has_contrast and bool(study.steer or study.probed or study.features),
    show=metadata.facts("examples", "layers", "pool", "tokens_read", "rendered"),
)
def activations(run: Run, model: Model, train_split: TrainSplit) -> Activations:
    """The train split's residual stream at every layer, pooled as the study asks."""
    return cached(run, model, train_split)


@activations.shard
def some_activations(run: Run, model: Model, train_split: TrainSplit, part: slice) -> None:
    shards_of(run.ctx, model, train_split.examples, _capture(run, train_split), part)


@activations.contract
def activations_are_finite(run: Run, activations: Activations) -> Validation:
    """No layer holds a NaN or an infinity."""
    return activations_contract(run.ctx, activations)


@step(wanted=fitted, show=metadata.facts("method", "dropped", tables=["directions"]))
def directions(run: Run, model: Model, train_split: TrainSplit, activations: Activations) -> Directions:
    """A direction for each layer and position, each registered in MLflow. Those that are zero are dropped."""
    if (how := run.study.extract).heads:
        return directions_stage.head_directions(run.ctx, train_split, activations, how, model.facts["heads"])
    return directions_stage.directions(run.ctx, activations, how)


@directions.contract
def directions_are_usable(run: Run, directions: Directions, model: Model) -> Validation:
    """They are finite, of the model's width, and not all zero."""
    width = model.facts["heads"] * model.facts["head_size"] if run.study.extract.heads else model.facts["width"]
    return directions_contract(run.ctx, directions, width)


def sources_of(run: Run) -> dict[str, list[str]]:
    """By key in the study, the names and hashes that each model and data set goes by."""
    model = run.ctx.locate(run.study.model)
    names = run.data_names | {"model": [model.spec.id, model.fingerprint, *filter(None, [model.revision])]}
    if contrast := run.verified("contrast_set"):
        names["data"] = [*names.get("data", ()), contrast.facts["fingerprint"]]
    if prompts := run.verified("prompt_set"):
        both = data_summary(run.verified("contrast_set"), prompts)["fingerprint"]
        names["prompts"] = [*names["prompts"], prompts.facts["fingerprint"], both]
    if stored := run.verified("dictionary"):
        names["features.dictionary"] = [
            str(run.study.features and run.study.features.dictionary.resolve()),
            stored.identity,
        ]
    names["scorers"] = [name for scorer in run.study.scorers for name in scorer.models]
    return {key: sorted(known) for key, known in names.items()}


def registered(run: Run, asset: str, found: Directions) -> dict[str, str]:
    """Each direction's MLflow URI, by its name."""

    def register() -> dict[str, str]:
        source = run.ctx.locate(run.study.model)
        made_from = run.verified("gate_set" if asset == "gate" else "contrast_set") or run.verified("imported")
        made_from = (asset == "monitor" and run.verified("fit_set")) or made_from
        origin = {
            "model": run.study.model.id,
            "model_revision": source.revision or source.fingerprint,
            "model_fingerprint": source.fingerprint,
            "data_fingerprint": made_from.facts["fingerprint"] if made_from else digest(run.study.direction),
        }
        history = run.resources.home.history(run.file.name)
        roles = ("model", "steer.gate") if asset == "gate" else ("model", "data", "direction", "monitor", "features")
        sources = {key: names for key, names in sources_of(run).items() if key.startswith(roles)}
        history.add_result(found, [], sources)  # First, so that whatever is registered is safe from `trimtab gc`.
        uris = run.resources.registry.register(run.file.name, asset, found, origin)
        history.add_result(found, list(uris.values()), sources)
        return uris

    return run.resources.kept(f"{run.file.name} {asset}", register)


def aliased(
    run: Run, asset: str, found: Directions, name: str | None = None, alias: str | None = None
) -> dict[str, Any]:
    """Register an asset's directions, give the alias to the one that is named, and say so in its metadata."""
    uris, registry = registered(run, asset, found), run.resources.registry
    uri = uris.get(name or "")
    if alias:
        registry.point(run.file.name, alias, uri)
    page = registry.page_of(uri) if uri else f"{run.resources.home.mlflow_ui}/#/models/{run.file.name}"
    return {"registered": len(uris), "mlflow": dg.MetadataValue.url(page)} | ({"direction": uri} if uri else {})


@directions.publish
def register_directions(run: Run, directions: Directions) -> dict[str, Any]:
    if run.validate("directions", directions_are_usable).failures:
        return {}
    return aliased(run, "directions", directions)
