"""Stop a placebo as soon as it cannot tie the edit.

A placebo's only part in the verdict is whether it does as well as the edit. With a bounded scorer, one that has missed
enough prompts cannot, whatever it does on the rest. Stopping it there leaves the p-value exactly as it would have been.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from jaxtyping import Float

from trimtab.core.example import Case
from trimtab.evaluate.arms import Arms
from trimtab.evaluate.scoring import Scoring
from trimtab.methods.coherence import CheckedReply, checked, flaws_among
from trimtab.methods.scorers import Scorer, TextScorer
from trimtab.stages.cached_model import CachedModel
from trimtab.stats.scores import EDIT_ARM, ORIGINAL_ARM

_FEWEST_PROMPTS = 8
"""The least that a round takes, since each is a call of the model."""

_MARGIN = 1e-9
"""It keeps a placebo going where only rounding could part it from the edit."""

PerPrompt = Float[np.ndarray, " prompts"]
"""A value for each prompt, or NaN where there is no usable score."""


def can_stop_early(scorer: Scorer) -> bool:
    return isinstance(scorer, TextScorer) and scorer.bounds is not None


def best_possible_mean(gains: PerPrompt, ceilings: PerPrompt) -> float:
    """The greatest mean gain that an arm can end with, given its gains so far and the most that it can still gain.

    A judge may leave any later reply unscored, so each is counted only if it would raise the mean. An arm that has no
    score yet could end with none, which counts as a tie.
    """
    known = gains[~np.isnan(gains)]
    if not len(known):
        return math.inf
    largest_first = np.sort(ceilings[~np.isnan(ceilings)])[::-1]
    totals = known.sum() + np.concatenate([[0], np.cumsum(largest_first)])
    return float(np.max(totals / (len(known) + np.arange(len(totals)))))


@dataclass(frozen=True)
class PlaceboRounds:
    """Runs the placebos on the held-out prompts in rounds, each with only those that can still tie the edit."""

    cached_model: CachedModel
    cases: Sequence[Case]
    reply_tokens: int
    scoring: Scoring
    sign: int

    def _scores(self, arms: Sequence[Sequence[CheckedReply]], whole: bool) -> list[PerPrompt]:
        """Each arm's scores. That its replies are all the same can be known only of a `whole` arm.

        Leaving that out can only raise a score, so an arm is never stopped too soon.
        """
        prompts = [case.prompt.text for arm in arms for case in self.cases[: len(arm)]]
        scores = self.scoring.of_text(self.cached_model.ctx, prompts, [reply.text for arm in arms for reply in arm])
        flaws = [flaw for arm in arms for flaw in (flaws_among(arm) if whole else [reply.flaw for reply in arm])]
        credited = [
            self.scoring.credited(score, flaw, None, self.sign) for score, flaw in zip(scores, flaws, strict=True)
        ]
        return np.split(np.array(credited, dtype=float), np.cumsum([len(arm) for arm in arms])[:-1])

    def _write_up_to(self, count: int, written: dict[str, list[CheckedReply]], placebos: Arms) -> None:
        """Generate what these placebos lack of their first `count` replies. Those that lack the same share a call."""
        lacking = sorted((arm for arm in placebos if len(written[arm]) < count), key=lambda arm: len(written[arm]))
        for start, group in [(start, list(own)) for start, own in groupby(lacking, lambda arm: len(written[arm]))]:
            prompts = [case.prompt for case in self.cases[start:count]]
            generated = self.cached_model.replies(prompts, [placebos[arm] for arm in group], self.reply_tokens)
            for arm, replies in zip(group, generated, strict=True):
                written[arm] += map(checked, replies)

    def run(self, placebos: Arms, known: Mapping[str, Sequence[CheckedReply]]) -> dict[str, list[CheckedReply]]:
        """Each placebo's replies to as many of the first prompts as it takes.

        `known` holds the original's and the edit's replies, and any of the placebos' that need not be written again.
        """
        assert self.scoring.scorer.bounds
        lowest, highest = self.scoring.scorer.bounds
        before, after = self._scores([known[ORIGINAL_ARM], known[EDIT_ARM]], whole=True)
        ceilings = highest - before if self.sign > 0 else before - lowest
        # An edit with no usable score has no p-value, and so needs no more than one round.
        edit_gain = np.ma.masked_invalid(self.sign * (after - before)).mean()
        to_tie = math.inf if edit_gain is np.ma.masked else float(edit_gain) - _MARGIN

        written = {arm: list(known.get(arm, ())) for arm in placebos}
        needed: dict[str, list[CheckedReply]] = {}
        running, count = dict(placebos), 0
        leads = [float(np.nan_to_num(ceilings).mean()) - to_tie]
        while running and count < len(self.cases):
            # A round is as long as it would take the median placebo to lose its lead, if it missed every prompt.
            misses = np.median(leads) * len(self.cases) / (highest - lowest)
            count += math.ceil(np.clip(np.nan_to_num(misses), _FEWEST_PROMPTS, len(self.cases)))
            count = min(count, len(self.cases))
            self._write_up_to(count, written, running)
            needed |= {arm: written[arm][:count] for arm in running}
            scores = self._scores([needed[arm] for arm in running], whole=False)
            best = [best_possible_mean(self.sign * (own - before[:count]), ceilings[count:]) for own in scores]
            running = {arm: placebos[arm] for arm, mean in zip(running, best, strict=True) if mean >= to_tie}
            leads = [min(mean - to_tie, highest - lowest) for mean in best if mean >= to_tie]
        return needed
