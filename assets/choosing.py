"""All that happens on the select split: the sweep, the choice, and its controls."""

from typing import Any

import dagster as dg

from trimtab.assets import metadata
from trimtab.assets.fitting import registered
from trimtab.assets.graph import Run, fitted, steered, step
from trimtab.assets.persona import settled
from trimtab.core.artifact import Artifact
from trimtab.evaluate.arms import Outputs
from trimtab.kinds.lens.fit import readout
from trimtab.kinds.probe.fit import Probes
from trimtab.kinds.steer import controls, robustness, selection
from trimtab.kinds.steer import leftover as leftover_stage
from trimtab.kinds.steer.controls import Placebos
from trimtab.kinds.steer.robustness import Stability
from trimtab.kinds.steer.selection import Choice, Searching, Sweep
from trimtab.kinds.steer.trial import SelectTrial
from trimtab.report.writing import trade_off_chart
from trimtab.resources.registry import CHOSEN
from trimtab.stages.activations import Activations
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.directions import Directions
from trimtab.stages.model import Model
from trimtab.stages.plan import Plan, layers_for
from trimtab.stages.sets import SelectSplit, TrainSplit


def plan_of(run: Run, model: Model, select: SelectSplit) -> Plan:
    return Plan.of(run.ctx, settled(run).steering, model.depth, select.facts)


def searching_of(run: Run, model: Model) -> Searching:
    steer = run.study.steering
    return Searching(
        steer.search_name,
        layers_for(steer, model.depth),
        steer.strengths,
        steer.kl_budget,
        steer.finalists,
        steer.trials,
        run.study.seed,
    )


def chosen_uri(run: Run, choice: Choice) -> str | None:
    uris = registered(run, "directions", run.verified("directions"))
    if not choice.chosen:
        return None
    name = choice.chosen["direction"]
    return uris.get(name) or registered(run, "choice", choice)[name]  # A search may make a direction of its own.


@step(wanted=steered, gpu=True, show=metadata.facts("search", "directions_tried", "budget", tables=["points"]))
def sweep(
    run: Run, model: Model, directions: Directions, select_split: SelectSplit, neutral_select: SelectSplit
) -> Sweep:
    """Behaviour against KL, for candidate layers and strengths."""
    plan, searching = plan_of(run, model, select_split), searching_of(run, model)
    return selection.sweep(run.ctx, model, directions, select_split, neutral_select, plan, searching)


@sweep.shard
def some_candidates(
    run: Run, model: Model, directions: Directions, select_split: SelectSplit, neutral_select: SelectSplit, part: slice
) -> None:
    trial = SelectTrial(CachedModel(run.ctx, model), select_split, neutral_select, plan_of(run, model, select_split))
    searching_of(run, model).explore(trial, directions, part)


@step(wanted=steered, gpu=True, frozen=True, show=metadata.facts("chosen", "reason", tables=["finalists"]))
def choice(
    run: Run, model: Model, sweep: Sweep, gate: Probes | None, select_split: SelectSplit, neutral_select: SelectSplit
) -> Choice:
    """The frozen edit: the finalist within the KL budget that does best on generated text."""
    plan, tolerance = plan_of(run, model, select_split), run.study.steering.tolerances.degenerate
    return selection.choice(
        run.ctx, model, sweep, select_split, neutral_select, plan, tolerance, gate.gate if gate else None
    )


@choice.publish
def mark_chosen(run: Run, choice: Choice, sweep: Sweep) -> dict[str, Any]:
    registry, uri = run.resources.registry, chosen_uri(run, choice)
    registry.point(run.file.name, CHOSEN, uri)
    plot = metadata.image("Behaviour against KL", trade_off_chart(run.ctx, sweep, choice).facts["uri"])
    return {"trade_off": plot} | (
        {"direction": uri, "mlflow": dg.MetadataValue.url(registry.page_of(uri))} if uri else {}
    )


@step(wanted=steered, gpu=True, frozen=True, show=metadata.facts("search", "seed"))
def placebos(
    run: Run,
    model: Model,
    activations: Activations,
    directions: Directions,
    sweep: Sweep,
    choice: Choice,
    select_split: SelectSplit,
    neutral_select: SelectSplit,
) -> Placebos:
    """Random directions that were given the same search as the real one."""
    steer, plan = run.study.steering, plan_of(run, model, select_split)
    inputs = (model, activations, directions, sweep, choice, select_split, neutral_select)
    return controls.placebos(run.ctx, *inputs, plan, steer.placebos, steer.kl_matched_placebos, run.study.seed)


@step(wanted=steered, gpu=True, frozen=True, show=metadata.facts("replies"))
def dose_response(
    run: Run,
    model: Model,
    choice: Choice,
    select_split: SelectSplit,
    neutral_select: SelectSplit,
) -> Outputs:
    """Replies to select prompts at other strengths, through zero into negative ones."""
    plan = plan_of(run, model, select_split)
    return robustness.dose_response(run.ctx, model, choice, select_split, neutral_select, plan)


@step(wanted=fitted, show=metadata.facts("cosine"))
def stability(run: Run, train_split: TrainSplit, activations: Activations, choice: Choice) -> Stability:
    """How close the chosen direction stays when the training groups are resampled."""
    return robustness.stability(run.ctx, train_split, activations, choice, run.study.seed)


@step(wanted=steered, gpu=True, show=metadata.facts(tables=["rows"]))
def choice_readout(run: Run, model: Model, choice: Choice) -> Artifact:
    """The tokens that the chosen direction promotes, and the neurons that align best with it."""
    return readout(run.ctx, model, choice, (choice.chosen or {}).get("direction"), ["the behaviour"])


@step(
    wanted=lambda study: fitted(study) and study.steering.edit == "ablate" and not study.prompts,
    gpu=True,
    show=metadata.facts(tables=["layers"]),
)
def leftover(
    run: Run, model: Model, choice: Choice, train_split: TrainSplit, activations: Activations, select_split: SelectSplit
) -> Artifact:
    """What fresh probes still read of the concept, at later layers of the ablated model."""
    return leftover_stage.leftover(run.ctx, model, choice, train_split, activations, select_split)
