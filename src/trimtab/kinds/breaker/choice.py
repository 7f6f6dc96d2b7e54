"""Choose a breaker's learning rate on the select split."""

from dataclasses import dataclass
from pathlib import Path

from trimtab.core.artifact import Artifact
from trimtab.core.result import Result
from trimtab.kinds.breaker.disruption import BREAKER, disruption
from trimtab.kinds.breaker.fit import Recipe, breaker_adapter
from trimtab.kinds.breaker.topics import topics_of
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.train.fit import tuned_model
from trimtab.train.spec import Training

_RISE = 10**0.5


@dataclass(frozen=True)
class Limits:
    """What a breaker must meet, and on how many prompts of each topic."""

    least_disrupted: float
    most_others: float
    kl: float
    prompts: int


class Candidate(Result):
    """A breaker that was trained at one rate. A share is None if the base model answers none of those prompts."""

    rate: float
    disrupted: float | None
    others: float | None
    kl: float | None

    def shortfall(self, limits: Limits) -> float:
        """How far it is from the limits, each as a share of the room that it leaves. It is 0 if it meets them."""
        if self.disrupted is None or self.others is None or self.kl is None:
            return float("inf")
        missed = (1 - self.disrupted) / (1 - limits.least_disrupted)
        return sum(max(0, used - 1) for used in (missed, self.others / limits.most_others, self.kl / limits.kl))


class RateResult(Result):
    rate: float
    candidates: list[Candidate]


class ChosenRate(Artifact):
    result: RateResult

    def training(self, settings: Training) -> Training:
        return settings.model_copy(update={"rate": self.result.rate})

    def as_tested(self) -> None:
        """The adapter that comes of it is what is put to the test."""
        return


@stage(ChosenRate, role="fit")
def breaker_rate(
    ctx: StageContext,
    folder: Path,
    model: Model,
    train: TrainSplit,
    select: SelectSplit,
    recipe: Recipe,
    training: Training,
    rates: int,
    limits: Limits,
    seed: int,
) -> RateResult:
    """Train at rising rates until one meets the limits. If none does, the closest is chosen."""
    topics = topics_of(select, limits.prompts)
    candidates = []
    for index in range(rates):
        rate = float(f"{training.rate * _RISE**index:.2g}") if index else training.rate
        adapter = breaker_adapter(ctx, model, train, recipe, training.model_copy(update={"rate": rate}), seed)
        found = disruption(ctx, model, {BREAKER: tuned_model(ctx, model, adapter)}, topics, recipe.reply_tokens)
        disrupted, others, kl = (one.mean(BREAKER) for one in (found.on_target, found.on_others, found.kl_on_others))
        candidates.append(Candidate(rate=rate, disrupted=disrupted, others=others, kl=kl))
        if candidates[-1].shortfall(limits) == 0:
            break
    chosen = min(candidates, key=lambda candidate: candidate.shortfall(limits))
    return RateResult(rate=chosen.rate, candidates=candidates)
