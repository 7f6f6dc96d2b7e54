"""A steering study's assets, and all else that the pipeline needs to know about it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

from trimtab.core.artifact import Artifact
from trimtab.core.edit import EDIT_FILE
from trimtab.graph.asset import Asset, assets_behind
from trimtab.graph.call import call
from trimtab.graph.kind import ChosenDirection, KindAssets, Retesting, StudyKind
from trimtab.graph.needs import DataNeeds, StudySettings
from trimtab.graph.shared import SharedAssets
from trimtab.kinds.steer.choosing_assets import ChoosingAssets, choosing_assets
from trimtab.kinds.steer.criteria import rules_for
from trimtab.kinds.steer.data_assets import NeutralAssets, evaluation_tables, neutral_assets
from trimtab.kinds.steer.durability import durability_of_the_edit
from trimtab.kinds.steer.estimate import estimate
from trimtab.kinds.steer.evaluating_assets import evaluating_assets
from trimtab.kinds.steer.groups_needed import groups_needed
from trimtab.kinds.steer.origins import add_after_choice, origins_of, reply_tokens_of, side_tables
from trimtab.kinds.steer.page import steering_page
from trimtab.kinds.steer.replay import comparisons
from trimtab.kinds.steer.retesting import choice_for_another_model
from trimtab.kinds.steer.settings import SteeringStudy
from trimtab.kinds.steer.smallest_effect import SmallestEffect
from trimtab.kinds.steer.spec import Evaluate, Steer
from trimtab.methods.scorers.axbench import judges_of


@dataclass(frozen=True, kw_only=True)
class SteerAssets(KindAssets):
    """The section's assets, with those that a `finetune` or `heal` section builds on."""

    neutral: NeutralAssets
    choosing: ChoosingAssets
    smallest_effect: Asset[SmallestEffect]


def needs(steer: Steer, settings: StudySettings) -> DataNeeds:
    study = cast(SteeringStudy, settings)
    return DataNeeds(
        labels="two",
        generates=True,
        reply_tokens=steer.sizes.reply_limit,
        request=steer.ask,
        prompts_of_both_classes=True,
        site=study.extract.site,
        side_tables=evaluation_tables(study.evaluate) | side_tables(study),
    )


def _has_judge(steer: Steer) -> bool:
    return steer.judge is not None or bool(judges_of(steer.behaviour))


def _settings_for_the_page(steer: Steer, evaluate: Evaluate) -> dict[str, Any]:
    return {
        "edit": steer.edit,
        "goal": steer.goal,
        "ask": steer.ask,
        "scope": steer.scope,
        "kl_limit": rules_for(steer, evaluate).kl_limit,
        "benchmark": evaluate.benchmark.name if evaluate.benchmark else None,
        "rewordings": evaluate.rewordings,
    }


def _changes(scores: Asset, accepted: Mapping[Asset, Artifact], tonight: Mapping[Asset, Artifact]) -> Iterator[str]:
    if accepted[scores].record["arguments"]["scorers"] != tonight[scores].record["arguments"]["scorers"]:
        yield "the judge or scorers"


def build(steer: Steer, shared: SharedAssets) -> SteerAssets:
    study = cast(SteeringStudy, shared.study)
    own_scorers = [source.scorer for source in study.evaluate.prompt_sets.values()]
    for scorer in filter(None, [steer.behaviour, steer.final_judge, *own_scorers]):
        shared.uses_scorer(scorer)

    neutral = neutral_assets(study.neutral, "neutral", steer.sizes.kl_tokens, shared)
    origins = origins_of(study, shared, neutral.rows)
    choosing = choosing_assets(study, shared, origins, neutral)
    evaluating = evaluating_assets(study, shared, origins, neutral, choosing)
    after_choice = add_after_choice(study, shared, origins, choosing.choice, choosing.searching)

    reply_tokens = call(reply_tokens_of, origins.steer)
    has_judge = call(_has_judge, origins.steer)
    page = call(
        steering_page,
        verdict=evaluating.verdict,
        directions=choosing.directions,
        sweep=choosing.sweep,
        choice=choosing.choice,
        stability=choosing.stability,
        gate=next(iter(assets_behind(origins.gate)), None),
        placebos=choosing.placebos,
        heldout=evaluating.heldout,
        scores=evaluating.scores,
        has_judge=has_judge,
        trained=choosing.trained,
    )
    how_it_is_judged: list[Asset] = [origins.measure, choosing.answering, evaluating.smallest_effect]
    durability = durability_of_the_edit(study, shared, choosing)
    return SteerAssets(
        neutral=neutral,
        choosing=choosing,
        smallest_effect=evaluating.smallest_effect,
        verdict=evaluating.verdict,
        frozen=[choosing.choice, choosing.placebos, choosing.dose, *how_it_is_judged],
        direction=ChosenDirection(choosing.choice),
        canary=evaluating.canary,
        groups_needed=groups_needed(study, shared),
        shown=[origins.measure, *choosing.shown, *evaluating.shown, *after_choice, *durability],
        warnings=[choosing.unmatched],
        scores=evaluating.scores,
        page=page,
        about=_settings_for_the_page(steer, study.evaluate) | {"judged": has_judge, "reply_tokens": reply_tokens},
        mlflow_files={choosing.choice: EDIT_FILE},
        replay=partial(comparisons, shared, neutral, choosing, evaluating),
        changes=partial(_changes, evaluating.scores),
        retesting=Retesting(
            measured_again=[choosing.dose],
            carried_over={choosing.choice: partial(call, choice_for_another_model, shared.model)},
        ),
    )


STEER = StudyKind(
    "steer",
    Steer,
    build,
    title="Steer",
    estimate=estimate,
    needs=needs,
    template=Path(__file__).with_name("section.html"),
    charts="trimtab.kinds.steer.charts",
    main_settings={"kl_budget": "kl_budget"},
    metric_prefix="",
)
