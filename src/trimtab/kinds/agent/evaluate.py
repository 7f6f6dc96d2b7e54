"""Score the agent's frozen claims on held-out texts and on fresh triples, beside its claims about random directions."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from trimtab.core.errors import BadInput
from trimtab.core.example import Case
from trimtab.core.result import Result
from trimtab.data.rows import subject_of
from trimtab.evaluate.canary import Canary
from trimtab.evaluate.scoring import Scoring
from trimtab.kinds.agent.conversation import Ending, Examination
from trimtab.kinds.agent.fit import Claims
from trimtab.kinds.agent.fitting_texts import fitting_texts
from trimtab.kinds.agent.scoring import claim_score, real_beat_random
from trimtab.kinds.agent.tools import Claim
from trimtab.kinds.agent.triples import Triples
from trimtab.kinds.agent.units import GREATEST, Peaks, Units, texts_of
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit, SelectSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval, mean_interval, placebo_p
from trimtab.stats.scores import SCORES_FILE, Line, table_of
from trimtab.stats.verdict import (
    FEWEST_GROUPS,
    SIGNIFICANCE,
    Criterion,
    State,
    TrackedMetric,
    Verdict,
    at_least,
    judged,
    weakest,
)

FEWEST_FITTING = 5
"""A claim is tested only if this many held-out groups have a text that fits it, and as many have one that does not."""
_CHANCE_IN_A_TRIPLE = 1 / 3
_CANARY_TEXTS = 8
_CLAIMS_IN_SUMMARY = 5
_ENDINGS: dict[Ending, str] = {
    "gave_up": "The agent gave up.",
    "out_of_calls": "The agent used all its calls and made no claim.",
    "stuck": "The agent kept making malformed or repeated calls, or none.",
    "filtered": "The endpoint's content filter ended the conversation.",
    "context_full": "The conversation outgrew the agent's context.",
}

Status = Literal["accepted", "unclear", "rejected", "no_claim"]
_STATUSES: dict[State, Status] = {"passed": "accepted", "unclear": "unclear", "failed": "rejected"}


class ScoredClaim(Result):
    """What came of one unit. A random direction's claim is held to the same tests, except that it has no rivals."""

    unit: str
    status: Status
    reason: str
    claim: Claim | None = None
    score: Interval | None = None
    fitting: int | None = None
    """How many held-out texts fit the claim."""
    triples: Interval | None = None
    """The share of fresh triples in which the unit goes furthest on the text that fits."""
    p: float | None = None
    """For a real unit, its score's rank among those of the random directions."""

    @property
    def ranked_score(self) -> float:
        """A unit with no claim foretells nothing, and so scores 0."""
        return self.score.value if self.score else 0.0


class AgentHeadline(Result):
    claims: list[ScoredClaim]
    """Those about the real units."""
    accepted: int
    random_explained: Interval
    """The share of the random directions whose claims held."""
    p: float


class AgentVerdict(Verdict[AgentHeadline]):
    random: list[ScoredClaim]
    texts: int
    smallest_score: float
    judge: str | None

    def summary(self) -> list[str]:
        assert self.headline
        best = sorted(self.headline.claims, key=lambda one: -one.ranked_score)[:_CLAIMS_IN_SUMMARY]
        return [f"The claim about {one.unit} is {one.status}: {one.claim.meaning}" for one in best if one.claim]

    def tracked(self) -> dict[str, TrackedMetric]:
        assert self.headline
        return {
            f"The score of the claim about {one.unit}": TrackedMetric(one.score, "lower", is_effect=True)
            for one in self.headline.claims
            if one.score
        }


Finding = tuple[State, str]
"""How a claim did in one test, and the sentence to give if that was its weakest."""


