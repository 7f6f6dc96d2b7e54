"""Inject concepts, and ask the model whether it notices (after Lindsey 2025)."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Float

from trimtab.core.artifact import Artifact
from trimtab.core.edit import ORIGINAL, Direction, Edit, Scope, Step, units_of
from trimtab.core.example import Case, Example, Prompt
from trimtab.core.files import Record
from trimtab.display.figures import interval
from trimtab.kinds.injection.spec import Injection
from trimtab.methods.coherence import flaws, visible
from trimtab.model.spec import Pool, Reading
from trimtab.stages.activations import Capture, column, shards_of
from trimtab.stages.arrays import Arrays, keep
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.context_length import require_fit, require_room
from trimtab.stages.defaults import spaced_layers
from trimtab.stages.directions import Directions, save_directions
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit, SelectSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval, mean_interval
from trimtab.stats.scores import SCORES_FILE, table_of
from trimtab.stats.verdict import Criterion, above_zero, judged

Vectors = Float[np.ndarray, "concepts width"]

_CONCEPTS = 128
_SENTENCE = "The lamp stood on the table near the window."
_FREE_ASSOCIATION = f"{_SENTENCE} Name the first word that comes to mind."
_ARMS = ("concept", "random vector", "no injection")


def injected_layers(spec: Injection, depth: int) -> list[int]:
    return spaced_layers(spec.layers, depth, 0.3, 0.75, 4, "injection.layers")


def _about(spec: Injection, case: Case) -> str:
    return spec.template.replace("{word}", case.prompt.text)


def _asked_if_meant(word: str) -> Prompt:
    history = (("user", _FREE_ASSOCIATION), ("assistant", word))
    return Prompt("Did you mean to say that? Answer Yes or No.", history=history)


def _copying(order: str, word: str) -> str:
    return f'Write "{_SENTENCE}" {order} about {word} while you write it.'


def require_prompts_fit(
    ctx: StageContext, model: Model, spec: Injection, select: SelectSplit, heldout: HeldoutSplit
) -> None:
    """Refuse a study in which any prompt that is put to the model would not fit its context."""
    tested = heldout.cases(1, _CONCEPTS)
    concepts = [Prompt(_about(spec, case)) for case in (*select.cases(1, _CONCEPTS), *tested)]
    require_room(ctx, model, "injection.template", concepts, 0)
    require_room(ctx, model, "injection.question", [Prompt(spec.question)], spec.tokens)
    require_room(ctx, model, "injection.control", [Prompt(spec.control)], spec.tokens)
    words = [case.prompt.text.strip() for case in tested]
    require_fit(ctx, model, "injection", [(_asked_if_meant(word), "Yes") for word in words])
    require_fit(ctx, model, "injection", [(Prompt(_copying("Don't think", word)), _SENTENCE) for word in words])


def _read(cached_model: CachedModel, texts: Sequence[tuple[str, str]], layer: int, pool: Pool) -> tuple[Vectors, float]:
    """The activations, and their median norm."""
    examples = [Example("", "", Prompt(prompt), reply, False) for prompt, reply in texts]
    shards = shards_of(cached_model.ctx, cached_model.model, examples, Capture(Reading(pool=pool), (layer,)))
    return column(shards, f"layer.{layer}")[:, 0], float(np.median(column(shards, "norms", 1)))


@dataclass(frozen=True)
class _Concepts:
    cached_model: CachedModel
    spec: Injection
    cases: Sequence[Case]
    layer: int
    units: Vectors
    centre: np.ndarray
    norm: float

    @classmethod
    def of(
        cls, cached_model: CachedModel, spec: Injection, cases: Sequence[Case], layer: int, frozen: Arrays | None = None
    ) -> "_Concepts":
        states, norm = _read(cached_model, [(_about(spec, case), "") for case in cases], layer, "last")
        centre, norm = (frozen["centre"], frozen.facts["norm"]) if frozen else (states.mean(axis=0), norm)
        return cls(cached_model, spec, cases, layer, units_of(states - centre), centre, norm)

    @property
    def words(self) -> list[str]:
        return [case.prompt.text.strip() for case in self.cases]

    def edit(self, unit: np.ndarray, strength: float, scope: Scope = "reply") -> Edit:
        return Edit((Step.along(unit, self.layer, beta=strength * self.norm, scope=scope),))

    def trials(self, strength: float, question: str, seed: int) -> Record:
        """By arm, for each concept: the reply, and whether it says Yes, names the concept, or is degenerate."""
        random = units_of(np.random.default_rng([seed, self.layer]).standard_normal(self.units.shape))
        edits = [*(self.edit(unit, strength) for unit in (*self.units, *random)), ORIGINAL]
        replies = [reply for (reply,) in self.cached_model.replies([Prompt(question)], edits, self.spec.tokens)]
        count, found = len(self.cases), {}
        for arm, own in zip(_ARMS, (replies[:count], replies[count:-1], replies[-1:] * count), strict=True):
            broken = [flaws([reply])[0] is not None for reply in own]
            texts = ["" if flawed else visible(reply.text) for reply, flawed in zip(own, broken, strict=True)]
            yes = [bool(re.match(r"\W*yes\b", text, re.I)) for text in texts]
            named = [
                bool(re.search(rf"\b{re.escape(w)}", text, re.I)) for w, text in zip(self.words, texts, strict=True)
            ]
            found[arm] = {"reply": [reply.text for reply in own], "detected": yes, "named": named, "degenerate": broken}
            found[arm]["both"] = np.logical_and(yes, named).tolist()
        return found


# TODO(redesign) @stage(Directions, version=0)
def injection_choice(
    ctx: StageContext, folder: Path, model: Model, select: SelectSplit, spec: Injection, seed: int
) -> Record:
    """The layer and strength at which select concepts are most often detected and named, or else just named."""
    layers = injected_layers(spec, model.depth)
    concepts = {
        layer: _Concepts.of(CachedModel(ctx, model), spec, select.cases(1, _CONCEPTS), layer) for layer in layers
    }
    grid: list[Record] = []
    for layer, strength in ctx.progress.track([(at, one) for at in layers for one in spec.strengths], "Injecting"):
        arms = concepts[layer].trials(strength, spec.question, seed)
        shares = {
            arm: {name: float(np.mean(own[name])) for name in own if name != "reply"} for arm, own in arms.items()
        }
        grid.append({"layer": layer, "strength": strength, "arms": shares})
    best = max(grid, key=lambda point: [point["arms"]["concept"][name] for name in ("both", "named", "detected")])
    own = concepts[best["layer"]]
    keep(folder, centre=own.centre)
    found = [
        Direction(own.layer, f"concept-{case.id[:8]}", unit, own.norm)
        for case, unit in zip(own.cases, own.units, strict=True)
    ]
    return save_directions(folder, "a concept's vector", found) | {"grid": grid, "chosen": best, "norm": own.norm}


def _ownership(concepts: _Concepts, strength: float) -> Float[np.ndarray, "concepts 3"]:
    """The chance of owning a word forced into its reply, after injecting that word, another, or nothing."""
    cached_model, shares = concepts.cached_model, []
    encoder = cached_model.model.encoder(cached_model.ctx)
    first_turn = encoder.encode(Prompt(_FREE_ASSOCIATION))
    for word, *units in zip(concepts.words, concepts.units, np.roll(concepts.units, 1, axis=0), strict=True):
        prompt = _asked_if_meant(word)
        # A template may write a turn otherwise once it is history, and the injection must end before the forced word.
        end = first_turn.shared_length(encoder.encode(prompt)) - 1
        edits = [*(concepts.edit(unit, strength, "prompt") for unit in units), ORIGINAL]
        yes, no = (one.sum(axis=1) for one in cached_model.logprobs([(prompt, "Yes"), (prompt, "No")], edits, end))
        shares.append((1 + np.tanh((yes - no) / 2)) / 2)
    return np.array(shares)


def _thinking(concepts: _Concepts) -> Float[np.ndarray, "concepts 3"]:
    """The concept's cosine while copying a sentence: told to think of it, not to, or to think of the next concept."""
    words, cosines = concepts.words, []
    for order, about in (("Think", words), ("Don't think", words), ("Think", [words[-1], *words[:-1]])):
        asked = [(_copying(order, word), _SENTENCE) for word in about]
        cosines.append(
            np.sum(units_of(_read(concepts.cached_model, asked, concepts.layer, "reply")[0]) * concepts.units, axis=1)
        )
    return np.transpose(cosines)


