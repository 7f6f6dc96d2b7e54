"""A probe study's assets, and all else that the pipeline needs to know about it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trimtab.core.artifact import Artifact
from trimtab.core.errors import BadInput
from trimtab.data.rows import read_contrast
from trimtab.data.spec import ContrastSource, Shares
from trimtab.data.splitting import SPLITS
from trimtab.evaluate.probe_dataset import task_of
from trimtab.evaluate.probe_length import length_probe
from trimtab.evaluate.readout import Readout, readout
from trimtab.graph.asset import VERDICT_FIELDS, Asset, Registration, fields
from trimtab.graph.call import Call, call
from trimtab.graph.estimate import Cost, DataSize
from trimtab.graph.kind import ChosenDirection, KindAssets, StudyKind
from trimtab.graph.needs import DataNeeds, StudySettings
from trimtab.graph.recorded import RecordedAssets
from trimtab.graph.shared import SharedAssets
from trimtab.kinds.probe import consistency, fit, syntax, transfer
from trimtab.kinds.probe.evaluate import probe_verdict
from trimtab.kinds.probe.fit import Probes
from trimtab.kinds.probe.recorded import recorded_probe_verdict
from trimtab.kinds.probe.spec import Consistency, Probing, Structure
from trimtab.methods.probes import Task, linear_method
from trimtab.stages.defaults import checked_layers
from trimtab.stages.model import Model
from trimtab.stages.sets import SideTable, TrainSplit
from trimtab.stages.stage_context import StageContext

_METHODS_FOR_CLASSES = ("logistic", "mass_mean")


@dataclass(frozen=True, kw_only=True)
class ProbeAssets(KindAssets):
    """The probe section's assets, with what a kind that builds on the probe needs."""

    probes: Asset[Probes]
    task: Call[Task]
    """What the probes predict. It needs only the train split, so a precondition can use it."""


def _task(train: TrainSplit, numbers: Sequence[str] | None) -> Task:
    return task_of(train.rows, numbers)


def _method(given: str | None, task: Task) -> str:
    """The sort of probe to fit. One that cannot predict the task's targets is refused."""
    if task.numeric and given in _METHODS_FOR_CLASSES:
        raise BadInput(f"`probe.method: {given}` predicts classes. For `data.targets`, use ridge.")
    return given or linear_method(task)


def _layers(given: Sequence[int] | None, model: Model) -> list[int]:
    """The layers to probe. One that the model lacks is refused."""
    return checked_layers(given or range(model.depth + 1), model.depth, "probe.layers")


def _read_out(ctx: StageContext, model: Model, probes: Probes) -> Artifact[Readout]:
    """With two classes, the direction has one row, which points toward the second class."""
    task = probes.task
    row_names = task.names[1:] if task.metric == "auroc" else task.names
    return readout(ctx, model, probes, probes.chosen.direction, list(row_names))


def _probes(spec: Probing, shared: SharedAssets, task: Call[Task], layers: Call[list[int]]) -> Asset[Probes]:
    fitting = call(
        fit.probes,
        model=shared.model,
        train_split=shared.train,
        activations=shared.activations,
        select_split=shared.select,
        select_activations=shared.select_activations,
        task=task,
        method=call(_method, spec.method, task),
        layers=layers,
        limit=spec.train_examples,
    )
    probes = Asset(
        "probes",
        fitting,
        "A probe for each layer and position, each registered in MLflow, and the one that does best on select.",
        doing="Fitting a probe at each layer",
        show=fields("probe", "metric", "chosen", "expected_layer", "curve"),
        registration=Registration(chosen=lambda artifact: artifact.chosen.direction, alias="probe"),
    )
    probes.require(_layers, spec.layers, shared.model)
    probes.require(_method, spec.method, task)
    probes.require(fit.require_a_score, task, shared.select)
    return probes


def _verdict(spec: Probing, shared: SharedAssets, probes: Asset[Probes], task: Call[Task]) -> Asset:
    on_lengths = Asset(
        "length_probe",
        call(length_probe, shared.model, shared.train, shared.select, task, limit=spec.train_examples),
        "A probe that reads only the lengths of the texts, which the chosen probe must beat.",
        doing="Fitting a probe that reads only a text's length, for comparison",
        show=fields("score", "informative"),
    )
    testing = call(
        probe_verdict,
        model=shared.model,
        probes=probes,
        length_probe=on_lengths,
        train=shared.train,
        activations=shared.activations,
        select=shared.select,
        heldout=shared.heldout,
        heldout_activations=shared.heldout_activations,
        permutations=spec.permutations,
        seed=shared.seed,
    )
    about = "The chosen probe on held-out rows, against permuted labels, length, control tasks and three baselines."
    return Asset(
        "probe_verdict", testing, about, doing="Testing the best probe on held-out rows", gpu=True, show=VERDICT_FIELDS
    )


def _recorded_verdict(spec: Probing, shared: RecordedAssets, probes: Asset[Probes]) -> Asset:
    testing = call(
        recorded_probe_verdict,
        model=shared.model,
        probes=probes,
        train=shared.train,
        activations=shared.activations,
        select=shared.select,
        select_activations=shared.select_activations,
        heldout=shared.heldout,
        heldout_activations=shared.heldout_activations,
        permutations=spec.permutations,
        seed=shared.seed,
    )
    about = "The chosen probe on held-out rows, against permuted labels, the input alone and shuffled weights."
    return Asset(
        "probe_verdict", testing, about, doing="Testing the best probe on held-out rows", gpu=True, show=VERDICT_FIELDS
    )


