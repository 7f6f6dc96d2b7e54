"""Erase the concept, verify that it is gone, and see whether the model misses it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from trimtab.core.artifact import Artifact
from trimtab.core.edit import ORIGINAL, Edit
from trimtab.core.errors import BadInput, listing
from trimtab.core.example import Prompt
from trimtab.core.files import Record
from trimtab.core.hashing import Hashed
from trimtab.display.figures import METRICS, interval, number
from trimtab.evaluate.probe_dataset import ProbeDataset, to_predict
from trimtab.evaluate.probe_scores import scored
from trimtab.kinds.erase.spec import Erasing
from trimtab.kinds.probe.fit import Probes
from trimtab.methods.erasers import ERASERS, Erasure, linear_method, random_erasures
from trimtab.methods.probes import PROBES, Labelled, Task
from trimtab.stages.activations import Activations, Capture
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.context_length import require_fit, token_counts
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit, SelectSplit, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval, mean_interval, placebo_p
from trimtab.stats.verdict import Criterion, above_zero, at_most, beats, judged

SCRUB = "scrub"

_SCRUB_EXAMPLES = 512


class Erasers(Artifact):
    def edit(self, name: str) -> Edit:
        return Edit.load(self.folder / f"{name}.safetensors")

    def erasure(self, name: str) -> Erasure:
        (step,) = self.edit(name).steps
        return Erasure(step.read, step.write, step.centre)


def _scrub(ctx: StageContext, model: Model, probes: Probes, train: ProbeDataset, how: Capture) -> Edit:
    """LEACE at each layer in turn, fitted to the stream as the erasers before it leave it (Belrose et al. 2023)."""
    edit = ORIGINAL
    for layer in ctx.progress.track(range(model.depth + 1), "Scrubbing"):
        own = train.read(ctx, model, replace(how, layers=(layer,), edit=edit), probes.site[1])
        if len((erasure := ERASERS["leace"](own, own, probes.task, 0)).read):
            edit = Edit((*edit.steps, erasure.step(layer)))
    return edit


# TODO(redesign) @stage(Erasers, version=0)
def erasers(
    ctx: StageContext,
    folder: Path,
    model: Model,
    probes: Probes,
    train: TrainSplit,
    activations: Activations,
    select: SelectSplit,
    select_activations: Activations,
    methods: list[str],
    scrub: bool,
) -> Record:
    """Each method's eraser at the probe's layer."""
    fitting = probes.training(train, activations)
    own, other = fitting.at(*probes.site), ProbeDataset(select.rows, probes.task, select_activations).at(*probes.site)
    found = {}
    for name in ctx.progress.track(methods, "Fitting erasers"):
        erasure = ERASERS[name](own, other, probes.task, probes.chosen["penalty"])
        if not len(erasure.read):
            raise BadInput(f"There is nothing to erase: at layer {probes.site[0]} the classes have the same mean.")
        Edit((erasure.step(probes.site[0]),)).save(folder / f"{name}.safetensors")
        found[name] = {"rank": len(erasure.read), "rounds": erasure.rounds}
    if scrub:
        few = ProbeDataset(train.rows.head(_SCRUB_EXAMPLES), probes.task)
        _scrub(ctx, model, probes, few, Capture(activations.reading)).save(folder / f"{SCRUB}.safetensors")
    return {"methods": found, "scrub": scrub}


def _exchanges(test: ProbeDataset, continuations: Mapping[str, str] | None) -> list[tuple[Prompt, str]]:
    if continuations is None:
        return list(map(to_predict, test.examples))
    if missing := {*test.classes} - {*continuations}:
        raise BadInput(f"`erase.continuations` lacks the classes {listing(sorted(missing), 5)}.")
    prompts = (replace(e.prompt, text=e.prompt.text + e.reply) for e in test.examples)
    return [(prompt, continuations[name]) for prompt, name in zip(prompts, test.classes, strict=True)]


def require_a_loss(ctx: StageContext, model: Model, task: Task, heldout: HeldoutSplit, spec: Erasing) -> None:
    """Refuse held-out texts on which the model's loss cannot be measured."""
    exchanges = _exchanges(ProbeDataset(heldout.rows, task, limit=spec.examples), spec.continuations)
    if not any(token_counts(ctx, model, Hashed(exchanges)).facts["scored"]):
        raise BadInput("The held-out texts are one token long, so they have no loss. Give `erase.continuations`.")
    require_fit(ctx, model, "erase.continuations" if spec.continuations else "erase", exchanges)


