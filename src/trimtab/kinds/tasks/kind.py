"""The assets of a suite of probing tasks, and all else that the pipeline needs to know about it."""

from collections.abc import Sequence
from pathlib import Path

from trimtab.core.errors import BadInput, listing
from trimtab.data.splitting import SPLITS
from trimtab.data.tasks.spec import TaskData
from trimtab.data.tasks.suite import DERIVATIONS, read_suite
from trimtab.data_contracts.rows import context_contract, rows_contract
from trimtab.data_contracts.tensors import activations_contract
from trimtab.graph import sources
from trimtab.graph.asset import PART, VERDICT_FIELDS, Asset, fields
from trimtab.graph.call import Call, call
from trimtab.graph.estimate import Cost, DataSize
from trimtab.graph.groups_needed import GroupsNeeded, TestedRows, rows_of
from trimtab.graph.kind import KindAssets, StudyKind
from trimtab.graph.shared import SharedAssets
from trimtab.graph.step_names import READING, SAVING_CANARIES, recording_activations
from trimtab.kinds.tasks.controls import task_controls
from trimtab.kinds.tasks.evaluate import tasks_verdict
from trimtab.kinds.tasks.fit import task_probes
from trimtab.kinds.tasks.reading import cache_spans, span_shards, task_lengths, tasks_canary
from trimtab.kinds.tasks.rows import classes_of, distinct_spans, task_names
from trimtab.kinds.tasks.spec import ProbeTraining, Tasks
from trimtab.stages.activations import Activations
from trimtab.stages.defaults import spaced_layers
from trimtab.stages.model import Model
from trimtab.stages.sets import RowSet, TrainSplit, stored_rows
from trimtab.stages.stage_context import StageContext
from trimtab.stats.verdict import FEWEST_GROUPS, GROUPS

_USUAL_LAYERS = 13
_FEW_EXAMPLES, _FEW_EXAMPLES_PER_CLASS = 200, 10
_EXAMPLES_PER_TREEBANK_TEXT = 5
"""About how many examples share a pass through the model, since a treebank's tasks are about the same sentences."""


def _task_set(ctx: StageContext, data: TaskData) -> RowSet:
    return stored_rows(ctx, read_suite(data))


def _layers(given: Sequence[int] | None, model: Model) -> list[int]:
    layers = spaced_layers(given, model.depth, 0, 1, _USUAL_LAYERS, "tasks.layers")
    if len(layers) < 2:
        raise BadInput("`tasks.layers` needs two layers or more, since it is layers that are compared.")
    return layers


def _warnings(data: TaskData, train: TrainSplit) -> list[str]:
    names = task_names(train.rows)
    sentences = []
    if data.treebank and not data.derive and (left_out := [name for name in DERIVATIONS if name not in names]):
        sentences.append(f"The treebank has too few examples for these tasks, which are left out: {listing(left_out)}.")
    small = []
    for name in names:
        examples, classes = train.rows.filter(task=name).height, len(classes_of(train.rows, name))
        if examples < max(_FEW_EXAMPLES, _FEW_EXAMPLES_PER_CLASS * classes):
            small.append(f"{name} ({examples:,} for {classes:,} classes)")
    if small:
        sentences.append(
            f"These tasks have few train examples, so their probes will be weak: {listing(small)}. "
            "Give more data, raise `tasks.examples` if that is the limit, or leave them out."
        )
    for name in data.files:
        spans = distinct_spans(train.rows.filter(task=name))
        if cut := [span.quoted for span in spans if span.cuts_a_word]:
            sentences.append(
                f"{len(cut):,} of the {len(spans):,} train spans of {name} start or end inside a word, such as "
                f"{cut[0][:60]!r}. Check that `start` and `end` count characters from 0, and not words or bytes."
            )
    return sentences


