"""The assets of `steer.gate`: a probe that reads each prompt and decides whether the edit acts on it."""

from trimtab.core.edit import Gate
from trimtab.data.rows import read_contrast
from trimtab.data.spec import ContrastSource, Shares
from trimtab.data_contracts.rows import gate_contract, rows_contract
from trimtab.data_contracts.validation import Validation
from trimtab.evaluate.probe_dataset import task_of
from trimtab.graph import sources
from trimtab.graph.asset import Asset, Registration, fields
from trimtab.graph.call import Call, call
from trimtab.graph.shared import SharedAssets
from trimtab.graph.step_names import READING
from trimtab.kinds.probe.fit import Probes, probes
from trimtab.model.spec import Reading
from trimtab.stages import sets
from trimtab.stages.activations import Capture, cache_activations
from trimtab.stages.defaults import middle_layers
from trimtab.stages.model import Model
from trimtab.stages.sets import RowSet, SelectSplit, TrainSplit
from trimtab.stages.stage_context import StageContext

_SHARES = Shares(train=0.75, select=0.25, heldout=0)
"""The gate is tested as part of the edit, so its own data needs no held-out rows."""


def _read(ctx: StageContext, source: ContrastSource) -> RowSet:
    return sets.stored_rows(ctx, read_contrast(source, source.shares or _SHARES))


def _is_not_held_out(ctx: StageContext, gate_set: RowSet, judged: RowSet | None, neutral: RowSet) -> Validation:
    """`judged` is None while a persona study has yet to write its rows."""
    return gate_contract(ctx, gate_set, [judged, neutral] if judged else [neutral])


def _fit(ctx: StageContext, model: Model, train: TrainSplit, select: SelectSplit) -> Probes:
    last_token = Capture(Reading(pool="last"))
    return probes(
        ctx,
        model,
        train,
        cache_activations(ctx, model, train, last_token),
        select,
        cache_activations(ctx, model, select, last_token),
        task=task_of(train.rows, None),
        method="logistic",
        layers=middle_layers(model.depth),
        limit=train.rows.height,
        with_mlp=False,
    )


def _chosen_name(fitted: Probes) -> str:
    return fitted.result.chosen.direction


def _gate_of(fitted: Probes) -> Gate:
    return fitted.gate


def _gate_set(source: ContrastSource, shared: SharedAssets, neutral: Asset[RowSet]) -> Asset[RowSet]:
    rows = Asset(
        "gate_set",
        call(_read, source),
        "Prompts that the edit should act on, and prompts that it should leave alone.",
        doing=READING,
        source=True,
        reads=["steer.gate"],
        show=sources.preview,
    )
    rows.contract(
        "gate_is_sound",
        "No empty text, leak or contradiction, and both classes and enough groups in each split.",
        call(rows_contract, rows, ("train", "select")),
    )
    rows.contract(
        "gate_is_not_held_out",
        "The rows are prompts alone, and none is held out.",
        call(_is_not_held_out, rows, shared.judged_set, neutral),
    )
    rows.contract("gate_fits_the_model", "Every row fits the model's context.", shared.fit_the_model(rows, 0))
    return rows


def fitted_gate(source: ContrastSource, shared: SharedAssets, neutral: Asset[RowSet]) -> Call[Gate]:
    """Declare the assets `gate_set` and `gate`, and give the gate that the edit will carry."""
    rows = _gate_set(source, shared, neutral)
    probe = Asset(
        "gate",
        call(_fit, shared.model, call(sets.train_split, rows), call(sets.select_split, rows)),
        "The probe, on a prompt's last token, that decides whether the edit acts.",
        doing="Fitting the probe that decides when the edit acts",
        gpu=True,
        show=fields("chosen", "curve"),
        registration=Registration(chosen=_chosen_name),
    )
    return call(_gate_of, probe)
