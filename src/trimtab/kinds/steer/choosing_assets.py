"""The assets that lead to the frozen edit and its controls. None of them is made from held-out rows."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from trimtab.core.artifact import Artifact
from trimtab.data_contracts.tensors import directions_contract
from trimtab.evaluate.arms import Outputs
from trimtab.evaluate.readout import readout
from trimtab.graph.asset import PART, Asset, Registration, fields
from trimtab.graph.call import Call, call
from trimtab.graph.shared import SharedAssets
from trimtab.kinds.steer import preconditions
from trimtab.kinds.steer.answering import Answering, AnswerTest, answer_test_for, answering_rule
from trimtab.kinds.steer.controls import Placebos, placebos
from trimtab.kinds.steer.data_assets import NeutralAssets
from trimtab.kinds.steer.given_assets import DIRECTION_FIELDS
from trimtab.kinds.steer.learned_controls import learned_placebos
from trimtab.kinds.steer.learning import TrainedEdits
from trimtab.kinds.steer.learning_assets import learning_assets
from trimtab.kinds.steer.measure import orientation_of
from trimtab.kinds.steer.origins import Origins, sizes_of
from trimtab.kinds.steer.page import trade_off_image
from trimtab.kinds.steer.plan import Plan, layout_of, plan_for
from trimtab.kinds.steer.post_ablation import post_ablation_probes
from trimtab.kinds.steer.robustness import Stability, dose_response, stability
from trimtab.kinds.steer.room import unmatched_pattern
from trimtab.kinds.steer.selection import Choice, choice, chosen_name
from trimtab.kinds.steer.settings import SteeringStudy
from trimtab.kinds.steer.spec import Steer
from trimtab.kinds.steer.sweep import Searching, Sweep, explore_part, searching_for, sweep
from trimtab.methods.forms import Extraction
from trimtab.stages.directions import Directions, directions, head_directions
from trimtab.stages.model import Model

CHOSEN_ALIAS = "chosen"
"""The alias of the chosen direction in MLflow."""


@dataclass(frozen=True, kw_only=True)
class ChoosingAssets:
    plan: Call[Plan]
    searching: Call[Searching]
    directions: Asset[Directions]
    sweep: Asset[Sweep]
    answer_test: Call[AnswerTest]
    answering: Asset[Answering]
    unmatched: Call[list[str]]
    """A warning if the scorer's pattern matches none of the data's positive replies."""
    choice: Asset[Choice]
    placebos: Asset[Placebos]
    dose: Asset[Outputs]
    stability: Asset[Artifact[Stability]] | None
    """Only directions that are fitted here, and not trained, have it."""
    trained: Asset[TrainedEdits] | None
    shown: list[Asset]
    """Further assets about the chosen direction, for the report."""


def _heads_per_block(model: Model) -> int:
    return model.result.heads


def _width_of_directions(model: Model, how: Extraction) -> int:
    return model.result.heads * model.result.head_size if how.heads else model.width


def _fitted_directions(study: SteeringStudy, shared: SharedAssets) -> Asset[Directions]:
    how = study.extract
    about = "A direction for each layer and position, each registered in MLflow. Those that are zero are dropped."
    if not how.heads:
        return Asset(
            "directions",
            call(directions, shared.activations, how),
            about,
            doing="Finding a direction at each layer",
            show=DIRECTION_FIELDS,
        )
    fit = call(head_directions, shared.train, shared.activations, how, call(_heads_per_block, shared.model))
    fitted = Asset("directions", fit, about, doing="Finding a direction at each layer", show=DIRECTION_FIELDS)
    fitted.require(preconditions.the_heads_exist, shared.model, study.model.id, how.heads)
    return fitted


def _candidate_directions(study: SteeringStudy, shared: SharedAssets, origins: Origins) -> Asset[Directions]:
    candidates = origins.directions or _fitted_directions(study, shared)
    candidates.registration = Registration()
    candidates.contract(
        "directions_are_usable",
        "The directions are finite, of the model's width, and not all zero.",
        call(directions_contract, candidates, call(_width_of_directions, shared.model, study.extract)),
    )
    return candidates


def _require_a_possible_search(
    swept: Asset[Sweep], study: SteeringStudy, shared: SharedAssets, origins: Origins, searching: Call[Searching]
) -> None:
    swept.require(preconditions.there_are_prompts_to_judge_on, shared.select, shared.heldout)
    swept.require(plan_for, origins.steer, shared.model, call(layout_of, shared.judged_set))
    swept.require(preconditions.the_search_is_not_too_large, study, searching)
    swept.require(Searching.space, searching, origins.stand_ins)


def _about_the_direction(
    study: SteeringStudy, shared: SharedAssets, chosen: Asset[Choice], is_fitted: bool
) -> list[Asset]:
    in_words = Asset(
        "choice_readout",
        call(readout, shared.model, chosen, call(chosen_name, chosen), ["the behaviour"]),
        "The tokens that the chosen direction promotes, and the neurons that align best with it.",
        doing="Finding the words and neurons that go with the direction",
        gpu=True,
        show=fields("rows"),
    )
    # The probes need labelled select rows, which a study on `prompts` does not have.
    if not is_fitted or not study.steering.ablates or study.prompts:
        return [in_words]
    probes = Asset(
        "leftover",
        call(post_ablation_probes, shared.model, chosen, shared.train, shared.activations, shared.select),
        "What new probes still read of the concept, at later layers of the ablated model.",
        doing="Checking how much of the concept the edit leaves behind",
        gpu=True,
        show=fields("layers"),
    )
    return [in_words, probes]


def _answering_asset(steer: Steer, shared: SharedAssets, origins: Origins, test: Call[AnswerTest]) -> Asset[Answering]:
    return Asset(
        "answering_rule",
        call(
            answering_rule,
            model=shared.model,
            train=origins.train,
            select=shared.select,
            test=test,
            wanted=steer.answering,
            sign=steer.sign,
            orientation=call(orientation_of, origins.measure),
            sizes=call(sizes_of, origins.steer),
            tolerance=steer.tolerances.answering,
        ),
        "Whether the edited model must still answer its prompts. It must if the data's own replies answer theirs.",
        doing="Checking whether the data's replies answer their prompts",
        gpu=True,
        show=fields("applies", "reason"),
    )


def _choice_asset(choose: Call[Choice], among: Asset[Directions] | None) -> Asset[Choice]:
    """`among` holds the chosen direction, if that is registered already."""
    return Asset(
        "choice",
        choose,
        "The frozen edit: the finalist within the KL budget that does best on generated text.",
        doing="Choosing the best edit by the replies that it gives",
        gpu=True,
        show=fields("chosen", "reason", "finalists"),
        registration=Registration(chosen_name, CHOSEN_ALIAS, among=among),
    )


def choosing_assets(
    study: SteeringStudy, shared: SharedAssets, origins: Origins, neutral: NeutralAssets
) -> ChoosingAssets:
    steer = study.steering
    plan = call(
        plan_for, origins.steer, shared.model, call(layout_of, shared.select), call(orientation_of, origins.measure)
    )
    searching = call(searching_for, steer, shared.model, shared.seed)
    on_select: dict[str, Any] = {
        "model": shared.model,
        "select": shared.select,
        "neutral": neutral.select,
        "plan": plan,
    }
    candidates = _candidate_directions(study, shared, origins)

    swept = Asset(
        "sweep",
        call(sweep, directions=candidates, searching=searching, **on_select),
        "Behaviour against KL, for candidate layers and strengths.",
        doing="Trying layers and strengths",
        gpu=True,
        show=fields("search", "directions_tried", "budget", "points"),
    )
    swept.shard(explore_part, **swept.make.arguments, part=PART)
    _require_a_possible_search(swept, study, shared, origins, searching)

    answer_test = call(answer_test_for, origins.steer, shared.select)
    answering = _answering_asset(steer, shared, origins, answer_test)
    unmatched = call(unmatched_pattern, steer.behaviour, origins.train, shared.select)
    choose = partial(
        call,
        choice,
        tolerances=steer.tolerances,
        answering=answering,
        answer_test=answer_test,
        least_room=steer.least_room,
        unmatched=unmatched,
        gate=origins.gate,
        rows=shared.fitted_rows(neutral.select),
    )
    draw = {"count": steer.placebos, "seed": shared.seed}
    trained = None
    if steer.learn:
        learning = learning_assets(steer, shared, candidates, swept, choose(sweep=swept, **on_select), on_select)
        trained, on_select = learning.trained, on_select | {"plan": learning.plan}
        chosen = _choice_asset(choose(sweep=learning.sweep, **on_select), among=None)
        make_controls = call(
            learned_placebos, trained=trained, sweep=swept, choice=chosen, ask=steer.ask, **draw, **on_select
        )
    else:
        chosen = _choice_asset(choose(sweep=swept, **on_select), among=candidates)
        searched = {"activations": shared.activations, "directions": candidates, "sweep": swept}
        make_controls = call(placebos, choice=chosen, **searched, **draw, **on_select)
    chosen.also_show(trade_off_image, swept, chosen)
    chosen.require(preconditions.the_judge_has_room_for_select_prompts, shared.model, origins.steer, shared.select)

    controls = Asset(
        "placebos",
        make_controls,
        "Random directions that were given the same search, the same KL budget and any training of the real one.",
        doing="Giving random directions the same search, for comparison",
        gpu=True,
        show=fields("search", "seed"),
    )
    dose = Asset(
        "dose_response",
        call(dose_response, choice=chosen, **on_select),
        "Replies to select prompts at other strengths, through zero into negative ones.",
        doing="Trying the edit at other strengths",
        gpu=True,
        show=fields("replies"),
    )

    is_fitted = origins.directions is None
    refits = None
    if is_fitted and not steer.learn:
        refits = Asset(
            "stability",
            call(stability, shared.train, shared.activations, chosen, shared.seed),
            "How close the chosen direction stays when the training groups are resampled.",
            doing="Checking how much the direction depends on the examples",
            show=fields("cosine"),
        )
    return ChoosingAssets(
        plan=plan,
        searching=searching,
        directions=candidates,
        sweep=swept,
        answer_test=answer_test,
        answering=answering,
        unmatched=unmatched,
        choice=chosen,
        placebos=controls,
        dose=dose,
        stability=refits,
        trained=trained,
        shown=_about_the_direction(study, shared, chosen, is_fitted),
    )