def _rows(data: TaskData, shared: SharedAssets) -> Asset[RowSet]:
    about = "The examples of every task, each assigned to a split by its group."
    rows = Asset(
        "task_set", call(_task_set, data), about, doing=READING, source=True, reads=["tasks"], show=sources.preview
    )
    rows.contract(
        "tasks_are_sound",
        "No empty text, and no text or group in two splits, even of different tasks.",
        call(rows_contract, rows, list(SPLITS)),
    )
    fits = call(context_contract, call(task_lengths, shared.model, rows), call(sources.context_length, shared.model))
    rows.contract("tasks_fit_the_model", "Every text fits the model's context, and every span has a token.", fits)
    return rows


def _activations(name: str, split: Asset, shared: SharedAssets, layers: Call[list[int]]) -> Asset[Activations]:
    about = f"The mean activation of each distinct text and span of the {name} split, at the layers that are probed."
    caching = call(cache_spans, shared.model, split, layers)
    cached = Asset(
        f"{name}_spans", caching, about, doing=recording_activations(split), gpu=True, show=fields("examples", "layers")
    )
    cached.contract(f"{name}_is_finite", "No layer holds a NaN or an infinity.", call(activations_contract, cached))
    cached.shard(span_shards, **caching.arguments, part=PART)
    return cached


def build(spec: Tasks, shared: SharedAssets) -> KindAssets:
    """Declare the tasks' examples, their activations, probes and controls, and the verdict."""
    model, data, training = shared.model, spec.part(TaskData), spec.part(ProbeTraining)
    rows = _rows(data, shared)
    shared.takes_as_data(rows)
    layers = call(_layers, spec.layers, model)
    train_spans = _activations("train", shared.train, shared, layers)
    select_spans = _activations("select", shared.select, shared, layers)
    heldout_spans = _activations("heldout", shared.heldout, shared, layers)
    train_spans.require(_layers, spec.layers, model)

    probes = Asset(
        "task_probes",
        call(task_probes, model, shared.train, train_spans, shared.select, select_spans, layers, training, shared.seed),
        "For each task, a probe on each layer, and one on the scalar mix of the layers up to each.",
        doing="Fitting probes for each task",
        show=fields("layers"),
    )
    controls = Asset(
        "task_controls",
        call(task_controls, model, probes, shared.train, train_spans, training, spec.permutations, shared.seed),
        "For each task, probes on length, a bag of words, an untrained model, permuted labels and a control task.",
        doing="Fitting simpler rivals for each task, for comparison",
        gpu=True,
    )
    verdict = Asset(
        "tasks_verdict",
        call(tasks_verdict, model, probes, controls, shared.heldout, heldout_spans),
        "Each task's held-out accuracy by layer and beside its controls, and which tasks peak earlier.",
        doing="Testing each task's probes on held-out rows",
        gpu=True,
        show=VERDICT_FIELDS,
    )
    about = "A few activations of the last layer. Each nightly run measures them again, to notice drift."
    canary = Asset("tasks_canary", call(tasks_canary, model, shared.select), about, doing=SAVING_CANARIES, gpu=True)
    return KindAssets(
        verdict=verdict,
        frozen=[probes, controls],
        direction=None,
        canary=canary,
        about={"derivable_tasks": list(DERIVATIONS) if data.treebank and not data.derive else []},
        groups_needed=[GroupsNeeded(GROUPS, FEWEST_GROUPS, TestedRows("tasks", rows_of(rows)))],
        warnings=[call(_warnings, data, shared.train)],
    )


def estimate(spec: Tasks, size: DataSize) -> Cost:
    """Each text goes through the model and through its untrained twin. Training the probes is not counted."""
    texts = size.all_examples / (_EXAMPLES_PER_TREEBANK_TEXT if spec.treebank else 1)
    layers = len(spec.layers) if spec.layers else min(_USUAL_LAYERS, size.depth + 1)
    return Cost(tokens=2 * texts * size.example_tokens, other_vectors=round(1.5 * layers * size.all_examples))


TASKS = StudyKind(
    "tasks",
    Tasks,
    build,
    title="Probing tasks",
    estimate=estimate,
    template=Path(__file__).with_name("section.html"),
    charts="trimtab.kinds.tasks.charts",
    stands_alone=True,
)