def _in_words(shared: SharedAssets, probes: Asset[Probes]) -> Asset:
    return Asset(
        "probe_readout",
        call(_read_out, shared.model, probes),
        "The tokens that the probe's direction promotes, and the neurons that align best with it.",
        doing="Finding the words and neurons that go with the probe",
        gpu=True,
        show=fields("rows"),
    )


def _transfer(
    sources: Mapping[str, ContrastSource], shared: SharedAssets, probes: Asset[Probes], task: Call[Task]
) -> Asset:
    rows, sets = shared.contrast_set, shared.side_sets
    train_splits = {name: call(transfer.transfer_train_split, rows, sets, name) for name in sources}
    others = Asset(
        "transfer_probes",
        call(transfer.transfer_probes, shared.model, probes, shared.activations, train_splits),
        "A probe from the train rows of each transfer set, at the chosen probe's layer.",
        doing="Fitting a probe on each of the other data sets",
        gpu=True,
        show=fields("names", "layer"),
    )
    others.require(transfer.require_suitable_sets, task, sources, rows, sets)
    testing = call(
        transfer.probe_transfer,
        model=shared.model,
        probes=probes,
        others=others,
        rows=rows,
        heldout=shared.heldout,
        heldout_activations=shared.heldout_activations,
        sets=sets,
    )
    about = "The probe from each data set, tested on the held-out rows of each."
    return Asset(
        "probe_transfer",
        testing,
        about,
        doing="Testing each data set's probe on the others",
        gpu=True,
        show=fields("matrix", "inverted"),
    )


def _ccs(spec: Consistency, shared: SharedAssets, probes: Asset[Probes], task: Call[Task]) -> Asset:
    fitted = Asset(
        "ccs_probes",
        call(consistency.ccs_probes, shared.model, probes, shared.train, spec),
        "A probe fitted with no labels (CCS), and another fitted on texts with a planted distractor.",
        doing="Fitting a probe without labels",
        gpu=True,
        show=fields("layer"),
    )
    fitted.require(consistency.require_usable, shared.model, task, [shared.train, shared.heldout], spec)
    return Asset(
        "ccs",
        call(consistency.ccs_scores, shared.model, fitted, task, shared.heldout, spec),
        "The CCS probe on held-out rows, beside the zero-shot answer, and whether it follows a planted distractor.",
        doing="Testing the probe that had no labels",
        gpu=True,
        show=fields("accuracy", "zero_shot", "distracted"),
    )


def _structure(spec: Structure, shared: SharedAssets, layers: Call[list[int]]) -> Asset:
    fitting = call(
        syntax.structural_probe,
        model=shared.model,
        train=shared.train,
        activations=shared.activations,
        select=shared.select,
        select_activations=shared.select_activations,
        layers=layers,
        ranks=spec.ranks,
        seed=shared.seed,
    )
    about = "The map under which the distance between words is most like their distance in the parse tree."
    fitted = Asset(
        "structural_probe",
        fitting,
        about,
        doing="Fitting a probe for sentence structure",
        show=fields("layer", "rank", "curve"),
    )
    for split in (shared.train, shared.select, shared.heldout):
        fitted.require(syntax.require_trees, split)
    return Asset(
        "structure_scores",
        call(syntax.structure_scores, fitted, shared.heldout, shared.heldout_activations),
        "The share of held-out parse trees' edges that the structural probe finds, against the left-to-right chain.",
        doing="Testing the probe for sentence structure",
        show=fields("uuas", "chain", "gain"),
    )


def build(spec: Probing, shared: SharedAssets) -> ProbeAssets:
    """Declare the probes, their verdict, and the further tests that the study asks for."""
    data = shared.study.data
    task = call(_task, shared.train, data.targets if data else None)
    layers = call(_layers, spec.layers, shared.model)
    probes = _probes(spec, shared, task, layers)
    shown: list[Asset] = [probes]
    if isinstance(shared, RecordedAssets):
        verdict = _recorded_verdict(spec, shared, probes)
    else:
        verdict = _verdict(spec, shared, probes, task)
        shown.append(_in_words(shared, probes))
    if spec.transfer:
        shown.append(_transfer(spec.transfer, shared, probes, task))
    if spec.ccs:
        shown.append(_ccs(spec.ccs, shared, probes, task))
    if spec.structure:
        shown.append(_structure(spec.structure, shared, layers))
    return ProbeAssets(
        verdict=verdict,
        frozen=[],
        direction=ChosenDirection(probes),
        canary=None,
        shown=shown,
        probes=probes,
        task=task,
    )


def needs(spec: Probing, study: StudySettings) -> DataNeeds:
    """A probe takes any classes or numbers, and its transfer sets are side sets."""
    tables = {
        transfer.table_name(name): SideTable(partial(read_contrast, source, Shares(), "any"))
        for name, source in spec.transfer.items()
    }
    return DataNeeds(labels="any", side_tables=tables or None)


def estimate(spec: Probing, size: DataSize) -> Cost:
    """Every example goes through the model once, and about once more for the baselines."""
    return Cost(tokens=2 * size.all_examples * size.example_tokens, cached_splits=SPLITS)


PROBE = StudyKind(
    "probe",
    Probing,
    build,
    title="Probe",
    estimate=estimate,
    needs=needs,
    template=Path(__file__).with_name("section.html"),
    charts="trimtab.kinds.probe.charts",
)
