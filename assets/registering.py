"""Put a study's directions and adapters in MLflow, and record in the ledger what each direction was made from."""

from collections.abc import Iterable
from typing import Any

import dagster as dg

from trimtab.assets.study_run import StudyRun
from trimtab.core.hashing import digest
from trimtab.data.fitted_rows import FittedRows
from trimtab.graph.asset import Asset, with_upstream
from trimtab.resources.adapter_registry import AdapterRegistry
from trimtab.stages.directions import Directions
from trimtab.stages.sets import RowSet
from trimtab.train.fit import Adapter

Sources = dict[str, list[str]]
"""By key in the study, the names and hashes that each model and data set goes by."""


def sources_of(run: StudyRun) -> Sources:
    """All of a study's models and data sets. `trimtab audit --dependents` searches these names."""
    model = run.ctx.locate(run.study.model)
    names = {key: set(known) for key, known in run.data_names.items()}
    for asset in run.graph.assets.values():
        if asset.source and asset.reads and asset is not run.graph.shared.model:
            artifact = run.verified(asset)
            fingerprint = getattr(artifact.result, "fingerprint", artifact.identity)
            paths = [str(path.resolve()) for path in asset.paths]
            names.setdefault(asset.reads[0], set()).update([fingerprint, *paths])
    if run.study.prompts and run.data_summary:
        names["prompts"].add(run.data_summary.fingerprint)
    names["model"] = {model.spec.id, model.fingerprint, model.base.fingerprint}
    names["model"].update(filter(None, [model.revision, model.spec.adapter]))
    names["scorers"] = {name for scorer in run.graph.shared.scorers for name in scorer.models}
    return {key: sorted(known) for key, known in names.items()}


def _read_by(assets: Iterable[Asset], sources: Sources) -> Sources:
    """Those of the study's sources that these assets read."""
    reads = [asset.reads for asset in assets if asset.source]
    if None in reads:
        return sources
    keys = tuple(f"{key}." for own in reads for key in own or ())
    return {key: names for key, names in sources.items() if f"{key}.".startswith(keys)}


def _data_fingerprint(run: StudyRun, asset: Asset) -> str:
    """The fingerprint of the first data set that an asset's arguments lead to."""
    for upstream in with_upstream([asset]):
        if upstream.source and upstream is not run.graph.shared.model:
            fingerprint = getattr(run.verified(upstream).result, "fingerprint", None)
            if fingerprint:
                return fingerprint
    return digest(run.file.settings)


def _fitted_rows(run: StudyRun) -> FittedRows:
    """A direction is registered before one is chosen, so its file names every row that the study may choose on."""
    data_sets = [asset for asset in run.graph.assets.values() if asset.source and issubclass(asset.gives, RowSet)]
    own = [FittedRows.of_data_set(run.verified(asset).rows) for asset in data_sets]
    return FittedRows.union([*own, *(run.verified(files).fitted_on for files in run.graph.shared.imported)])


def _origin(run: StudyRun, asset: Asset) -> dict[str, str]:
    """The tags that say which model and data a version came from."""
    model = run.ctx.locate(run.study.model)
    return {
        "model": model.name,
        "model_revision": model.revision or model.fingerprint,
        "model_fingerprint": model.fingerprint,
        "data_fingerprint": _data_fingerprint(run, asset),
    }


def _register(run: StudyRun, asset: Asset, directions: Directions) -> dict[str, str]:
    origin = _origin(run, asset)
    history = run.resources.home.history(run.file.name)
    sources = _read_by(with_upstream([asset]), sources_of(run))
    history.add_result(directions, [], sources)  # First, so that whatever is registered is safe from `trimtab gc`.
    uris = run.resources.registry.register(run.file.name, asset.name, directions, origin, _fitted_rows(run))
    history.add_result(directions, list(uris.values()), sources)
    return uris


def registered(run: StudyRun, asset: Asset[Directions]) -> dict[str, str]:
    """The MLflow URI of each of an asset's directions, by its name."""
    if asset not in run.uris:
        assert asset.registration
        directions = run.verified(asset)
        among = asset.registration.among
        known = registered(run, among) if among else {}
        if among and known.keys() >= directions.by_name.keys():
            run.uris[asset] = {name: known[name] for name in directions.by_name}
        else:
            run.uris[asset] = _register(run, asset, directions)
    return run.uris[asset]


def publish_directions(run: StudyRun, asset: Asset[Directions]) -> dict[str, Any]:
    """Register an asset's directions and give the chosen one its alias. The result is metadata for Dagster."""
    if not asset.registration or run.failures(asset):
        return {}
    uris = registered(run, asset)
    registry = run.resources.registry
    chosen = uris.get(asset.registration.chosen(run.verified(asset)) or "")
    if asset.registration.alias:
        registry.point(run.file.name, asset.registration.alias, chosen)
    addresses = run.resources.home.addresses
    page = addresses.version(chosen) if chosen else addresses.model(run.file.name)
    shown = {"registered": len(uris), "mlflow": dg.MetadataValue.url(page)}
    return shown | {"direction": chosen} if chosen else shown


def publish_adapter(run: StudyRun, asset: Asset) -> dict[str, Any]:
    """Log an asset that is a trained adapter, with its curves. The result is metadata for Dagster."""
    if not issubclass(asset.gives, Adapter) or run.failures(asset) or not run.verified(asset).peft_files:
        return {}
    registry = AdapterRegistry(run.resources.home)
    logged = registry.log_adapter(run.file.name, asset.name, run.verified(asset))
    page = run.resources.home.addresses.run(logged.experiment_id, logged.source_run_id)
    return {"mlflow": dg.MetadataValue.url(page)}


def registered_adapter(run: StudyRun, asset: Asset[Adapter]) -> str:
    """The MLflow URI of the adapter that a section stands for."""
    registry = AdapterRegistry(run.resources.home)
    return registry.register_adapter(run.file.name, asset.name, run.verified(asset), _origin(run, asset))
