"""A learned edit's KL on prompts that resemble the study's own.

Training can teach an edit to tell the study's prompts from the neutral ones. Its KL on those then says little about
what it does to prompts that lie between the two.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import Field

from trimtab.core.artifact import Tested
from trimtab.core.example import Case
from trimtab.core.result import Result
from trimtab.data.examples import cases_of, take
from trimtab.display.figures import interval, number
from trimtab.evaluate.arms import UNTRAINED, ArmRunner
from trimtab.kinds.steer.controls import Placebos
from trimtab.kinds.steer.selection import Choice
from trimtab.kinds.steer.spec import NEIGHBOURS, Sizes
from trimtab.kinds.steer.trial import original_exchanges
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit, SideSets
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval
from trimtab.stats.scores import EDIT_ARM, Metric

_OWN = "the study's own prompts"
_NEAREST_NEUTRAL = 16


class NeighbourKl(Result):
    """A KL is None where the edited model's outputs were not finite."""

    name: str
    prompts: int
    edit: Interval | None
    untrained: Interval | None
    """Of the untrained edit, whose KL on neutral select prompts is the learned edit's."""


class NeighbourDamage(Result):
    sets: list[NeighbourKl] = Field(default_factory=list)
    remarks: list[str] = Field(default_factory=list)


def _nearest(cases: Sequence[Case], own: Sequence[Case]) -> list[Case]:
    """The cases whose spelling is closest to that of any of the study's own prompts."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    texts = [case.prompt.text for case in (*cases, *own)]
    vectors = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5)).fit_transform(texts)
    likeness = (vectors[: len(cases)] @ vectors[len(cases) :].T).max(axis=1).toarray()[:, 0]
    return [cases[index] for index in np.argsort(-likeness, kind="stable")[:_NEAREST_NEUTRAL]]


def _of_the_study(heldout: HeldoutSplit, sign: int, sizes: Sizes) -> tuple[list[Case], list[Case]]:
    """Some prompts that the edit is meant for, and if the data has two classes of prompts, some of the other class."""
    own = heldout.cases(sign)
    ids = {case.id for case in own}
    others = [case for case in heldout.cases(-sign) if case.id not in ids]
    return own[: min(sizes.kl_prompts, sizes.heldout_prompts)], others[: sizes.kl_prompts]


def _tested(choice: Choice, heldout: HeldoutSplit, sign: int, sizes: Sizes) -> list[Tested]:
    tested = choice.as_tested()
    own, others = _of_the_study(heldout, sign, sizes)
    return [replace(tested, texts=[case.prompt.text for case in own + others])] if tested else []


def _remarks(sets: Sequence[NeighbourKl], limit: float) -> Iterator[str]:
    for one in sets:
        if one.name != _OWN and one.edit and one.edit.value > limit:
            yield f"On {one.name}, the edit's KL is {interval(one.edit)}. On neutral ones the limit is {number(limit)}."


@stage(role="evaluate", tests=_tested)
def neighbour_damage(
    ctx: StageContext,
    folder: Path,
    model: Model,
    choice: Choice,
    placebos: Placebos,
    heldout: HeldoutSplit,
    neutral: HeldoutSplit,
    sets: SideSets,
    sign: int,
    sizes: Sizes,
    kl_limit: float,
) -> NeighbourDamage:
    if choice.chosen is None:
        return NeighbourDamage()
    own, other_class = _of_the_study(heldout, sign, sizes)
    given = cases_of(take(sets.table(NEIGHBOURS), None, balance=False)) if NEIGHBOURS in sets.names else []
    by_name = {
        "the neighbouring prompts that the study names": given[: sizes.heldout_prompts],
        "the data's other class of prompts": other_class,
        "the neutral prompts that are most like the study's": _nearest(neutral.cases(1), own),
        _OWN: own,
    }
    (untrained,) = placebos.of_role(UNTRAINED).values()
    runner = ArmRunner(CachedModel(ctx, model), sizes.kl_tokens)
    found = []
    for name, cases in by_name.items():
        if cases:
            exchanges = original_exchanges(runner.cached_model, cases, sizes.kl_tokens)
            runner.measure_kl(name, cases, exchanges, {EDIT_ARM: choice.edit, UNTRAINED: untrained})
            kl = Metric.of(runner.measures, name, "kl")
            found.append(
                NeighbourKl(name=name, prompts=len(cases), edit=kl.level(EDIT_ARM), untrained=kl.level(UNTRAINED))
            )
    return NeighbourDamage(sets=found, remarks=list(_remarks(found, kl_limit)))
