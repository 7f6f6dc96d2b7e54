"""A world study's assets, and all else that the pipeline needs to know about it."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from trimtab.core.example import Example
from trimtab.data.splitting import SPLITS
from trimtab.data_contracts.rows import rows_contract
from trimtab.graph.asset import VERDICT_FIELDS, Asset, Metadata, fields
from trimtab.graph.call import Call, call
from trimtab.graph.estimate import Cost, DataSize, ShownExample
from trimtab.graph.groups_needed import GroupsNeeded, TestedRows, rows_of
from trimtab.graph.kind import KindAssets, StudyKind
from trimtab.graph.needs import DataNeeds
from trimtab.graph.shared import SharedAssets
from trimtab.graph.step_names import READING, SAVING_CANARIES
from trimtab.kinds.world.choice import world_edit
from trimtab.kinds.world.evaluate import world_canary, world_verdict
from trimtab.kinds.world.fit import MOST_LAYERS, layers_of, world_probes
from trimtab.kinds.world.labelled_games import labelled_games
from trimtab.kinds.world.preconditions import refuse, require_vocabulary, usable_sequences
from trimtab.kinds.world.sequence_files import read_sequences
from trimtab.kinds.world.spec import World
from trimtab.kinds.world.training_games import training_games
from trimtab.model.tokens import Encoder
from trimtab.stages.model import Model
from trimtab.stages.sets import RowSet, Split, Tabular, stored_rows
from trimtab.stages.stage_context import StageContext
from trimtab.stats.verdict import FEWEST_GROUPS, GROUPS
from trimtab.train.pretraining import Weights, model_with, pretrained_weights, require_pretrainable

_PREVIEW_ROWS = 8


def _key_of_the_rows(spec: World) -> str:
    return "world.othello" if spec.othello else "world.sequences"


def _sequence_set(ctx: StageContext, spec: World) -> RowSet:
    if games := spec.othello:
        return stored_rows(ctx, labelled_games(games.size, games.games, games.seed, spec.labellings))
    assert spec.sequences
    return stored_rows(ctx, read_sequences(spec.sequences, spec.labellings))


def _preview(artifact: RowSet | Split) -> Metadata:
    """The labels are left out, since one sequence may have thousands."""
    first = artifact.rows.select("group", steps="reply").head(_PREVIEW_ROWS)
    return {"dagster/row_count": artifact.rows.height, "groups": artifact.result.groups, "preview": first.to_dicts()}


def _declare_sequences(spec: World, shared: SharedAssets) -> Asset[RowSet]:
    about = "Sequences with their labels after each step, each assigned to a split by its group."
    key = _key_of_the_rows(spec)
    rows = Asset(
        "sequence_set", call(_sequence_set, spec), about, doing=READING, source=True, reads=[key], show=_preview
    )
    sound = call(rows_contract, rows, list(SPLITS))
    rows.contract("sequences_are_sound", "No leak, and enough groups in each split.", sound)
    fits = shared.fit_the_model(rows, reply_tokens=1)  # That leaves room for the token before each sequence.
    rows.contract("sequences_fit_the_model", "Every sequence fits the model's context.", fits)
    shared.takes_as_data(rows)
    for split in (shared.train, shared.select, shared.heldout):
        split.show = _preview
    return rows


def _declare_training(spec: World, shared: SharedAssets) -> Asset[Weights]:
    texts: Asset[Tabular] = shared.train
    if games := spec.othello:
        played = call(training_games, games.size, games.training_games, games.seed)
        about = "Random games to train on. None is a select or held-out game."
        texts = Asset("training_games", played, about, doing="Playing random games to train on", show=fields("games"))
    weights = Asset(
        "trained_model",
        call(pretrained_weights, shared.model, texts, spec.training, shared.seed, "world.training"),
        "The study's model, trained from random weights to predict the next step.",
        doing="Training the model from random weights",
        gpu=True,
        show=fields("sequences", "steps", "parameters", "first_loss", "last_loss"),
    )
    weights.require(require_pretrainable, shared.model)
    weights.require(require_vocabulary, shared.model)
    return weights


def build(spec: World, shared: SharedAssets) -> KindAssets:
    rows = _declare_sequences(spec, shared)
    weights = _declare_training(spec, shared) if shared.study.model.untrained else None
    model: Asset[Model] | Call[Model] = call(model_with, shared.model, weights) if weights else shared.model
    if not weights and "training" in spec.model_fields_set:
        shared.model.require(refuse, "`world.training` is for a model with no weights, which has `untrained: true`.")

    layers = call(layers_of, shared.model, spec.layers)
    unscored = spec.unscored or ()
    fit = partial(call, world_probes, model, shared.train, shared.select, spec.labellings, unscored, layers)
    probes = Asset(
        "world_probes",
        fit(spec.most_steps, untrained=False),
        "A linear probe and an MLP probe of each labelling, each at its best layer on the select split.",
        doing="Fitting probes for the state of the world",
        gpu=True,
        show=fields("steps", "probes"),
    )
    probes.require(usable_sequences, shared.model, rows, spec.labellings, unscored, layers, bool(spec.least_valid))
    untrained_probes = Asset(
        "untrained_probes",
        fit(spec.most_steps, untrained=True),
        "The same probes in the same architecture with random weights, as a control.",
        doing="Fitting the same probes in an untrained model, for comparison",
        gpu=True,
        show=fields("steps", "probes"),
    )
    choice = Asset(
        "world_edit",
        call(
            world_edit,
            model=model,
            probes=probes,
            select=shared.select,
            strengths=spec.strengths,
            most_steps=spec.most_steps,
            most_changes=spec.most_changes // 2,
            placebos=spec.placebos,
            seed=shared.seed,
        ),
        "The layers and the strength with which a changed label is best followed, for the edit and each control.",
        doing="Choosing the edit that changes the state",
        gpu=True,
        show=fields("changes", "settings"),
    )
    verdict = Asset(
        "world_verdict",
        call(
            world_verdict,
            model=model,
            weights=weights,
            probes=probes,
            untrained_probes=untrained_probes,
            choice=choice,
            heldout=shared.heldout,
            most_steps=spec.most_steps,
            most_changes=spec.most_changes,
            least_valid=spec.least_valid,
        ),
        "The model's predictions, the probes and the edit, beside their controls on held-out sequences.",
        doing="Testing the probes and the edit on held-out sequences",
        gpu=True,
        show=VERDICT_FIELDS,
    )
    about = "The model's log-probabilities of a few sequences. Each nightly run measures them again, to notice drift."
    canary = Asset("world_canary", call(world_canary, model, shared.select), about, doing=SAVING_CANARIES, gpu=True)
    trained = [weights] if weights else []
    return KindAssets(
        verdict=verdict,
        frozen=[probes, untrained_probes, choice, *trained],
        direction=None,
        canary=canary,
        shown=[probes, untrained_probes, *trained],
        folders=["trained_model"] if weights else [],
        groups_needed=[GroupsNeeded(GROUPS, FEWEST_GROUPS, TestedRows(_key_of_the_rows(spec), rows_of(rows)))],
    )


def estimate(spec: World, size: DataSize) -> Cost:
    """Two models read the sequences. Each change costs its sequence, and one token for each setting of each arm."""
    length = size.example_tokens
    read = 2 * sum(min(size.examples[split], spec.most_steps) * length for split in SPLITS)
    settings = len(spec.strengths) * min(size.depth, len(spec.layers or range(MOST_LAYERS)))
    arms = spec.placebos + 2
    edited = spec.most_changes * (length + arms * (settings / 2 + 2))
    trained = 0.0
    if size.study.model.untrained:
        sequences = spec.othello.training_games if spec.othello else size.examples["train"]
        trained = size.tokens_to_train(spec.training.steps_for(sequences) * spec.training.batch)
    return Cost(tokens=read + edited + trained)


def example(spec: World, encoder: Encoder, examples: Sequence[Example]) -> ShownExample:
    """Every step is read."""
    ids = (encoder.first_token, *encoder.text_ids(examples[0].reply))
    return ShownExample(ids, range(1, len(ids)))


WORLD = StudyKind(
    "world",
    World,
    build,
    title="World state",
    estimate=estimate,
    needs=lambda *_: DataNeeds(generates=True),
    template=Path(__file__).with_name("section.html"),
    charts="trimtab.kinds.world.charts",
    stands_alone=True,
    trains_its_model=True,
    example=example,
)
