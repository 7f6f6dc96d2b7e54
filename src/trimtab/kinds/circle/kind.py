"""A circle study's assets, and all else that the pipeline needs to know about it."""

from collections.abc import Sequence
from pathlib import Path

from trimtab.core.errors import BadInput
from trimtab.data.splitting import SPLITS
from trimtab.graph.asset import VERDICT_FIELDS, Asset, Registration, fields
from trimtab.graph.call import Call, call
from trimtab.graph.estimate import SHORT_PROMPT_TOKENS, Cost, DataSize
from trimtab.graph.kind import ChosenDirection, KindAssets, StudyKind
from trimtab.graph.needs import DataNeeds
from trimtab.graph.shared import SharedAssets
from trimtab.kinds.circle import fit
from trimtab.kinds.circle.evaluate import circle_verdict
from trimtab.kinds.circle.labels import require_every_label
from trimtab.kinds.circle.length import places_by_length
from trimtab.kinds.circle.spec import Circle, Turning
from trimtab.kinds.circle.turn import TEXTS_READ, TURN, turn
from trimtab.kinds.circle.turn_scores import KL_PROMPTS, KL_TOKENS, OTHER_STEPS, require_answerable, turn_scores
from trimtab.kinds.circle.unordered import require_room_for_words, unordered_planes
from trimtab.kinds.steer.data_assets import neutral_assets
from trimtab.stages.defaults import checked_layers, middle_layers
from trimtab.stages.model import Model

_QUESTION_TOKENS = 6


def _candidates(given: Sequence[int] | None, model: Model) -> list[int]:
    return checked_layers(given or middle_layers(model.depth), model.depth, "circle.layers")


def _require_layer(layer: int, model: Model) -> None:
    checked_layers([layer], model.depth, "circle.turn.layer")


def _planes(spec: Circle, shared: SharedAssets, candidates: Call[list[int]]) -> Asset[fit.Planes]:
    splits = (shared.train, shared.activations, shared.select, shared.select_activations)
    planes = Asset(
        "planes",
        call(fit.planes, *splits, cyclic=spec.cyclic, candidates=candidates),
        "A plane for each layer, found without the order of the labels, and the one that is chosen on select.",
        doing="Looking for a circle at each layer",
        show=fields("chosen", "layers"),
        registration=Registration(chosen=fit.chosen_name),
    )
    planes.require(_candidates, spec.layers, shared.model)
    for split in (shared.train, shared.select):
        planes.require(require_every_label, split, spec.order)
    return planes


def _controls(spec: Circle, shared: SharedAssets, candidates: Call[list[int]]) -> Asset:
    splits = (shared.train, shared.select)
    controls = Asset(
        "unordered_planes",
        call(unordered_planes, shared.model, *splits, spec.order, spec.unordered, spec.cyclic, candidates),
        "A plane for each list of control words, which take the labels' place in the same texts.",
        doing="Looking for circles among unrelated words, for comparison",
        gpu=True,
        show=fields("layers"),
    )
    for split in splits:
        controls.require(require_room_for_words, shared.model, split, spec.order, spec.unordered)
    return controls


def _turn(spec: Circle, turning: Turning, shared: SharedAssets, planes: Asset[fit.Planes]) -> Asset:
    fitting = call(
        turn,
        model=shared.model,
        planes=planes,
        train=shared.train,
        activations=shared.activations,
        fitted_rows=shared.fitted_rows(),
        order=spec.order,
        question=turning.question,
        steps=spec.steps,
        layer=turning.layer,
        placebos=turning.placebos,
        seed=shared.seed,
    )
    about = "The edit that turns each label round the circle, and the random planes that it is compared with."
    edit = Asset(
        TURN, fitting, about, doing="Fitting the edit that turns the circle", gpu=True, show=fields("layer", "steps")
    )
    edit.require(require_answerable, shared.model, shared.train, spec.order, turning.question)
    if turning.layer is not None:
        edit.require(_require_layer, turning.layer, shared.model)
    return edit


