"""Which scorer marks which set of prompts."""

from dataclasses import dataclass

from trimtab.core.errors import BadInput
from trimtab.evaluate.arms import margin_of
from trimtab.evaluate.scoring import Scoring
from trimtab.kinds.steer.heldout import HELDOUT
from trimtab.kinds.steer.plan import Layout, behaviour_for, pair_scorer
from trimtab.kinds.steer.robustness import DOSE
from trimtab.kinds.steer.scoring import FINAL, Scorers
from trimtab.kinds.steer.side_outputs import LABELLED, PromptExam
from trimtab.methods.scorers import Scorer, TextScorer
from trimtab.model.spec import Margin
from trimtab.stages.sets import SideSets, layout
from trimtab.stages.stage_context import StageContext
from trimtab.study.schema import Study


@dataclass(frozen=True)
class ScorerAssignment:
    study: Study
    data: Layout
    """Of the prompts that edits are judged on."""

    @property
    def behaviour(self) -> Scorer:
        return behaviour_for(self.study.steering.behaviour, self.data)

    @property
    def final(self) -> Scorer:
        return self.study.steering.final_judge or self.behaviour

    @property
    def heldout(self) -> dict[str, Scorer]:
        """The final scorer, and beside it the one that chose and the paired replies' own."""
        scorers = {FINAL: self.final}
        for metric, scorer in (("chooser", self.behaviour), ("pairs", pair_scorer(self.data))):
            if scorer and scorer not in scorers.values():
                scorers[metric] = scorer
        return scorers

    @property
    def margins(self) -> list[Margin]:
        return sorted({margin for scorer in self.heldout.values() if (margin := margin_of(scorer))})

    def _side(self, sets: SideSets) -> dict[str, Scorer]:
        return {
            name: behaviour_for(source.scorer or self.final, layout(sets.table(name)), f"the scorer of {name}")
            for name, source in self.study.evaluate.prompt_sets.items()
        }

    def exams(self, sets: SideSets) -> dict[str, PromptExam]:
        sources = self.study.evaluate.prompt_sets
        return {
            name: PromptExam(margin_of(s), sources[name].balance, sources[name].limit)
            for name, s in self._side(sets).items()
        }

    def _labelled(self) -> dict[str, Scorer]:
        scorers: dict[str, Scorer] = {m: s for m, s in self.heldout.items() if isinstance(s, TextScorer)}
        if not scorers:
            raise BadInput("`evaluate.labelled_replies` checks scorers of generated text, and `steer` names none.")
        return scorers

    def scorers(self, sets: SideSets) -> dict[str, dict[str, Scorer]]:
        """By set, and then by metric."""
        by_set = {HELDOUT: self.heldout, DOSE: {FINAL: self.behaviour}}
        by_set |= {f"reworded.{i + 1}": {FINAL: self.final} for i in range(len(self.study.evaluate.rewordings))}
        by_set |= {name: {FINAL: scorer} for name, scorer in self._side(sets).items()}
        return by_set | ({LABELLED: self._labelled()} if LABELLED in sets.names else {})

    def pinned(self, ctx: StageContext, sets: SideSets) -> Scorers:
        return {name: {m: Scoring.of(ctx, s) for m, s in own.items()} for name, own in self.scorers(sets).items()}
