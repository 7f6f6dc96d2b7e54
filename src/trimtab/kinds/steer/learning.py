"""Train an edit from the direction that the search chose, and train its placebos beside it from random ones."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field

from trimtab.core.edit import LEARNED
from trimtab.core.errors import BadInput
from trimtab.core.example import Case
from trimtab.core.hashing import digest
from trimtab.core.result import Result
from trimtab.core.store import DRAFTS
from trimtab.kinds.steer.controls import matched, searched_placebos
from trimtab.kinds.steer.learning_data import TrainingRow, given_pairs, written_pairs
from trimtab.kinds.steer.learning_spec import Learning
from trimtab.kinds.steer.plan import Plan
from trimtab.kinds.steer.selection import Choice, Finalist
from trimtab.kinds.steer.sweep import Sweep
from trimtab.kinds.steer.trial import SelectTrial, has_gradients, original_exchanges
from trimtab.methods.search import SHARE_OF_THE_BUDGET, Candidate
from trimtab.model.tokens import Tokens
from trimtab.stages.activations import Activations
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.directions import Directions, DirectionsResult, save_directions
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.train.batches import batches_of
from trimtab.train.spec import Batching

if TYPE_CHECKING:
    from trimtab.train.edit_forms import EditForm

_TEACHER_STRENGTH = 2
"""An edit within a small budget barely changes a reply, so pairs are written at this multiple of its strength."""
_SEQUENCES_FOR_COMPONENTS = 64


class TrainingStep(Result):
    """The edit's own figures, on one step's batch."""

    preference: float
    kl: float


class TrainingSummary(Result):
    settings: Learning
    start: Finalist
    """The untrained edit that training started from."""
    budget: float
    parameters: int
    """Of one edit."""
    pairs: int
    pairs_were_written: bool
    """Whether the data has no replies, so that the model wrote the pairs."""
    neutral_prompts: int
    curve: list[TrainingStep]
    placebo_starts: str
    """How the placebos' random directions were searched, in words."""


class TrainedResult(DirectionsResult):
    training: TrainingSummary | None = None
    strengths: list[float] = Field(default_factory=list)
    reason: str | None = None
    """Why there was nothing to start from, if there was not."""


class TrainedEdits(Directions):
    """The edit and then its placebos, as training left them."""

    result: TrainedResult

    @property
    def candidates(self) -> list[Candidate]:
        return list(zip(self.by_name.values(), self.result.strengths, strict=True))


def require_gradients(ctx: StageContext, model: Model) -> None:
    if not has_gradients(model.source(ctx)):
        raise BadInput("`steer.learn` needs gradients, and this model's quantised weights give none.")
    if model.result.dtype == "float16":
        raise BadInput("In float16, small gradients round to zero. `steer.learn` needs bfloat16 or float32.")


