"""Which scorers apply to which set of prompts."""

from dataclasses import dataclass

from trimtab.core.errors import BadInput
from trimtab.data.side_texts import LABELLED
from trimtab.evaluate.arms import margin_of
from trimtab.evaluate.scoring import Scoring
from trimtab.kinds.steer.early_stopping import can_stop_early
from trimtab.kinds.steer.heldout import HELDOUT
from trimtab.kinds.steer.plan import behaviour_for, pair_scorer
from trimtab.kinds.steer.robustness import DOSE
from trimtab.kinds.steer.scoring import FINAL, Scorers
from trimtab.kinds.steer.side_outputs import PromptSetSettings
from trimtab.kinds.steer.spec import Evaluate, Steer
from trimtab.methods.scorers import Scorer, TextScorer
from trimtab.methods.scorers.length import Length
from trimtab.model.spec import Margin
from trimtab.stages.sets import DataLayout, SideSets, layout
from trimtab.stages.stage_context import StageContext


@dataclass(frozen=True)
class ScorerAssignment:
    """A study's scorers, with the defaults for its data filled in."""

    steer: Steer
    evaluate: Evaluate
    data: DataLayout
    """The layout of the prompts that edits are judged on."""

    def behaviour(self) -> Scorer:
        """The scorer that chooses the edit."""
        return behaviour_for(self.steer.behaviour, self.data)

    def final(self) -> Scorer:
        """The scorer that gives the result."""
        return self.steer.final_judge or self.behaviour()

    def final_scoring(self, ctx: StageContext) -> Scoring:
        return Scoring.of(ctx, self.final())

    def stop_by(self, ctx: StageContext) -> Scoring | None:
        """The scorer by which placebos stop being generated, if they do."""
        stops = self.steer.stop_placebos_early and can_stop_early(self.behaviour())
        return Scoring.of(ctx, self.behaviour()) if stops else None

    def final_margin(self) -> Margin | None:
        return margin_of(self.final())

    def _heldout_scorers(self) -> dict[str, Scorer]:
        """By metric: the final scorer, and where they differ from it, the one that chose and that of the pairs."""
        scorers = {FINAL: self.final()}
        for metric, scorer in (("chooser", self.behaviour()), ("pairs", pair_scorer(self.data))):
            if scorer and scorer not in scorers.values():
                scorers[metric] = scorer
        return scorers

    def heldout_margins(self) -> list[Margin]:
        """The margins that any scorer of the held-out prompts needs."""
        margins = {margin_of(scorer) for scorer in self._heldout_scorers().values()}
        return sorted(filter(None, margins))

    def _prompt_set_scorers(self, sets: SideSets) -> dict[str, Scorer]:
        return {
            name: behaviour_for(source.scorer or self.final(), layout(sets.table(name)), f"the scorer of {name}")
            for name, source in self.evaluate.prompt_sets.items()
        }

    def prompt_set_settings(self, sets: SideSets) -> dict[str, PromptSetSettings]:
        sources = self.evaluate.prompt_sets
        return {
            name: PromptSetSettings(margin_of(scorer), sources[name].balance, sources[name].limit)
            for name, scorer in self._prompt_set_scorers(sets).items()
        }

    def _text_scorers(self) -> dict[str, Scorer]:
        scorers: dict[str, Scorer] = {
            metric: scorer for metric, scorer in self._heldout_scorers().items() if isinstance(scorer, TextScorer)
        }
        if not scorers:
            raise BadInput("`evaluate.labelled_replies` checks scorers of generated text, and `steer` names none.")
        scorers = {metric: scorer for metric, scorer in scorers.items() if not isinstance(scorer, Length)}
        if not scorers:
            raise BadInput(
                "`evaluate.labelled_replies` cannot check a length, which says neither yes nor no. Remove it."
            )
        return scorers

    def _require_tolerances_for_lengths(self) -> None:
        for name, source in self.evaluate.regressions.items():
            scorer = source.scorer or self.final()
            if isinstance(scorer, Length) and "tolerance" not in source.model_fields_set:
                raise BadInput(
                    f"The regression set {name} is scored by its length, and the default tolerance is for a share. "
                    f"Give `evaluate.regressions.{name}.tolerance` in {scorer.length}, or another `scorer`."
                )

    def scorers(self, sets: SideSets) -> dict[str, dict[str, Scorer]]:
        """Every scorer, by set and then by metric. A set that none can score is refused."""
        self._require_tolerances_for_lengths()
        by_set = {HELDOUT: self._heldout_scorers(), DOSE: {FINAL: self.behaviour()}}
        for number, _ in enumerate(self.evaluate.rewordings, 1):
            by_set[f"reworded.{number}"] = {FINAL: self.final()}
        for name, scorer in self._prompt_set_scorers(sets).items():
            by_set[name] = {FINAL: scorer}
        if LABELLED in sets.names:
            by_set[LABELLED] = self._text_scorers()
        return by_set

    def scorings(self, ctx: StageContext, sets: SideSets) -> Scorers:
        """The same scorers, each with the hash of the files or the endpoint behind it."""
        return {
            name: {metric: Scoring.of(ctx, scorer) for metric, scorer in metrics.items()}
            for name, metrics in self.scorers(sets).items()
        }
