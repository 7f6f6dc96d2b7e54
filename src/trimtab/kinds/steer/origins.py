"""Where a steering study's directions and data come from, and what is done with its edit once that is chosen."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trimtab.core.artifact import Artifact
from trimtab.core.edit import Gate
from trimtab.data.rows import read_chat
from trimtab.data.spec import NO_TRAIN
from trimtab.graph.asset import Asset, fields
from trimtab.graph.call import Call, call
from trimtab.graph.shared import SharedAssets
from trimtab.kinds.features.kind import FEATURES, FeatureAssets
from trimtab.kinds.steer import stand_ins
from trimtab.kinds.steer.gate import fitted_gate
from trimtab.kinds.steer.given_assets import DIRECTION_FIELDS, given_directions, imported_asset, reuse_assets
from trimtab.kinds.steer.measure import BehaviourMeasure, behaviour_measure, with_defaults, with_defaults_if_known
from trimtab.kinds.steer.persona_assets import scorer_of_the_trait
from trimtab.kinds.steer.screening import SAMPLES, ScreeningResult, require_replies, screening
from trimtab.kinds.steer.screening_spec import Screening
from trimtab.kinds.steer.selection import Choice
from trimtab.kinds.steer.settings import SteeringStudy
from trimtab.kinds.steer.spec import Sizes, Steer
from trimtab.kinds.steer.sweep import Searching
from trimtab.methods.scorers import Scorer
from trimtab.methods.scorers.length import Length
from trimtab.model.spec import ModelLocation
from trimtab.stages.architecture import architecture
from trimtab.stages.directions import Directions
from trimtab.stages.model import checkpoint
from trimtab.stages.sets import RowSet, SideTable, TrainSplit


@dataclass(frozen=True)
class Origins:
    """What a steering study starts from, besides the assets that all sections share."""

    directions: Asset[Directions] | None
    """The candidate directions, or None where they are to be fitted to the contrast set."""
    gate: Call[Gate] | None
    """The probe that decides whether the edit acts, if the study asks for one."""
    train: Asset[TrainSplit] | None
    """None for a study that has only `prompts`."""
    measure: Asset[BehaviourMeasure]
    steer: Call[Steer]
    """The `steer` section, with the scorer and the length of replies filled in where it leaves them to the data."""
    stand_ins: Call[Directions]
    """Directions that act where the candidates will, and that are known without the model's weights."""


def side_tables(study: SteeringStudy) -> dict[str, SideTable]:
    """The fine-tuning samples to screen, if the study names any."""
    if not (study.screen and study.screen.samples):
        return {}
    return {SAMPLES: SideTable(partial(read_chat, [study.screen.samples], NO_TRAIN))}


def _with_behaviour(steer: Steer, behaviour: Scorer) -> Steer:
    return steer.model_copy(update={"behaviour": behaviour})


def _as_directions(features: Directions) -> Directions:
    return features


def _candidates(study: SteeringStudy, shared: SharedAssets) -> tuple[Asset[Directions] | None, Call[Directions]]:
    """The candidate directions if they are not to be fitted, and the stand-ins for the candidates."""
    model, steer = shared.model, study.steering
    if study.direction:
        files = imported_asset(study.direction)
        directions = given_directions(study.direction, shared, files, ablate=steer.edit == "ablate")
        if files:
            return directions, call(stand_ins.for_imported, model, steer, files)
        return directions, call(stand_ins.for_given, model, steer, study.direction)
    if study.features:
        section: FeatureAssets = shared.section(FEATURES)
        about = "The decoder vectors of the dictionary's best features. Each is registered in MLflow."
        directions = Asset(
            "directions",
            call(_as_directions, section.features),
            about,
            doing="Taking directions from the best features",
            show=DIRECTION_FIELDS,
        )
        return directions, call(stand_ins.for_features, model, steer, section.dictionary)
    return None, call(stand_ins.for_fitted, model, steer, study.extract)


def origins_of(study: SteeringStudy, shared: SharedAssets, neutral_set: Asset[RowSet]) -> Origins:
    """Declare what the study starts from. No row of the gate's may be a held-out row of `neutral_set`."""
    directions, standing_in = _candidates(study, shared)
    gate = fitted_gate(study.steering.gate, shared, neutral_set) if study.steering.gate else None
    steer: Steer | Call[Steer] = study.steering
    if study.persona and not study.steering.behaviour:
        steer = call(_with_behaviour, study.steering, scorer_of_the_trait(study.persona, shared))
    names_a_scorer = bool(study.persona or study.steering.behaviour)
    scorer = study.steering.behaviour
    train = shared.train if shared.contrast_set else None
    measure = Asset(
        "behaviour_measure",
        call(
            behaviour_measure,
            model=shared.model,
            train=train,
            select=shared.select,
            reply_tokens=study.steering.sizes.reply_tokens,
            needs_a_scorer=not names_a_scorer,
            length=scorer if isinstance(scorer, Length) and not study.direction else None,
        ),
        "The length of generated replies, and a scorer fitted to the data's replies if the study names none.",
        doing="Setting up how the behaviour is measured",
        show=fields("reply_tokens", "check"),
    )
    completed = call(with_defaults_if_known if names_a_scorer else with_defaults, steer, measure)
    return Origins(directions, gate, train, measure, completed, standing_in)


def sizes_of(steer: Steer) -> Sizes:
    return steer.sizes


def reply_tokens_of(steer: Steer) -> int:
    return steer.sizes.reply_limit


def _screening_asset(
    screen: Screening, study: SteeringStudy, shared: SharedAssets, origins: Origins, choice: Asset[Choice]
) -> Asset[Artifact[ScreeningResult]]:
    checkpoints = [call(checkpoint, shared.model, study.model, ModelLocation(id=name)) for name in screen.checkpoints]
    names_shown = [Path(name).name if Path(name).is_absolute() else name for name in screen.checkpoints]
    screened = Asset(
        "screening",
        call(
            screening,
            model=shared.model,
            choice=choice,
            sets=shared.side_sets,
            heldout=shared.heldout,
            checkpoints=checkpoints,
            names=names_shown,
            tokens=call(reply_tokens_of, origins.steer),
        ),
        "How far each fine-tuning sample would push the trait, and how far each checkpoint has moved.",
        doing="Screening the fine-tuning samples and checkpoints for the trait",
        gpu=True,
        show=fields("checkpoints"),
    )
    if screen.samples:
        screened.require(require_replies, shared.side_sets)
    for fine_tune in checkpoints:
        screened.require(architecture, fine_tune)
    return screened


def add_after_choice(
    study: SteeringStudy, shared: SharedAssets, origins: Origins, choice: Asset[Choice], searching: Call[Searching]
) -> list[Asset]:
    """Require that the chosen edit can be exported as the study asks, and give further assets for the report."""
    if study.export:
        choice.require(
            stand_ins.require_exportable, shared.model, study.steering, study.export, origins.stand_ins, searching
        )
    screened = [_screening_asset(study.screen, study, shared, origins, choice)] if study.screen else []
    return [*screened, *reuse_assets(shared)]