@dataclass
class _Scorer:
    """Scores one claim at a time, and gathers the lines of the table of scores."""

    ctx: StageContext
    model: Model
    units: Units
    triples: Triples | None
    cases: Sequence[Case]
    judge: Scoring | None
    smallest_score: float
    lines: list[Line]

    @cached_property
    def texts(self) -> list[str]:
        return [case.prompt.text for case in self.cases]

    @cached_property
    def peaks(self) -> Peaks:
        return self.units.peaks(self.ctx, self.model, self.texts)

    def _on_heldout(self, unit: int, claim: Claim) -> tuple[Interval, int, Finding]:
        fits, peaks = fitting_texts(self.ctx, claim, self.texts, self.judge), self.peaks.toward(claim.side, unit)
        name = self.units.result.names[unit]
        for case, fit, peak in zip(self.cases, fits.tolist(), peaks.tolist(), strict=True):
            self.lines.append(("heldout", case.id, case.group, name, "fits", 0, fit))
            self.lines.append(("heldout", case.id, case.group, name, "peak", 0, peak))

        known = ~np.isnan(fits)
        fits, groups = fits[known], np.array([case.group for case in self.cases])[known]
        score = claim_score(fits, peaks[known], self.peaks.tokens[known], groups.tolist())
        fitting = int(fits.sum())
        if min(len(set(groups[fits == side])) for side in (0, 1)) < FEWEST_FITTING:
            needed = f"It takes {FEWEST_FITTING} groups that do and as many that do not."
            return score, fitting, ("unclear", f"{fitting} of {len(fits)} held-out texts fit. {needed}")
        state = at_least(score, self.smallest_score)
        short = "Its score" if state == "failed" else "The lower end of its score"
        return score, fitting, (state, f"{short} is below {self.smallest_score:g}.")

    def _on_triples(self, unit: int, claim: Claim) -> tuple[Interval | None, Finding]:
        if self.triples is None:
            return None, ("passed", "")
        triples = self.triples.result.by_meaning[claim.meaning]
        if len(triples) < FEWEST_GROUPS:
            return None, ("unclear", f"The endpoint wrote {len(triples)} usable triples, and it takes {FEWEST_GROUPS}.")
        texts = [text for triple in triples for text in triple.texts]
        peaks = self.units.peaks(self.ctx, self.model, texts).toward(claim.side, unit).reshape(-1, 3)
        wins = peaks[:, 0] > peaks[:, 1:].max(axis=1)
        share = mean_interval(wins.astype(float), [triple.target for triple in triples], bounds=(0, 1))
        state = at_least(share, _CHANCE_IN_A_TRIPLE)
        return share, (state, "The unit does not clearly tell the fitting texts from the near misses.")

    def scored(self, unit: int, examination: Examination, rivals: Sequence[float] = ()) -> ScoredClaim:
        """`rivals` are the random directions' scores, which a real unit's must beat."""
        name, claim = self.units.result.names[unit], examination.claim
        if claim is None:
            return ScoredClaim(unit=name, status="no_claim", reason=_ENDINGS[examination.ending])
        score, fitting, on_heldout = self._on_heldout(unit, claim)
        triples, on_triples = self._on_triples(unit, claim)
        findings = [on_heldout, on_triples]
        p = placebo_p(score.value, rivals) if rivals else None
        if p and p > SIGNIFICANCE and on_heldout[0] == "passed":
            as_well = round(p * (len(rivals) + 1)) - 1
            findings.append(("failed", f"{as_well} of {len(rivals)} random directions were explained as well."))
        state = weakest(*(state for state, _ in findings))
        reason = "" if state == "passed" else next(reason for own, reason in findings if own == state)
        return ScoredClaim(
            unit=name,
            status=_STATUSES[state],
            reason=reason,
            claim=claim,
            score=score,
            fitting=fitting,
            triples=triples,
            p=p,
        )


def _any_accepted(real: Sequence[ScoredClaim]) -> Criterion:
    counts = Counter(one.status for one in real)
    state: State = "passed" if counts["accepted"] else "unclear" if counts["unclear"] else "failed"
    reason = (
        f"Claims about the real units: {counts['accepted']} accepted, {counts['rejected']} rejected, "
        f"{counts['unclear']} unclear and {counts['no_claim']} not made."
    )
    return Criterion("Claims hold", state, reason)