def _turn_scores(spec: Circle, turning: Turning, shared: SharedAssets, edit: Asset, neutral: Asset) -> Asset:
    asking = (spec.order, turning.question, turning.offset, turning.examples)
    scores = Asset(
        "turn_scores",
        call(turn_scores, shared.model, edit, shared.heldout, neutral, *asking),
        "How many of the model's answers follow the turn on held-out texts, beside random planes, and its KL.",
        doing="Testing whether the model's answers follow the turn",
        gpu=True,
        show=fields("answered", "followed", "kl"),
    )
    scores.require(require_every_label, shared.heldout, spec.order)
    scores.require(require_answerable, shared.model, shared.heldout, spec.order, turning.question)
    return scores


def build(spec: Circle, shared: SharedAssets) -> KindAssets:
    """Declare the planes and their verdict, with the control words and the turn if the study asks for them."""
    if shared.needs.labels == "two":
        raise BadInput(
            "`circle` needs many labels, and another section of this study needs two classes. Give each a study of "
            "its own."
        )
    candidates = call(_candidates, spec.layers, shared.model)
    planes = _planes(spec, shared, candidates)
    by_length = Asset(
        "places_by_length",
        call(places_by_length, shared.model, planes, shared.train, shared.activations),
        "A control that predicts each example's place in the chosen plane from its length and position alone.",
        doing="Checking whether the length of a text explains the circle",
    )
    frozen: list[Asset] = [planes, by_length]
    shown: list[Asset] = [planes]
    others: list[Asset] = []
    controls = turned = None
    if spec.unordered:
        controls = _controls(spec, shared, candidates)
        frozen.append(controls)
    if spec.turn:
        neutral = neutral_assets(spec.turn.neutral, "circle.turn.neutral", KL_TOKENS, shared)
        edit = _turn(spec, spec.turn, shared, planes)
        turned = _turn_scores(spec, spec.turn, shared, edit, neutral.heldout)
        frozen.append(edit)
        shown += [edit, turned]
        others.append(neutral.select)

    heldout = (shared.heldout, shared.heldout_activations)
    verdict = Asset(
        "circle_verdict",
        call(circle_verdict, shared.model, planes, by_length, controls, turned, *heldout, spec, shared.seed),
        "The given order against every other, in the chosen plane and on held-out texts.",
        doing="Testing the circle on held-out texts",
        gpu=bool(controls),
        show=VERDICT_FIELDS,
    )
    verdict.require(require_every_label, shared.heldout, spec.order)
    if controls:
        verdict.require(require_room_for_words, shared.model, shared.heldout, spec.order, spec.unordered)
    return KindAssets(
        verdict=verdict, frozen=frozen, direction=ChosenDirection(planes), canary=None, shown=shown, others=others
    )


def estimate(spec: Circle, size: DataSize) -> Cost:
    """Each list of words is one more pass over the data. An edited pass takes about half of the model's depth."""
    tokens = (1 + len(spec.unordered)) * size.all_examples * size.example_tokens
    if spec.turn:
        edits = spec.turn.placebos + min(len(spec.order), OTHER_STEPS)
        asked = min(spec.turn.examples, size.examples["heldout"]) * (1 + edits / 2)
        texts = min(TEXTS_READ, size.examples["train"]) + asked
        tokens += texts * (size.example_tokens + _QUESTION_TOKENS) + 3 * KL_PROMPTS * (SHORT_PROMPT_TOKENS + KL_TOKENS)
    return Cost(tokens=tokens, cached_splits=SPLITS)


CIRCLE = StudyKind(
    "circle",
    Circle,
    build,
    title="Circle",
    estimate=estimate,
    needs=lambda spec, study: DataNeeds(labels="any"),
    template=Path(__file__).with_name("section.html"),
    charts="trimtab.kinds.circle.charts",
)
