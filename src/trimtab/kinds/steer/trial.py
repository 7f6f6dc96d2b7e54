"""Measure candidate edits on the select split."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
from jaxtyping import Float

from trimtab.core.edit import ORIGINAL, Direction, Edit
from trimtab.core.example import Case, Pair, Prompt, Reply
from trimtab.kinds.steer.plan import Plan
from trimtab.methods.coherence import flaws
from trimtab.methods.operations import Operation
from trimtab.methods.scorers import PairScorer
from trimtab.methods.scorers.pairs import Opening
from trimtab.methods.search import Candidate, Point
from trimtab.model.source import ModelSource
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.sets import SelectSplit

PerEdit = Float[np.ndarray, " edits"]


def original_exchanges(cached_model: CachedModel, cases: Sequence[Case], tokens: int) -> list[tuple[Prompt, Reply]]:
    """Each prompt with the original model's reply, of at most `tokens` tokens."""
    prompts = [case.prompt for case in cases]
    (replies,) = cached_model.replies(prompts, [ORIGINAL], tokens)
    return list(zip(prompts, replies, strict=True))


def has_gradients(source: ModelSource) -> bool:
    """Other quantisers' kernels have no backward pass, and would silently be left out of the gradient."""
    quantisation = source.config.get("quantization_config") or {}
    return quantisation.get("quant_method", "bitsandbytes") == "bitsandbytes"