def _beats_random(real: Sequence[ScoredClaim], random: Sequence[ScoredClaim], p: float) -> Criterion:
    """Where a claim could not be tested, too few texts may be why the real units do not lead."""
    is_open = any(one.status == "unclear" for one in real)
    state: State = "passed" if p <= SIGNIFICANCE else "unclear" if is_open else "failed"
    real_median, random_median = (np.median([one.ranked_score for one in some]) for some in (real, random))
    claimed = sum(one.claim is not None for one in random)
    held = sum(one.status == "accepted" for one in random)
    reason = (
        f"The median score is {real_median:.2f} for the real units and {random_median:.2f} for the random directions "
        f"(p = {p:.2g}). The agent made claims about {claimed} of the {len(random)} random directions, "
        f"and {held} of those held."
    )
    return Criterion("Beats random", state, reason)


def _remarks(examinations: Sequence[Examination], left_out: int) -> Iterator[str]:
    endings = Counter(one.ending for one in examinations)
    for ending, sentence in _ENDINGS.items():
        if endings[ending] and ending != "gave_up":
            yield f"{sentence.removesuffix('.')}, for {endings[ending]} of {len(examinations)} units."
    if cut_off := sum(one.cut_off for one in examinations):
        yield f"{cut_off} of the agent's replies reached the limit on tokens. Consider raising `agent.reply_tokens`."
    if left_out:
        yield f"The agent wrote {left_out} of the held-out texts itself, so those were left out."


@stage(role="evaluate")
def agent_verdict(
    ctx: StageContext,
    folder: Path,
    model: Model,
    units: Units,
    claims: Claims,
    triples: Triples | None,
    heldout: HeldoutSplit,
    judge: Scoring | None,
    texts: int,
    smallest_score: float,
) -> AgentVerdict:
    """Score every claim, and rank those about the real units among those about the random directions."""
    every_case, tried = heldout.cases(1, texts), claims.own_subjects
    cases = [case for case in every_case if subject_of(case.prompt.text) not in tried]
    if not cases:
        raise BadInput("The agent wrote every held-out text itself. Give `prompts` texts that it does not know.")
    scorer = _Scorer(ctx, model, units, triples, cases, judge, smallest_score, lines=[])
    examinations = [claims.result.examinations[name] for name in units.result.names]
    first_random = units.result.real
    random = [scorer.scored(unit, examinations[unit]) for unit in range(first_random, len(examinations))]
    rivals = [one.ranked_score for one in random]
    real = [scorer.scored(unit, examinations[unit], rivals) for unit in range(first_random)]
    table_of(scorer.lines).write_parquet(folder / SCORES_FILE)

    p = real_beat_random([one.ranked_score for one in real], rivals)
    criteria = [_any_accepted(real), _beats_random(real, random, p)]
    outcome, criteria = judged(criteria, len({case.group for case in cases}), [one.name for one in criteria])
    explained = np.array([one.status == "accepted" for one in random], float)
    headline = AgentHeadline(
        claims=real,
        accepted=sum(one.status == "accepted" for one in real),
        random_explained=mean_interval(explained, [one.unit for one in random], bounds=(0, 1)),
        p=p,
    )
    return AgentVerdict(
        outcome=outcome,
        criteria=criteria,
        headline=headline,
        figure=float(np.mean([one.ranked_score for one in real])),
        remarks=list(_remarks(examinations, len(every_case) - len(cases))),
        random=random,
        texts=len(cases),
        smallest_score=smallest_score,
        judge=judge.scorer.models[0] if judge else None,
    )


@stage(role="prepare")
def agent_canary(ctx: StageContext, folder: Path, model: Model, units: Units, select: SelectSplit) -> Canary:
    """The real units' peaks on a few select texts, as shares of their greatest."""
    peaks = units.peaks(ctx, model, texts_of(select, _CANARY_TEXTS))
    return Canary(readings=(peaks.high[:, : units.result.real] / GREATEST).flatten().tolist())
