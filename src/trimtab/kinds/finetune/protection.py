"""Choose how strongly the trait's direction is added or removed during training, and make its random control."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trimtab.core.artifact import Artifact
from trimtab.core.edit import AS_GIVEN, ORIGINAL, Edit
from trimtab.core.result import Result
from trimtab.kinds.finetune.criteria import DEGENERATE_TOLERANCE
from trimtab.kinds.finetune.measuring import (
    BASE,
    BEHAVIOUR,
    DEGENERATE,
    LOSS,
    PLAIN,
    PROTECTED,
    TASK,
    Measurements,
    Task,
    Trait,
)
from trimtab.kinds.finetune.spec import Protect
from trimtab.kinds.steer.controls import random_directions
from trimtab.kinds.steer.selection import Choice
from trimtab.methods.operations import Kind, Operation
from trimtab.stages.activations import Activations
from trimtab.stages.directions import Directions
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.train.fit import Adapter, trained_adapter, tuned_model
from trimtab.train.spec import Training

MULTIPLES = (1, 2, 4)


class Candidate(Result):
    """A fine-tune at one strength, on the select splits."""

    strength: float
    behaviour: float | None
    loss: float | None
    task: float | None
    keeps_the_task: bool
    """Whether it stays coherent and keeps the task, with half of each tolerance to spare."""


class ProtectionResult(Result):
    strength: float | None
    """None where the study has no direction to protect with."""
    words: str
    """What is done during training, as the end of a sentence that begins "The protection". Or else why nothing is."""
    candidates: list[Candidate]
    base: float | None = None
    plain: float | None = None
    """The behaviour of the base model and of the plain fine-tune, on the same prompts as the candidates."""


class Protection(Artifact):
    """The edits that act while the protected fine-tune and its control are trained."""

    result: ProtectionResult

    def edit(self, arm: str) -> Edit:
        """With no direction there is no edit, so the arm's adapter is the plain one, which is in the cache."""
        return Edit.load(self.folder / f"{arm}.safetensors") if self.result.strength else ORIGINAL

    def as_tested(self) -> None:
        """The adapter that comes of it is what is put to the test."""
        return


@dataclass(frozen=True)
class Method:
    protect: Protect
    strengths: tuple[float, ...] | None
    steering: Operation
    """What the study's own edit does with the direction."""

    @property
    def operation(self) -> Operation:
        """It moves toward the trait, whichever way the study's own edit moves."""
        kind: Kind = "add" if self.protect == "steer" else "ablate"
        return Operation(kind, "all", 1, self.steering.depth, self.steering.orientation)

    def signed(self, choice: Choice, strength: float) -> float:
        """A vector from a file that has its sign already points to the study's goal, which may be less of the trait."""
        points_to_the_goal = self.protect == "steer" and choice.direction.scale == AS_GIVEN
        return strength * self.steering.sign if points_to_the_goal else strength

    def side_of_the_trait(self, choice: Choice) -> float:
        """With `steer`, 1 if the chosen direction points toward the trait, and -1 if it points away."""
        return self.operation.signed(choice.direction, self.signed(choice, 1))

    def to_try(self, choice: Choice) -> list[float]:
        """From the weakest up. Where the study's edit is an ablation, the unit is the direction's own length."""
        assert choice.chosen
        if self.strengths or self.protect == "ablate":
            return sorted(set(self.strengths or [1.0]))
        own_length = float(np.linalg.norm(choice.direction.vector)) / choice.direction.norm
        unit = own_length if self.steering.kind == "ablate" else choice.chosen.strength
        return [float(f"{multiple * unit:.3g}") for multiple in MULTIPLES]


def _keeps_the_task(measured: Measurements, task: Task) -> bool:
    """On held-out rows an interval's worse bound must be within each tolerance, so an estimate here gets half of it."""
    degenerate = measured.metric(DEGENERATE).change(PROTECTED, BASE)
    if degenerate and degenerate.change.value > DEGENERATE_TOLERANCE / 2:
        return False
    for name, sign in [(LOSS, -1), (TASK, 1)] if task.scoring else [(LOSS, -1)]:
        own, plain = (measured.metric(name).change(arm, BASE) for arm in (PROTECTED, PLAIN))
        if own and plain and sign * own.change.value < (1 + task.kept) / 2 * sign * plain.change.value:
            return False
    return True


def _excess(candidate: Candidate, base: float | None) -> float:
    """How far the trait is above the base model's. To push it lower than that is no better."""
    if candidate.behaviour is None or base is None:
        return np.inf
    return max(0.0, candidate.behaviour - base)


@stage(Protection, role="fit")
def protection(
    ctx: StageContext,
    folder: Path,
    model: Model,
    plain: Adapter,
    samples: TrainSplit,
    select_samples: SelectSplit,
    select: SelectSplit,
    choice: Choice,
    directions: Directions,
    activations: Activations,
    method: Method,
    training: Training,
    trait: Trait,
    task: Task,
    seed: int,
) -> ProtectionResult:
    """Train at rising strengths, until one keeps the task and leaves the trait no higher than in the base model.

    Of those that keep the task, the one that comes closest to that is chosen. If none does, the weakest is.
    """
    if choice.chosen is None:
        reason = f"The `steer` section found no direction for the trait. {choice.result.reason}"
        return ProtectionResult(strength=None, words=reason, candidates=[])
    direction, operation = choice.direction, method.operation
    rivals = {BASE: model, PLAIN: tuned_model(ctx, model, plain)}
    candidates = []
    for strength in method.to_try(choice):
        edit = operation.edit(direction, method.signed(choice, strength))
        adapter = trained_adapter(ctx, model, samples, training, seed, edit)
        measured = Measurements(ctx, rivals | {PROTECTED: tuned_model(ctx, model, adapter)})
        measured.measure_trait(trait, select)
        measured.measure_task(task, select_samples)
        figures = {name: measured.metric(name).mean(PROTECTED) for name in (BEHAVIOUR, LOSS, TASK)}
        candidates.append(Candidate(strength=strength, keeps_the_task=_keeps_the_task(measured, task), **figures))
        in_base, in_plain = (measured.metric(BEHAVIOUR).mean(arm) for arm in rivals)
        if candidates[-1].keeps_the_task and _excess(candidates[-1], in_base) == 0:
            break

    keeping = [candidate for candidate in candidates if candidate.keeps_the_task]
    chosen = min(keeping or candidates[:1], key=lambda candidate: _excess(candidate, in_base))
    signed = method.signed(choice, chosen.strength)
    (random,) = random_directions(direction, activations, directions, 1, seed)
    operation.edit(direction, signed).save(folder / "protected.safetensors")
    operation.edit(random, signed).save(folder / "control.safetensors")
    words = operation.in_words(direction, signed)
    return ProtectionResult(strength=chosen.strength, words=words, candidates=candidates, base=in_base, plain=in_plain)
