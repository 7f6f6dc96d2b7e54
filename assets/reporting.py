"""The report's asset, which every study ends with. It is made from what the study's sections declare."""

from trimtab import __version__
from trimtab.assets.data_files import data_files
from trimtab.assets.registering import registered, registered_adapter
from trimtab.assets.study_run import StudyRun
from trimtab.assets.tries import heldout_use
from trimtab.core.files import Record
from trimtab.evaluate.stored_report import DirectionPlace, Section, Watched
from trimtab.graph.asset import Asset
from trimtab.graph.call import call
from trimtab.graph.kind import ChosenDirection, KindAssets, StudyKind
from trimtab.graph.retesting import as_a_retest
from trimtab.graph.runner import THE_RUN
from trimtab.graph.study_graph import StudyGraph
from trimtab.report import writing
from trimtab.report.rendering import frame_hash
from trimtab.report.writing import Report
from trimtab.resources.run_resources import RunResources
from trimtab.stages.sets import HeldoutSplit
from trimtab.stats.verdict import Verdict
from trimtab.study.contracts import add_contracts
from trimtab.study.loading import StudyFile
from trimtab.study.schema import Study
from trimtab.study.thinking import with_replies_that_fit

REPORT = "report"


def _place_of(run: StudyRun, direction: ChosenDirection | None) -> DirectionPlace | None:
    if direction is None:
        return None
    asset, registration = direction.asset, direction.asset.registration
    assert registration
    name = run.value(direction.name) if direction.name else registration.chosen(run.verified(asset))
    if name not in run.verified(asset).by_name:
        return None
    return DirectionPlace(asset=asset.name, name=name, among=(registration.among or asset).name)


def _watched(run: StudyRun, assets: KindAssets, verdict: Verdict) -> Watched | None:
    if not assets.frozen or verdict.outcome == "nothing_qualifies":
        return None
    tested = run.verified(assets.frozen[0]).as_tested()
    return Watched(identity=tested.identity, strength=tested.strength) if tested else None


def _section(run: StudyRun, kind: StudyKind, assets: KindAssets) -> Section:
    verdict: Verdict = run.verified(assets.verdict).result
    others = [run.verified(asset).result for asset in assets.parts if asset is not assets.verdict]
    return Section(
        outcome=verdict.outcome,
        criteria=verdict.criteria,
        remarks=[remark for result in (verdict, *others) for remark in getattr(result, "remarks", ())],
        summary=verdict.summary(),
        verdict_asset=assets.verdict.name,
        scores_asset=(assets.scores or assets.verdict).name,
        direction=_place_of(run, assets.direction),
        adapter_asset=assets.adapter.name if assets.adapter and verdict.outcome != "nothing_qualifies" else None,
        watched=_watched(run, assets, verdict),
        mlflow_files={asset.name: name for asset, name in assets.mlflow_files.items()},
        metric_prefix=f"{kind.key}_" if kind.metric_prefix is None else kind.metric_prefix,
    )


def _about(run: StudyRun, sections: dict[str, Section]) -> Record:
    """What the report says of the study itself."""
    uris: dict[str, str | None] = {}
    adapters: dict[str, str] = {}
    own_settings: Record = {}
    for kind, assets in run.graph.sections.items():
        own_settings |= run.value(dict(assets.about))
        if assets.direction:
            place = sections[kind.key].direction
            uris[kind.key] = registered(run, assets.direction.asset)[place.name] if place else None
        if assets.adapter and sections[kind.key].adapter_asset:
            adapters[kind.key] = registered_adapter(run, assets.adapter)
    version = next(filter(None, [*adapters.values(), *uris.values()]), None)
    links = run.resources.home.default_addresses.links_of_report(run.file.name, version)
    assert run.data_summary
    if run.file.overrides:
        own_settings["set"] = list(run.file.overrides)
    model = run.ctx.locate(run.study.model)
    if model.spec.adapter:
        own_settings["adapter"] = model.spec.adapter
    return own_settings | {
        "name": run.file.name,
        "description": run.study.description,
        "model": model.spec.id,
        "revision": model.revision,
        "data": run.data_summary.to_json(),
        "data_files": [file.to_json() for file in data_files(run)],
        "directions": uris,
        "adapters": adapters,
        "links": links,
        "seed": run.study.seed,
        "trimtab": __version__,
        "command": run.file.command,
        "file": run.file.settings,
        "path": str(run.file.path),
    }


def _write_report(run: StudyRun, ends: list) -> Report:
    """`ends` are the assets that the report waits for. It reads those, and all that they are made from."""
    graph = run.graph
    own = [asset for asset in graph.assets.values() if asset.name != REPORT]
    assets = {asset.name: run.verified(asset) for asset in own}
    sections = {kind.key: _section(run, kind, declared) for kind, declared in graph.sections.items()}
    checks = {f"{asset.name}.{one.name}": run.validate(asset, one) for asset in own for one in asset.contracts}
    return writing.report(
        run.ctx,
        about=_about(run, sections),
        sections=list(sections.items()),
        assets=assets,
        shown=[asset.name for asset in graph.shown],
        pages=[run.value(declared.page) for declared in graph.sections.values() if declared.page],
        checks=checks,
        consulted=run.consulted(),
        heldout_use=heldout_use(run),
        apart_from_fits=[one.name for one in own if issubclass(one.gives, HeldoutSplit) and one.apart_from is None],
        presentation=[frame_hash(), *(kind.presentation_hash for kind in graph.sections)],
    )


def graph_of(study: Study) -> StudyGraph:
    """A study's whole graph, with its report."""
    graph = StudyGraph.of(study, study.kinds)
    add_contracts(graph, study.contracts)
    if study.retest:
        graph = as_a_retest(graph, study.retest, study.model)
    about = "One HTML file with the verdict first, the same figures as JSON, and tables such as every reply as CSV."
    graph.add([Asset(REPORT, call(_write_report, THE_RUN, graph.ends), about, doing="Writing the report")])
    return graph


def run_of(file: StudyFile, resources: RunResources) -> StudyRun:
    """A run of a study as its files stand now."""
    file = with_replies_that_fit(file)
    return StudyRun(file, graph_of(file.study), resources)