def plan_after_training(plan: Plan, neutral: SelectSplit) -> Plan:
    """The plan for choosing a learned edit. It leaves at least half of the neutral select prompts to train on."""
    measured = min(plan.sizes.kl_prompts, len(neutral.cases(1)) // 2)
    return replace(plan, sizes=plan.sizes.model_copy(update={"kl_prompts": measured}))


def neutral_to_train_on(neutral: SelectSplit, plan: Plan) -> list[Case]:
    """The neutral select prompts that a learned edit's KL is not measured on, and that share no group with those."""
    cases = neutral.cases(1)
    measured = {case.group for case in cases[: plan_after_training(plan, neutral).sizes.kl_prompts]}
    spare = [case for case in cases if case.group not in measured]
    if not spare:
        raise BadInput("`neutral` has too few groups to train on some and measure KL on others. Add prompts to it.")
    return spare


def _start_of(untrained: Choice) -> Finalist | None:
    """Training may cure what ruled every finalist out, so then it starts from the best by the shortlisting score."""
    return untrained.chosen or max(untrained.result.finalists, key=lambda one: one.effect or 0, default=None)


def _written_rows(
    trial: SelectTrial, train: TrainSplit, starts: Sequence[Candidate], how: Learning
) -> list[TrainingRow]:
    operation = trial.operation
    prompts = [case.prompt for case in train.cases(operation.sign)]
    if not prompts:
        raise BadInput("`steer.learn` needs replies or prompts to train on, and the train split has neither.")
    teachers = [
        operation.edit(direction, min(_TEACHER_STRENGTH * strength, operation.strongest(direction)))
        for direction, strength in starts
    ]
    return written_pairs(trial.cached_model, prompts, teachers, how)


def _as_additions(trial: SelectTrial, starts: Sequence[Candidate], budget: float) -> list[Candidate]:
    """Directions that were chosen to be ablated, each at the strength that spends the budget when it is added."""
    adding = replace(trial, plan=replace(trial.plan, operation=replace(trial.operation, kind="add")))
    guesses = [(direction, adding.operation.first_try(direction)) for direction, _ in starts]
    return matched(adding, guesses, [SHARE_OF_THE_BUDGET * budget] * len(starts), adding.quick_kl)


def _untrained_edits(
    trial: SelectTrial,
    starts: Sequence[Candidate],
    rows: Sequence[TrainingRow],
    neutral: Sequence[Tokens],
    learning: Learning,
    budget: float,
    seed: int,
) -> "EditForm":
    from trimtab.train.edit_forms import Ablations, Components, LowRankMaps, Vectors

    engine, operation = trial.cached_model.model.engine(trial.cached_model.ctx), trial.operation
    if learning.method == "vector":
        form = Ablations if operation.kind == "ablate" else Vectors
        return form(engine, starts, operation)
    if operation.kind == "ablate":
        starts = _as_additions(trial, starts, budget)
    # The second reply of a pair never shows the behaviour, so the components favour the edit over no placebo.
    own = [row[0].second for row in rows[:_SEQUENCES_FOR_COMPONENTS]]
    components = Components.of(engine, starts[0][0].layer, own, neutral[:_SEQUENCES_FOR_COMPONENTS])
    return LowRankMaps(starts, operation, components, learning.rank, seed)


def _train(
    cached_model: CachedModel,
    edits: "EditForm",
    rows: Sequence[TrainingRow],
    neutral: Sequence[Tokens],
    learning: Learning,
    budget: float,
    seed: int,
) -> list[TrainingStep]:
    from trimtab.train.checkpoint import Checkpoint
    from trimtab.train.edit_objectives import EditBatch, PreferenceWithinBudget
    from trimtab.train.loop import train

    ctx = cached_model.ctx
    batching = Batching(steps=learning.steps, batch=learning.batch)
    steps = zip(batches_of(rows, batching, seed), batches_of(neutral, batching, seed), strict=True)
    batches = [EditBatch(list(zip(*own_rows, strict=True)), own_neutral) for own_rows, own_neutral in steps]
    objective = PreferenceWithinBudget(cached_model.model.engine(ctx), edits, budget, learning.pass_tokens)

    tokens = [[(pair.first.ids, pair.second.ids) for pair in row] for row in rows], [one.ids for one in neutral]
    run = digest([trained_edits.code_hash(), cached_model.model, edits.trained(), tokens, learning, budget, seed])
    checkpoint = Checkpoint(ctx.store.root / DRAFTS / "checkpoints" / f"{run[:32]}.safetensors")
    curve = train(
        objective.tensors,
        batches,
        objective,
        learning.optimisation,
        seed=seed,
        checkpoint=checkpoint,
        progress=ctx.progress,
        key="steer.learn",
    )
    checkpoint.remove()
    return [TrainingStep(preference=figures["preference"], kl=figures["kl"]) for figures in curve]


@stage(TrainedEdits, role="fit")
def trained_edits(
    ctx: StageContext,
    folder: Path,
    model: Model,
    activations: Activations,
    directions: Directions,
    sweep: Sweep,
    untrained: Choice,
    train: TrainSplit,
    select: SelectSplit,
    neutral: SelectSplit,
    plan: Plan,
    learning: Learning,
    placebos: int,
    seed: int,
) -> TrainedResult:
    """Train the edit and its placebos in one run, with the same parameters, steps, prompts and KL budget."""
    start = _start_of(untrained)
    if start is None:
        return TrainedResult(**dict(save_directions(folder, learning.method, [])), reason=untrained.result.reason)
    cached_model, encoder, budget = CachedModel(ctx, model), model.encoder(ctx), sweep.result.budget
    trial = SelectTrial(cached_model, select, neutral, plan)
    finalists = untrained.result.finalists
    randoms, searched = searched_placebos(trial, activations, directions, sweep, start, finalists, placebos, seed)
    starts = [(sweep.by_name[start.direction], start.strength), *randoms]

    given = given_pairs(encoder, train, plan.operation.side, placebos, learning, seed)
    rows = given or _written_rows(trial, train, starts, learning)
    neutral_cases = neutral_to_train_on(neutral, plan)[: learning.steps * learning.batch]
    exchanges = original_exchanges(cached_model, neutral_cases, plan.sizes.kl_tokens)
    neutral_sequences = [encoder.encode(prompt).answered(reply.tokens) for prompt, reply in exchanges]

    edits = _untrained_edits(trial, starts, rows, neutral_sequences, learning, budget, seed)
    curve = _train(cached_model, edits, rows, neutral_sequences, learning, budget, seed)

    trained = edits.trained()
    positions = [LEARNED, *(f"{LEARNED}-placebo-{number}" for number in range(1, placebos + 1))]
    named = [replace(one, position=position) for (one, _), position in zip(trained, positions, strict=True)]
    summary = TrainingSummary(
        settings=learning,
        start=Finalist(**{name: getattr(start, name) for name in Finalist.model_fields}),
        budget=budget,
        parameters=sum(tensor[0].numel() for tensor in edits.tensors.values()),
        pairs=len(rows),
        pairs_were_written=not given,
        neutral_prompts=len(neutral_sequences),
        curve=curve,
        placebo_starts=searched,
    )
    saved = save_directions(folder, learning.method, named)
    return TrainedResult(**dict(saved), training=summary, strengths=[strength for _, strength in trained])
