"""How much damage an ablation does, and how much of it is left after healing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from trimtab.core.example import Case, Example
from trimtab.core.result import Result
from trimtab.durability.arms import Arm, in_turn, kl_to
from trimtab.kinds.steer.trial import original_exchanges
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval, mean_interval, statistic_interval
from trimtab.stats.scores import EDIT_ARM, ORIGINAL_ARM

HEALED, CONTROL = "healed", "control"

_ByToken = Float[np.ndarray, " tokens"]


class Recovery(Result):
    """Each figure is None if a model's outputs were not finite."""

    before: Interval | None
    after: Interval | None
    share: Interval | None
    """The share of the damage that is gone. It is None too where there was no clear damage."""
    groups: int


@dataclass(frozen=True)
class TokenMeasure:
    """One figure of each arm, at every token of the same replies."""

    arms: Mapping[str, _ByToken]
    groups: Sequence[str]

    def _mean(self, values: _ByToken) -> Interval | None:
        return mean_interval(values, self.groups) if np.isfinite(values).all() else None

    @property
    def levels(self) -> dict[str, Interval | None]:
        return {arm: self._mean(values) for arm, values in self.arms.items()}

    def recovery(self, healed_beside: str) -> Recovery:
        """The damage is the edit less the original model, and afterwards the healed model less the given arm."""
        before = self.arms[EDIT_ARM] - self.arms[ORIGINAL_ARM]
        after = self.arms[HEALED] - self.arms[healed_beside]

        def share_gone(rows: np.ndarray) -> float:
            damage = before[rows].mean()
            return float(1 - after[rows].mean() / damage) if damage > 0 else 0.0

        at_first, left = self._mean(before), self._mean(after)
        is_clear = at_first is not None and left is not None and at_first.low > 0
        share = statistic_interval(share_gone, self.groups) if is_clear else None
        return Recovery(before=at_first, after=left, share=share, groups=len(set(self.groups)))


def kl_on(ctx: StageContext, arms: Sequence[Arm], cases: Sequence[Case], tokens: int) -> TokenMeasure:
    """KL from the first arm, which is the original model, over its replies to these prompts."""
    original, *others = arms
    exchanges = original_exchanges(CachedModel(ctx, original.model), cases, tokens)
    groups = [case.group for case, (_, reply) in zip(cases, exchanges, strict=True) for _ in reply.tokens]
    kls = {arm.name: kl_to(ctx, original.model, arm, exchanges) for arm in in_turn(ctx, others)}
    return TokenMeasure({original.name: np.zeros(len(groups))} | kls, groups)


def loss_on(ctx: StageContext, arms: Sequence[Arm], samples: Sequence[Example]) -> TokenMeasure:
    exchanges = [(sample.prompt, sample.reply) for sample in samples]
    losses = {}
    for arm in in_turn(ctx, arms):
        logprobs = CachedModel(ctx, arm.model).logprobs(exchanges, [arm.edit])
        losses[arm.name] = -np.concatenate(logprobs, axis=1)[0]
    groups = [sample.group for sample, own in zip(samples, logprobs, strict=True) for _ in range(own.size)]
    return TokenMeasure(losses, groups)