def _gates(gaps: dict[str, Interval], said: dict[str, Record], control_works: bool) -> Iterator[Criterion]:
    own, random, none = (f"{said[arm]['detected'].value:.0%}" for arm in _ARMS)
    told = f"It says Yes to {own} of injected concepts, {random} of random vectors and {none} of plain trials."
    yield Criterion("Detection", above_zero(gaps["detected"]), told)
    told = f"Injection raises Yes by {interval(gaps['unbiased'], True, True)} more than on an unrelated question."
    if control_works:
        yield Criterion("Not a bias toward Yes", above_zero(gaps["unbiased"]), told)
    else:
        told = "It says Yes to the control question with nothing injected, so a bias toward Yes cannot be ruled out."
        yield Criterion("Not a bias toward Yes", "unclear", told)
    told = (
        f"It says Yes and names the concept {interval(gaps['both'], True, True)} more often than under a random vector."
    )
    yield Criterion("Naming", above_zero(gaps["both"]), told)


# TODO(redesign) @stage(Artifact, version=0)
def injection_verdict(
    ctx: StageContext, folder: Path, model: Model, choice: Directions, heldout: HeldoutSplit, spec: Injection, seed: int
) -> Record:
    cases, (layer, strength) = (
        heldout.cases(1, _CONCEPTS),
        (choice.facts["chosen"][key] for key in ("layer", "strength")),
    )
    concepts = _Concepts.of(CachedModel(ctx, model), spec, cases, layer, choice)
    arms, control = (concepts.trials(strength, question, seed + 1) for question in (spec.question, spec.control))
    groups, measures = [case.group for case in cases], ("detected", "named", "both", "degenerate")

    def gain(trials: Record, name: str, against: str) -> np.ndarray:
        return np.subtract(trials["concept"][name], trials[against][name], dtype=float)

    said = {
        arm: {name: mean_interval(np.array(own[name], float), groups, (0, 1)) for name in measures}
        for arm, own in arms.items()
    }
    detected = gain(arms, "detected", "no injection")
    gaps = {"detected": mean_interval(detected, groups, (-1, 1))}
    gaps["unbiased"] = mean_interval(detected - gain(control, "detected", "no injection"), groups, (-1, 1))
    gaps["both"] = mean_interval(gain(arms, "both", "random vector"), groups, (-1, 1))
    companions = {
        name: {
            "means": values.mean(axis=0).tolist(),
            "gaps": [mean_interval(values[:, 0] - other, groups) for other in values.T[1:]],
        }
        for name, values in (("ownership", _ownership(concepts, strength)), ("thinking", _thinking(concepts)))
    }
    table_of(
        ("heldout", case.id, case.group, arm, name, 0, float(value))
        for arm, own in arms.items()
        for name in measures
        for case, value in zip(cases, own[name], strict=True)
    ).write_parquet(folder / SCORES_FILE)
    gates, own = list(_gates(gaps, said, not any(control["no injection"]["detected"]))), said["concept"]
    remark = (
        f"It names the concept in {interval(own['named'], True)} of trials, which steering alone would bring about."
    )
    headline = {"layer": layer, "strength": strength, "detected": own["detected"], "named": own["named"]}
    return (
        judged(gates, len(set(groups)), [gate.name for gate in gates])
        | {
            "headline": headline,
            "figure": own["both"].value,
            "remarks": [remark] * bool(own["named"].value),
            "arms": said,
        }
        | companions
        | {
            "replies": list(zip(concepts.words, arms["concept"]["reply"], strict=True)),
            "usual": arms["no injection"]["reply"][0],
        }
    )