def _gates(found: Record, method: str, metric: str, before: float) -> Iterator[Criterion]:
    own, chance = found["methods"][method], found["chance"]
    limit = (chance + before) / 2
    told = f"After {method}, a fresh probe's held-out {METRICS[metric]} is {interval(own['fresh'])}. "
    told += f"It was {number(before)}, and chance is {number(chance)}."
    yield Criterion("Erased", at_most(own["fresh"], limit) if own["fresh"] else "unclear", told)
    rise = f"The model's loss changes by {interval(own['loss'], signed=True)} nats per token."
    yield Criterion("Loss", above_zero(own["loss"]) if own["loss"] else "unclear", rise)
    yield beats("Random subspaces", found["p"], len(found["random"]), f"random subspaces of rank {own['rank']}")


# TODO(redesign) @stage(Artifact, version=0)
def erase_verdict(
    ctx: StageContext,
    folder: Path,
    model: Model,
    probes: Probes,
    erasers: Erasers,
    train: TrainSplit,
    activations: Activations,
    select: SelectSplit,
    select_activations: Activations,
    heldout: HeldoutSplit,
    heldout_activations: Activations,
    spec: Erasing,
    seed: int,
) -> Record:
    """Amnesic probing (Elazar et al. 2021). An eraser acts on every token but the first."""
    task, (layer, position) = probes.task, probes.site
    fresh, hidden = (
        ProbeDataset(select.rows, task, select_activations),
        ProbeDataset(heldout.rows, task, heldout_activations),
    )

    def left(own: Labelled, test: np.ndarray) -> Interval | None:
        """The probe is fitted on the select split, since an eraser fits the train split's noise too."""
        known = own.targets >= 0 if not task.numeric else slice(None)
        fit = PROBES[linear_method(task)](own.features[known], own.targets[known], task, probes.chosen["penalty"])
        return scored(hidden, fit(test))

    own, test = fresh.at(layer, position), hidden.at(layer, position).features
    methods = {name: dict(facts) for name, facts in erasers.facts["methods"].items()}
    for name, erasure in ((name, erasers.erasure(name)) for name in methods):
        methods[name]["fresh"] = left(Labelled(erasure(own.features), own.targets), erasure(test))
    if erasers.facts["scrub"]:
        how = Capture(activations.reading, (model.depth,), erasers.edit(SCRUB))
        scrubbed = left(fresh.read(ctx, model, how, position), hidden.read(ctx, model, how, position).features)
        methods[SCRUB] = {
            "rank": max((len(s.read) for s in how.edit.steps), default=0),
            "rounds": [],
            "fresh": scrubbed,
        }
    randoms = random_erasures(
        probes.training(train, activations).at(layer, position), task, methods[spec.method]["rank"], spec.random, seed
    )
    edits = [ORIGINAL, *map(erasers.edit, methods), *(Edit((erasure.step(layer),)) for erasure in randoms)]
    few = replace(hidden, limit=spec.examples)
    logprobs = CachedModel(ctx, model).logprobs(_exchanges(few, spec.continuations), edits, scope_start=1)
    measured = [i for i, one in enumerate(logprobs) if one.size]
    losses, groups = -np.stack([logprobs[i].mean(axis=1) for i in measured], axis=1), [few.groups[i] for i in measured]
    rises = np.nan_to_num(losses[1:] - losses[0], nan=np.inf)
    for name, rise in zip(methods, rises, strict=False):
        methods[name]["loss"] = mean_interval(rise, groups) if np.isfinite(rise).all() else None
    harms, loss = rises[len(methods) :].mean(axis=1), methods[spec.method]["loss"]
    found: Record = {
        "method": spec.method,
        "methods": methods,
        "chance": float(task.chance(hidden.targets)),
        "loss_before": float(losses[0].mean()),
        "random": np.minimum(harms, 1e9).tolist(),
        "p": placebo_p(loss.value, harms.tolist()) if loss else 1.0,
        "examples": len(groups),
        "continuations": spec.continuations is not None,
    }
    gates = list(_gates(found, spec.method, task.metric, task.score(hidden.targets, probes.probe(test))))
    result = judged(gates, len(set(groups)), [gate.name for gate in gates])
    conclusion = "The concept was not shown to be erased, so nothing follows about its use."
    if gates[0].state == "passed":
        used = {
            "supported": "The model uses the concept at this layer.",
            "inconclusive": "It is unclear whether the model uses the concept.",
        }
        conclusion = used.get(
            result["verdict"], "The model carries the concept, and this loss shows no sign that it uses it."
        )
    headline = {"layer": layer, "method": spec.method, "loss": loss, "p": found["p"]}
    return found | result | {"remarks": [conclusion], "headline": headline, "figure": loss and loss.value}
