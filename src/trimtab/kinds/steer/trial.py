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
from trimtab.methods.coherence import credited, flaws
from trimtab.methods.operations import Operation
from trimtab.methods.scorers import PairScorer
from trimtab.methods.scorers.pairs import Opening
from trimtab.methods.search import Candidate, Point
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.sets import SelectSplit

PerEdit = Float[np.ndarray, " edits"]


def own_replies(cached_model: CachedModel, cases: Sequence[Case], tokens: int) -> list[tuple[Prompt, Reply]]:
    """The original model's replies, over which KL is measured."""
    prompts = [case.prompt for case in cases]
    return list(zip(prompts, cached_model.replies(prompts, [ORIGINAL], tokens)[0], strict=True))


@dataclass(frozen=True)
class SelectTrial:
    cached_model: CachedModel
    select: SelectSplit
    neutral: SelectSplit
    plan: Plan

    @property
    def operation(self) -> Operation:
        return self.plan.operation

    def _cases(self, sign: int) -> list[Case]:
        cases, scorer = self.select.cases(sign, self.plan.sizes.select_prompts), self.plan.shortlister
        return [replace(c, pairs=(Pair(scorer.opening, ""),)) for c in cases] if isinstance(scorer, Opening) else cases

    @cached_property
    def cases(self) -> list[Case]:
        return self._cases(self.operation.sign)

    @cached_property
    def neutral_cases(self) -> list[Case]:
        return self.neutral.cases(1, self.plan.sizes.kl_prompts)

    @cached_property
    def neutral_replies(self) -> list[tuple[Prompt, Reply]]:
        return own_replies(self.cached_model, self.neutral_cases, self.plan.sizes.kl_tokens)

    def _edits(self, candidates: Sequence[Candidate]) -> list[Edit]:
        return [self.operation.edit(*candidate) for candidate in candidates]

    def _replies(self, candidates: Sequence[Candidate], prompts: int | None) -> list[list[Reply]]:
        """The original model's first. They are generated once, for every comparison."""
        asked, tokens = [case.prompt for case in self.cases], self.plan.sizes.reply_tokens
        original = self.cached_model.replies(asked, [ORIGINAL], tokens)[0][:prompts]
        return [original, *self.cached_model.replies(asked[:prompts], self._edits(candidates), tokens)]

    def _gain(self, scores: Float[np.ndarray, "arms cases"]) -> PerEdit:
        gains = self.operation.sign * (scores[1:] - scores[0])
        return np.ma.masked_invalid(gains).mean(axis=1).filled(np.nan)

    def _pair_gain(self, scorer: PairScorer, candidates: Sequence[Candidate], prompts: int | None) -> PerEdit:
        margins = self.cached_model.margins(self.cases[:prompts], [ORIGINAL, *self._edits(candidates)], scorer.margin)
        return self.operation.sign * (scorer.score(margins[1:]) - scorer.score(margins[0])).mean(axis=1)

    def behaviour(self, candidates: Sequence[Candidate], prompts: int | None = None) -> PerEdit:
        """The gain toward the goal by the study's own scorer."""
        scoring = self.plan.behaviour
        if isinstance(scoring.scorer, PairScorer):
            return self._pair_gain(scoring.scorer, candidates, prompts)
        return self._gain(self._scores(self.cases[:prompts], self._replies(candidates, prompts), self.operation.sign))

    def _scores(self, cases: Sequence[Case], arms: list[list[Reply]], sign: int) -> Float[np.ndarray, "arms cases"]:
        asked = [case.prompt.text for case in cases] * len(arms)
        scores = self.plan.behaviour.of_text(
            self.cached_model.ctx, asked, [reply.text for arm in arms for reply in arm]
        )
        flawed = [flaw for arm in arms for flaw in flaws(arm)]
        values = [credited(score, flaw, sign) for score, flaw in zip(scores, flawed, strict=True)]
        return np.array(values, dtype=float).reshape(len(arms), -1)

    def induced(self, directions: Sequence[Direction]) -> np.ndarray:
        adding, cases = replace(self.operation, kind="add", sign=1), self._cases(1)
        edits = [adding.edit(one, float(np.linalg.norm(one.vector)) / one.norm) for one in directions]
        if scorer := self.plan.shortlister:
            levels = scorer.score(self.cached_model.margins(cases, edits, scorer.margin)).mean(axis=1)
            return levels - np.mean(scorer.bounds or 0)
        arms = self.cached_model.replies([case.prompt for case in cases], edits, self.plan.sizes.reply_tokens)
        return np.nan_to_num(self._scores(cases, arms, 1)).mean(axis=1) - 0.5

    def degenerate_rise(self, candidates: Sequence[Candidate]) -> PerEdit:
        shares = np.array([[flaw is not None for flaw in flaws(arm)] for arm in self._replies(candidates, None)]).mean(
            1
        )
        return shares[1:] - shares[0]

    def _effect(self, candidates: Sequence[Candidate], prompts: int | None) -> PerEdit:
        if self.plan.shortlister:
            return self._pair_gain(self.plan.shortlister, candidates, prompts)
        return self.behaviour(candidates, prompts)

    def quick_effect(self, candidates: Sequence[Candidate]) -> PerEdit:
        return self._effect(candidates, self.plan.sizes.race_prompts)

    def first_order(self, candidates: Sequence[Candidate]) -> PerEdit | None:
        quantised = self.cached_model.model.source(self.cached_model.ctx).config.get("quantization_config") or {}
        # Other quantisers' kernels have no backward pass, and would be left out of the gradient without a word.
        if not (scorer := self.plan.shortlister) or quantised.get("quant_method", "bitsandbytes") != "bitsandbytes":
            return None
        operation, ablate = self.operation, self.operation.kind == "ablate"
        own = [operation.levers(direction) for direction, _ in candidates]
        rows = {lever: row for row, lever in enumerate(dict.fromkeys(chain(*own)))}
        slopes = self.cached_model.slopes(self.cases, scorer.margin, list(rows), operation.scope, ablate=ablate)
        return np.array(
            [
                strength * operation.first_order(one, slopes if ablate else slopes[[rows[at] for at in levers]])
                for (one, strength), levers in zip(candidates, own, strict=True)
            ]
        )

    def quick_kl(self, candidates: Sequence[Candidate], *, rough: bool = False) -> PerEdit:
        few = max(1, self.plan.sizes.race_prompts // (1 + rough))
        return self.cached_model.kl(self.neutral_replies[:few], self._edits(candidates)).mean(axis=1)

    def kl(self, candidates: Sequence[Candidate]) -> PerEdit:
        return self.cached_model.kl(self.neutral_replies, self._edits(candidates)).mean(axis=1)

    def measure(self, candidates: Sequence[Candidate]) -> list[Point]:
        kls = self.cached_model.kl(self.neutral_replies, self._edits(candidates))
        firsts = np.cumsum([0, *(len(reply.tokens) for _, reply in self.neutral_replies[:-1])])
        return [
            Point(direction, strength, float(effect), float(kl.mean()), float(kl[firsts].mean()), full=True)
            for (direction, strength), effect, kl in zip(candidates, self._effect(candidates, None), kls, strict=True)
        ]
