"""Turn a study's graph into that of a retest, which evaluates the study's frozen choices on another model.

Only the evaluation is made anew. Every other asset is taken from the original result, so nothing is fitted or chosen.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trimtab.core.artifact import Artifact
from trimtab.core.errors import BadInput
from trimtab.core.result import Result
from trimtab.evaluate.model_results import ResultOnModel
from trimtab.evaluate.nights import worse_figures
from trimtab.graph.asset import Asset, Metadata, fields, with_upstream
from trimtab.graph.call import Call, call
from trimtab.graph.kind import KindAssets, StudyKind
from trimtab.graph.original import Original, Retest, read_original, require_assets, require_the_same_shape
from trimtab.graph.standing_edit import StandingEdit
from trimtab.graph.study_graph import RetestAssets, StudyGraph
from trimtab.model.spec import ModelSpec
from trimtab.stages.model import Model
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.train.fit import Adapter, require_no_adapter

RETEST = "retest"

_TAKING = "Taking what was fitted and chosen from the original result"


class RetestResult(Result):
    original: ResultOnModel
    retested: ResultOnModel
    worse: list[str]
    """A sentence for each tracked figure that is significantly worse than it was on the original model."""


@stage(role="report")
def beside_the_original(
    ctx: StageContext,
    folder: Path,
    first: Original,
    study: str,
    model: str,
    under: str | None,
    sections: Sequence[str],
    before: dict[str, Artifact],
    after: dict[str, Artifact],
) -> RetestResult:
    """`before` and `after` are the verdicts on the original model and on this one, by the key of their section."""
    original = ResultOnModel.of(first.result.model, first.result.study, [(key, before[key].result) for key in sections])
    retested = ResultOnModel.of(model, study, [(key, after[key].result) for key in sections], under)
    worse = [sentence for key in sections for _, sentence in worse_figures(before[key].result, after[key].result)]
    return RetestResult(original=original, retested=retested, worse=worse)


def _study_name(ctx: StageContext) -> str:
    return ctx.study


def _both_verdicts(compared: Artifact[RetestResult]) -> Metadata:
    results = (compared.result.original, compared.result.retested)
    return {
        "verdicts": [{"model": one.model, "verdict": one.outcome} for one in results],
        "worse": compared.result.worse,
    }


@dataclass(frozen=True, eq=False)
class _Stored(Call[Any]):
    """The call that opens an artifact of the original result. It gives the class that the asset always gives."""

    kind: type[Artifact]

    @property
    def gives(self) -> type[Artifact]:
        return self.kind


def _stored(first: Asset[Original], asset: Asset) -> Call[Any]:
    name, kind = asset.name, asset.gives

    def opened(ctx: StageContext, first: Original) -> Artifact:
        return ctx.store.open(kind, first.result.assets[name])

    return _Stored(opened, {"first": first}, "ctx", kind)


def _role_of(asset: Asset) -> str | None:
    return asset.make.stage.role if asset.make.stage else None


def _made_anew(graph: StudyGraph, sections: Collection[KindAssets]) -> set[Asset]:
    """The models, and the assets that lead from them to a verdict or a canary with no fit or choice on the way."""
    measured_again = {asset for section in sections for asset in section.retesting.measured_again}

    def is_fixed(asset: Asset) -> bool:
        return asset not in measured_again and (asset.source or asset in graph.frozen or _role_of(asset) == "fit")

    anew = {asset for asset in graph.assets.values() if issubclass(asset.gives, Model | StandingEdit)}
    ends = [asset for section in sections for asset in (section.verdict, section.scores, section.canary) if asset]
    for asset in with_upstream(ends, stop_at=is_fixed):
        if not is_fixed(asset) and anew.intersection(asset.inputs):
            anew.add(asset)
    return anew


def _without_other_evaluations(section: KindAssets, anew: Collection[Asset]) -> KindAssets:
    """An evaluation that the verdict does not rest on is not repeated, and must not pass for this model's."""

    def wanted(assets: Sequence[Asset]) -> list[Asset]:
        return [asset for asset in assets if asset in anew or _role_of(asset) != "evaluate"]

    return replace(section, shown=wanted(section.shown), others=wanted(section.others))


def _take_from(first: Asset[Original], asset: Asset, carry_over: Callable[[Call], Call] | None) -> None:
    """Make an asset give the original's artifact. Only the contracts of data remain, since rows must fit this model."""
    stored = _stored(first, asset)
    asset.make = carry_over(stored) if carry_over else stored
    asset.gpu = carry_over is not None
    asset.description = f"From the original result. {asset.description}"
    asset.doing = _TAKING
    asset.contracts = asset.contracts if asset.source else []
    asset.preconditions, asset.shards, asset.more_metadata = [], [], []


def _retested_sections(graph: StudyGraph, retest: Retest) -> dict[StudyKind, KindAssets]:
    """The sections that freeze something. Under an edit, only those that are evaluated with that edit remain."""
    sections = {kind: section for kind, section in graph.sections.items() if section.frozen}
    if standing := graph.shared.standing_edit:
        sections = {kind: section for kind, section in sections.items() if standing in section.verdict.inputs}
        if not sections:
            raise BadInput(f"{retest.study} has no monitor, and only a monitor can be retested under an edit.")
    return sections


def as_a_retest(graph: StudyGraph, retest: Retest, spec: ModelSpec) -> StudyGraph:
    """The retest's graph, which has the sections that freeze something. The given graph's assets are changed."""
    with_frozen = _retested_sections(graph, retest)
    anew = _made_anew(graph, with_frozen.values())
    sections = {kind: _without_other_evaluations(section, anew) for kind, section in with_frozen.items()}
    behind_the_sections = list(StudyGraph.of_sections(graph.shared, sections).assets.values())
    verdicts = {kind.key: section.verdict for kind, section in sections.items()}
    carried_over = {asset: how for one in sections.values() for asset, how in one.retesting.carried_over.items()}
    directions = [section.direction.asset for section in sections.values() if section.direction]

    about = "The result that is retested. Its rows, and all that it fitted and chose, are taken from the store."
    first = Asset(
        "original", call(read_original, retest), about, doing=_TAKING, source=True, show=fields("study", "model")
    )
    before = {key: _stored(first, verdict) for key, verdict in verdicts.items()}
    model = graph.shared.model
    shape_rule = call(require_the_same_shape, spec, model, first, graph.shared.needs.site == "heads")
    model.preconditions.insert(0, shape_rule)
    if any(issubclass(asset.gives, Adapter) for section in sections.values() for asset in section.frozen):
        model.require(require_no_adapter, model, "A retest of a trained adapter")
    for asset in behind_the_sections:
        if asset not in anew:
            _take_from(first, asset, carried_over.get(asset))
        # Only what can be promoted is registered for this model, and not the candidates that it was chosen from.
        if asset.registration:
            asset.registration = replace(asset.registration, among=None) if asset in directions else None

    model_name = spec.adapter or spec.id
    under = retest.edit.study if retest.edit else None
    compare = call(beside_the_original, first, call(_study_name), model_name, under, list(verdicts), before, verdicts)
    compared = Asset(
        RETEST,
        compare,
        "This model's result beside the original model's.",
        doing="Comparing this result with the original one",
        show=_both_verdicts,
    )
    retested = StudyGraph.of_sections(graph.shared, sections)
    retested.add([*behind_the_sections, compared])
    taken = [asset for asset in retested.assets.values() if asset not in (*anew, first, compared)]
    first.require(require_assets, first, [asset.name for asset in taken])
    retested.retest = RetestAssets(first, taken, compared, shape_rule)
    return retested