@dataclass(frozen=True)
class SelectTrial:
    """The measures that a search may take. The protocol `trimtab.methods.search.base.Trial` describes most of them.

    Where a method takes `prompts`, it uses only that many of the select prompts.
    """

    cached_model: CachedModel
    select: SelectSplit
    neutral: SelectSplit
    plan: Plan

    @property
    def operation(self) -> Operation:
        return self.plan.operation

    def _cases(self, sign: int) -> list[Case]:
        cases = self.select.cases(sign, self.plan.sizes.select_prompts)
        if isinstance(self.plan.shortlister, Opening):
            opening = Pair(self.plan.shortlister.opening, "")
            return [replace(case, pairs=(opening,)) for case in cases]
        return cases

    @cached_property
    def cases(self) -> list[Case]:
        """The select prompts on which the behaviour can be moved toward the goal."""
        return self._cases(self.operation.sign)

    @cached_property
    def neutral_cases(self) -> list[Case]:
        return self.neutral.cases(1, self.plan.sizes.kl_prompts)

    @cached_property
    def neutral_exchanges(self) -> list[tuple[Prompt, Reply]]:
        """KL is measured over the tokens of these replies."""
        return original_exchanges(self.cached_model, self.neutral_cases, self.plan.sizes.kl_tokens)

    def _edits(self, candidates: Sequence[Candidate]) -> list[Edit]:
        return [self.operation.edit(direction, strength) for direction, strength in candidates]

    def original_replies(self) -> list[Reply]:
        """The original model answers every prompt, so that one cached call serves all comparisons."""
        return [reply for _, reply in original_exchanges(self.cached_model, self.cases, self.plan.sizes.reply_limit)]

    def replies(self, candidates: Sequence[Candidate], prompts: int | None = None) -> list[list[Reply]]:
        """The original model's replies, and then each candidate's."""
        original = self.original_replies()[:prompts]
        if not candidates:
            return [original]
        asked = [case.prompt for case in self.cases[:prompts]]
        return [original, *self.cached_model.replies(asked, self._edits(candidates), self.plan.sizes.reply_limit)]

    def _text_scores(
        self, cases: Sequence[Case], arms: list[list[Reply]], sign: int
    ) -> Float[np.ndarray, "arms cases"]:
        """The behaviour's score for each reply, or NaN. The first arm is the original model.

        A degenerate reply gets no credit toward the goal.
        """
        scoring = self.plan.behaviour
        prompts = [case.prompt.text for case in cases] * len(arms)
        texts = [reply.text for arm in arms for reply in arm]
        scores = scoring.of_text(self.cached_model.ctx, prompts, texts)
        reply_flaws = [flaw for arm in arms for flaw in flaws(arm)]
        unedited = scores[: len(cases)] * len(arms)
        values = [scoring.credited(*reply, sign) for reply in zip(scores, reply_flaws, unedited, strict=True)]
        return np.array(values, dtype=float).reshape(len(arms), -1)

    def original_scores(self) -> Float[np.ndarray, " cases"]:
        """The original model's score for the behaviour on each prompt."""
        scorer = self.plan.behaviour.scorer
        if isinstance(scorer, PairScorer):
            return scorer.score(self.cached_model.margins(self.cases, [ORIGINAL], scorer.margin))[0]
        return self._text_scores(self.cases, [self.original_replies()], self.operation.sign)[0]

    def _pair_gain(self, scorer: PairScorer, candidates: Sequence[Candidate], prompts: int | None) -> PerEdit:
        margins = self.cached_model.margins(self.cases[:prompts], [ORIGINAL, *self._edits(candidates)], scorer.margin)
        changes = scorer.score(margins[1:]) - scorer.score(margins[0])
        return self.operation.side * changes.mean(axis=1)

    def behaviour(self, candidates: Sequence[Candidate], prompts: int | None = None) -> PerEdit:
        """The gain toward the goal, by the study's own scorer."""
        scorer = self.plan.behaviour.scorer
        if isinstance(scorer, PairScorer):
            return self._pair_gain(scorer, candidates, prompts)
        scores = self._text_scores(self.cases[:prompts], self.replies(candidates, prompts), self.operation.sign)
        gains = self.operation.sign * (scores[1:] - scores[0])
        return np.ma.masked_invalid(gains).mean(axis=1).filled(np.nan)

    def induced(self, directions: Sequence[Direction]) -> np.ndarray:
        adding = replace(self.operation, kind="add", sign=1)
        edits = [adding.edit(one, float(np.linalg.norm(one.vector)) / one.norm) for one in directions]
        cases = self._cases(1)
        if scorer := self.plan.shortlister:
            levels = scorer.score(self.cached_model.margins(cases, edits, scorer.margin)).mean(axis=1)
            even_odds = np.mean(scorer.bounds or 0)
            return levels - even_odds
        prompts = [case.prompt for case in cases]
        arms = self.cached_model.replies(prompts, [ORIGINAL, *edits], self.plan.sizes.reply_limit)
        levels = np.nan_to_num(self._text_scores(cases, arms, 1)).mean(axis=1)
        # A scorer with no bounds has no even odds, so any rise from the original model's level counts.
        return levels[1:] - (0.5 if self.plan.behaviour.scorer.bounds else levels[0])

    def degenerate_rise(self, candidates: Sequence[Candidate]) -> PerEdit:
        """The rise in the share of degenerate replies, from the original model's."""
        arms = self.replies(candidates)
        is_degenerate = np.array([[flaw is not None for flaw in flaws(arm)] for arm in arms])
        shares = is_degenerate.mean(axis=1)
        return shares[1:] - shares[0]

    def _effect(self, candidates: Sequence[Candidate], prompts: int | None) -> PerEdit:
        if self.plan.shortlister:
            return self._pair_gain(self.plan.shortlister, candidates, prompts)
        return self.behaviour(candidates, prompts)

    def quick_effect(self, candidates: Sequence[Candidate]) -> PerEdit:
        return self._effect(candidates, self.plan.sizes.race_prompts)

    def first_order(self, candidates: Sequence[Candidate]) -> PerEdit | None:
        scorer, operation = self.plan.shortlister, self.operation
        if not (scorer and has_gradients(self.cached_model.model.source(self.cached_model.ctx))):
            return None
        ablates = operation.kind == "ablate"
        sites_by_candidate = [operation.sites(direction) for direction, _ in candidates]
        every_site = list(dict.fromkeys(chain(*sites_by_candidate)))
        row_of = {site: row for row, site in enumerate(every_site)}
        slopes = self.cached_model.slopes(self.cases, scorer.margin, every_site, operation.scope, ablate=ablates)
        gains = []
        for (direction, strength), sites in zip(candidates, sites_by_candidate, strict=True):
            own_slopes = slopes if ablates else slopes[[row_of[site] for site in sites]]
            gains.append(strength * operation.first_order(direction, own_slopes))
        return np.array(gains)

    def quick_kl(self, candidates: Sequence[Candidate], *, rough: bool = False) -> PerEdit:
        race_prompts = self.plan.sizes.race_prompts
        count = max(1, race_prompts // 2) if rough else race_prompts
        return self.cached_model.kl(self.neutral_exchanges[:count], self._edits(candidates)).mean(axis=1)

    def kl(self, candidates: Sequence[Candidate]) -> PerEdit:
        return self.cached_model.kl(self.neutral_exchanges, self._edits(candidates)).mean(axis=1)

    def measure(self, candidates: Sequence[Candidate]) -> list[Point]:
        kls = self.cached_model.kl(self.neutral_exchanges, self._edits(candidates))
        effects = self._effect(candidates, None)
        reply_lengths = [len(reply.tokens) for _, reply in self.neutral_exchanges]
        first_tokens = np.cumsum([0, *reply_lengths[:-1]])
        return [
            Point(direction, strength, float(effect), float(kl.mean()), float(kl[first_tokens].mean()), full=True)
            for (direction, strength), effect, kl in zip(candidates, effects, kls, strict=True)
        ]
